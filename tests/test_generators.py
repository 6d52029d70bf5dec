"""EDM, SiD, plug-ins and the diffusers repositories that are not quite ordinary."""

import json
import os
import pickle
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, EDMDPMSolverMultistepScheduler, UNet2DModel
from support import SMALL_DIGITS, Command, outputs, read_all, save_class_folders, save_generator

import proxygen
from benchmarks import edm as reference
from proxygen.backend import Backend
from proxygen.errors import Refused
from proxygen.generators import fitted
from proxygen.generators.edm import EDMDenoiser, PatchDiffusion, scalings
from proxygen.generators.generator import Level
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import SAMPLERS, choose_levels
from proxygen.noise import ImageNoise
from proxygen.pipeline.steps import read_pipeline
from proxygen.settings.pipelines import Run
from proxygen.store.classes import Classes
from proxygen.store.folder import Folder
from proxygen.store.records import Shape

TINY = {"side": 8, "channels": 1, "stem": 8, "widths": (16, 16), "blocks": 1, "attention": (4,)}
SID = "network-snapshot-1.200000-000100.pkl"
MEAN, SPREAD = 0.2, 0.4


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot(name="network.pkl", **changes):
    network = reference.EDMPrecond(**TINY | changes).eval().requires_grad_(False)
    reference.write_snapshot(Path(name), network, **({} if name == SID else {"loss_fn": None}))
    return network


def first_noise(count, channels, *sides):
    return ImageNoise(0, torch.arange(count)).normal(*sides, channels).movedim(-1, 1)


def assert_pool(folder, images):
    """`images` are in [0, 1]."""
    expected = (images.clamp(0, 1) * 255).permute(0, 2, 3, 1).numpy()
    assert expected.std() > 3 and np.abs(read_all(folder)[0] - expected).max() < 0.6


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"classes": 0},
        {"side": 16, "channels": 3, "widths": (8, 16, 24), "blocks": 2, "attention": (8, 4)},
    ],
)
def test_an_imported_network_equals_the_textbook_one(changes):
    theirs = snapshot(**changes)
    assert proxygen.import_data(source="network.pkl", out="g").family == "edm"
    generator = load_generator("g")
    network = generator.prepare(Backend(torch.device("cpu")))
    x, labels = torch.randn(3, *generator.shape), torch.tensor([0, 4, 9])
    for sigma in (80, 2.5, 0.1, 0.002):
        mine = generator.denoiser(network, labels, 1)(x, Level(0, sigma))
        torch.testing.assert_close(mine, theirs(x, torch.tensor(sigma), labels), atol=1e-5, rtol=0)
    assert {path.suffix for path in Path("g").glob("[!.]*.*")} == {".json", ".safetensors"}


def test_sid_is_one_evaluation_from_its_own_level():
    theirs = snapshot(SID)
    assert "one-step" in str(proxygen.import_data(source=SID, out="g"))
    proxygen.sample(model="g", count=12, precision="float32", out="pool")
    images = theirs(2.5 * first_noise(12, 1, 8, 8), torch.tensor(2.5), torch.arange(12) % 10)
    assert_pool("pool", images / 2 + 0.5)
    with pytest.raises(Refused, match="distilled to one step"):
        proxygen.fit_generator(data="digits", init="g", out="more")


def test_edm_follows_the_scheduler_of_diffusers():
    theirs, scheduler = snapshot(), EDMDPMSolverMultistepScheduler()
    scheduler.set_timesteps(11)
    x, labels = scheduler.init_noise_sigma * first_noise(4, 1, 8, 8), torch.arange(4)
    for time in scheduler.timesteps:
        output = theirs.model(scheduler.scale_model_input(x, time), time.expand(4), labels)
        x = scheduler.step(output, time, x).prev_sample
    settings = {"sampler": "dpm++", "steps": 11, "precision": "float32"}
    proxygen.sample(model="network.pkl", count=4, out="pool", **settings)
    assert_pool("pool", x / 2 + 0.5)


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [("ddim", 200), ("dpm++", 40), ("unipc", 40), ("ddpm", 500), ("fitted", 8)],
)
def test_every_sampler_reproduces_a_gaussian_on_edms_levels(sampler, steps):
    def network(scaled, times, labels):
        sigma = (4 * times[0]).exp()
        c_in, c_skip, c_out = scalings(0.5, sigma)
        clean = MEAN + (scaled / c_in - MEAN) * SPREAD**2 / (SPREAD**2 + sigma**2)
        return (clean - c_skip * scaled / c_in) / c_out

    snapshot()
    generator, denoise = load_generator("network.pkl"), EDMDenoiser(network, 0.5)
    if sampler == "fitted":
        solve = fitted.fit(denoise, torch.randn(64, 1, 8, 8), generator.sigmas, steps, "karras")
        levels = solve.levels
    else:
        solve, levels = SAMPLERS[sampler], choose_levels(generator.sigmas, steps, "karras")
    start = torch.randn(400, 1, 8, 8) * (1 + levels[0].sigma ** 2) ** 0.5
    result = solve(denoise, start, levels, lambda: torch.randn_like(start))
    assert result.std().item() == pytest.approx(SPREAD, rel=0.03)
    assert result.mean().item() == pytest.approx(MEAN, abs=0.01)


def test_edms_loss_is_the_papers():
    theirs = snapshot()
    generator, labels = load_generator("network.pkl"), torch.tensor([3])
    clean, noise = torch.rand(2, 1, 1, 8, 8)
    sigma = torch.tensor(-1.2 + 1.2 * 1.0).exp()  # one spread above the median
    weight = (sigma**2 + 0.25) / (0.5 * sigma) ** 2
    expected = weight * (theirs(clean + sigma * noise, sigma, labels) - clean).square().mean()
    loss = generator.loss(generator.network(), clean, noise, torch.tensor([0.841345]), labels)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)


def test_an_edm_can_be_given_classes_and_trained_further(digits):
    snapshot(classes=0)
    settings = {"data": digits, "init": "network.pkl", "conditional": True, "batch_size": 32}
    proxygen.fit_generator(**settings, steps=150, lr=0.01, out="g")
    losses = [json.loads(line)["loss"] for line in Path("g/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.6 * losses[0]
    proxygen.sample(model="g", count=10, sampler="fitted", steps=3, out="pool")
    assert proxygen.open_dataset("pool").classes == list("0123456789")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class StorageTrap:
    """The function that rebuilds a tensor's storage is an unrestricted load of its own."""

    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Trap()),)


def other_network(path, part, kind):
    network = reference.EDMPrecond(**TINY)
    module = network.get_submodule(part)
    module.__class__ = type(kind, (type(module),), {})
    reference.write_snapshot(path, network, loss_fn=None)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"ema": Trap()})), r"calls \w+.mkdir"),
        (lambda path: path.write_bytes(pickle.dumps({"ema": StorageTrap()})), r"calls \w+.mkdir"),
        (lambda path: path.write_bytes(pickle.dumps({"G": 1})), "no network under `ema`"),
        (lambda path: path.write_bytes(b"<html>"), "not a whole"),
        (lambda path: snapshot() and path.write_bytes(path.read_bytes()[:-999]), "not a whole"),
        (lambda path: other_network(path, "", "VPPrecond"), "VPPrecond in place of EDMPrecond"),
        (lambda path: other_network(path, "model", "DhariwalUNet"), "DhariwalUNet"),
        (lambda path: other_network(path, "model.map_noise", "FourierEmbedding"), r"NCSN\+\+"),
    ],
)
def test_any_other_pickle_is_refused_by_name_and_not_run(write, words):
    write(Path("network.pkl"))
    with pytest.raises(Refused, match=f"(?s){words}.*`label` also takes"):
        proxygen.import_data(source="network.pkl", out="g")
    assert [path.name for path in Path().iterdir()] == ["network.pkl"]


def test_a_snapshot_of_either_family_needs_the_flag():
    snapshot(SID)
    Path(SID).rename("mine.pkl")
    with pytest.raises(Refused, match="--family"):
        proxygen.import_data(source="mine.pkl", out="g")
    proxygen.import_data(source="mine.pkl", family="sid", out="g")
    assert proxygen.import_data(source="mine.pkl", out="g").family == "sid"
    assert proxygen.verify(dir="g").parts == 1 and proxygen.report(dir="g")
    with pytest.raises(Refused, match="is a generator"):
        proxygen.open_dataset("g")


GAN = """
import torch
class Gan(torch.nn.Module):
    shape, noise_shape, classes = (1, 8, 8), (5,), 10
    def __init__(self):
        super().__init__()
        self.layer, self.codes = torch.nn.Linear(5, 64), torch.nn.Embedding(10, 5)
    def forward(self, noise, labels):
        images = self.layer(noise + self.codes(labels)).sigmoid().view(-1, 1, 8, 8)
        return {}
"""


def plugin(expression="images"):
    Path("gan.py").write_text(GAN.format(expression))
    return "gan.py:Gan"


def family(name):
    if name == "plug-in":
        return [plugin("images * torch.rand_like(images)")]
    snapshot(file := {"edm": "network.pkl", "sid": SID}[name])
    return [file, "--steps", 3]


@pytest.mark.parametrize("name", ["edm", "sid", "plug-in"])
def test_each_family_survives_a_kill_and_two_workers(name, tmp_path):
    model, *flags = family(name)
    arguments = ["sample", "--model", tmp_path / model, *flags, "--count", 600, "--shard-size", 10]
    log, whole, out = (tmp_path / each for each in ("log", "whole", "out"))
    assert Command(log, *arguments, "--out", whole).wait() == 0
    killed = Command(log, *arguments, "--out", out)
    assert killed.signal_when((out / "receipts/000002.json").exists, signal.SIGKILL) == -9
    assert not proxygen.status(dir=out).complete
    for worker in ("1/2", "0/2"):
        assert Command(log, *arguments, "--out", out, "--worker", worker).wait() == 0
    assert outputs(out) == outputs(whole)


@pytest.mark.parametrize("name", ["edm", "sid", "plug-in"])
def test_each_family_stands_in_for_a_pipelines_generator(name):
    changes = [each for each in SMALL_DIGITS if "min_confidence" not in each]
    changes += [f"samples.model={family(name)[0]}", "proxy.min_confidence=0"]
    ran = proxygen.run(pipeline="digits", set=changes, out="run")
    assert ran.gain is not None and not Path("run/generator").exists()


@pytest.mark.parametrize("pipeline", ["wang", "cifar10-fast"])
def test_the_cifar_pipelines_take_a_snapshot_by_one_override(pipeline):
    steps = read_pipeline(Run(pipeline=pipeline, out="run", set=["samples.model=edm.pkl"]))
    assert "generator" not in steps and steps["samples"]["model"] == "edm.pkl"


def test_wangs_attack_starts_anywhere_in_the_ball_and_its_statistics_move_slowly(
    digits, monkeypatch
):
    from proxygen.methods.method import Learner

    starts = []

    def ascend(learner, start, batch, *others):
        starts.append((start - batch.images).abs().max().item())
        assert learner.attack_in_train_mode
        assert {each.momentum for each in learner.model.modules() if hasattr(each, "momentum")} == {
            0.01
        }
        return start

    monkeypatch.setattr(Learner, "ascend", ascend)
    step = read_pipeline(Run(pipeline="wang", out="run"))["baseline"]
    step.changed(real=digits, arch="wrn-10-1", steps=1, batch_size=8).run()
    assert starts == [pytest.approx(8 / 255, rel=0.02)]


def test_a_plugin_gets_each_images_own_noise():
    source = "class Same:\n    shape, classes = (3, 4, 6), None\n"
    Path("g.py").write_text(
        source + "    def __call__(self, noise, labels): return noise.sigmoid()"
    )
    proxygen.sample(model="g.py:Same", count=9, batch_size=2, out="pool")
    assert_pool("pool", first_noise(9, 3, 4, 6).sigmoid())


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("2 * images - 1", r"Scale and clamp them to \[0, 1\]"),
        ("images[:, 0]", r"shape \(1, 1, 8, 8\), not \(1, 8, 8\)"),
        ("images.numpy()", "not ndarray"),
        ("images * torch.nan", "NaN or infinity"),
        ("missing", "gan.py, line 10: NameError"),
    ],
)
def test_a_plugin_that_gives_no_images_is_refused(expression, words):
    with pytest.raises(Refused, match=words):
        proxygen.sample(model=plugin(expression), count=4, out="pool")
    assert not list(Path().glob("pool/*.tar"))


def test_a_plugin_with_other_weights_extends_no_pool():
    """Here they are in a closure, and come from a file that Python never opens."""
    from safetensors.torch import save_file

    Path("g.py").write_text(
        "import torch, safetensors.torch\ndef load():\n    layer = torch.nn.Conv2d(1, 1, 1)\n"
        "    layer.load_state_dict(safetensors.torch.load_file('w.safetensors'))\n"
        "    draw = lambda noise, labels: layer(noise).sigmoid()\n"
        "    draw.shape, draw.classes = (1, 8, 8), None\n    return draw\n"
    )
    save_file(torch.nn.Conv2d(1, 1, 1).state_dict(), "w.safetensors")
    assert [proxygen.sample(model="g.py:load", count=n, out="pool").count for n in (2, 4)] == [2, 4]
    save_file(torch.nn.Conv2d(1, 1, 1).state_dict(), "w.safetensors")
    with pytest.raises(Refused, match="other settings"):
        proxygen.sample(model="g.py:load", count=6, out="pool")


def tiny_latent():
    from diffusers import LDMPipeline, VQModel

    unet = UNet2DModel.from_pretrained(save_generator(Path("unet"), channels=3) / "unet")
    levels = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    decoder = VQModel(block_out_channels=(8, 8), norm_num_groups=4, **levels)
    decoder.quantize.embedding.weight.data.normal_(0, 4)
    return LDMPipeline(decoder, unet, DDIMScheduler())


def tiny_text_to_image():
    from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [each + end for each in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
    tokenizer = CLIPTokenizer({each: n for n, each in enumerate(tokens)}, [], model_max_length=20)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    text = CLIPTextModel(
        CLIPTextConfig(vocab_size=len(tokens), bos_token_id=0, eos_token_id=1, **sizes)
    )
    small = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=8,
        **small,
    )
    levels = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        AutoencoderKL(**small, **levels), text, tokenizer, unet, scheduler, None, None, None, False
    )


@pytest.mark.parametrize(
    ("name", "make"), [("Latent", tiny_latent), ("Prompted", tiny_text_to_image)]
)
def test_the_documented_plugins_run_from_sample_to_train(name, make):
    page = (Path(__file__).parents[1] / "docs/generators.md").read_text()
    (code,) = [
        each for each in re.findall("(?s)```python\n(.*?)```", page) if f"class {name}" in each
    ]
    make().save_pretrained("tiny")
    Path("g.py").write_text(re.sub(r'from_pretrained\(".*"\)', 'from_pretrained("tiny")', code))
    for out, size in ("pool", 4), ("again", 3):
        proxygen.sample(
            model=f"g.py:{name}", count=4, batch_size=size, precision="float32", out=out
        )
    pixels = read_all("pool")[0].astype(int)
    assert pixels.shape == (4, 32, 32, 3) and len(np.unique(pixels, axis=0)) == 4
    # Rounding may move a latent to another code.
    assert np.abs(pixels - read_all("again")[0]).mean() < 1 < np.abs(np.diff(pixels, axis=0)).mean()

    save_class_folders(Path("real"), ["cat", "dog"], shape=(32, 32, 3))
    proxygen.sample(model=f"g.py:{name}", count=4, out="default")
    proxygen.fit_classifier(data="real", steps=2, batch_size=4, out="labeller")
    proxygen.label(images="default", classifier="labeller", out="labels")
    proxygen.filter(labels="labels", min_confidence=0, agreement=False, out="proxy")
    proxygen.train(real="real", synthetic="proxy", steps=2, batch_size=4, out="model")
    assert Folder.open(Path("model")).fingerprint["synthetic_fraction"] == 0.5
    assert name == "Latent" or read_all("proxy")[1] == [0, 1, 0, 1]


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("safe", [False, True])
def test_bin_and_fp16_weights_give_the_same_images(variant, safe):
    unet = UNet2DModel.from_pretrained(save_generator(Path("a")) / "unet").half()
    unet.save_pretrained("a/unet")
    (save_generator(Path("b")) / "unet/diffusion_pytorch_model.safetensors").unlink()
    unet.save_pretrained("b/unet", variant=variant, safe_serialization=safe)
    for name in "ab":
        proxygen.sample(model=name, count=3, steps=2, out=f"{name}-pool")
    assert outputs(Path("a-pool")) == outputs(Path("b-pool"))


def test_a_bin_runs_nothing():
    weights = save_generator(Path("m")) / "unet/diffusion_pytorch_model.safetensors"
    torch.save({"trap": Trap()}, weights.rename(weights.with_suffix(".bin")))
    with pytest.raises(Refused, match="Cannot load"):
        proxygen.sample(model="m", count=1, out="pool")
    assert not Path("sprung").exists()


def test_a_hub_repository_gives_its_bin_only_if_it_has_no_safetensors(monkeypatch):
    from fnmatch import fnmatch

    from proxygen import hub

    def download(name, revision, allow_patterns, local_files_only):
        Path(name).mkdir(exist_ok=True)
        for file in [] if local_files_only else ["config.json", *name.split("+")]:
            if any(fnmatch(file, each) for each in allow_patterns):
                Path(name, file).touch()
        return name

    monkeypatch.setattr(hub, "snapshot_download", download)
    for name, expected in ("a.bin", "a.bin"), ("a.bin+a.safetensors", "a.safetensors"):
        assert [path.name for path in hub.fetch(name, otherwise="*.bin").glob("a.*")] == [expected]


@pytest.mark.parametrize(
    ("unet", "process"),
    [
        ({"class_embed_type": "timestep"}, {}),
        ({}, {"thresholding": True, "dynamic_thresholding_ratio": 0.9, "sample_max_value": 3.0}),
    ],
)
def test_timestep_classes_and_thresholding_follow_diffusers(unet, process):
    model = save_generator(Path("m"), scheduler=process | {"clip_sample": False}, **unet)
    settings = {"sampler": "ddim", "steps": 4, "spacing": "linear", "precision": "float32"}
    if unet:
        with pytest.raises(Refused, match="--classes"):
            proxygen.sample(model=model, count=5, out="pool", **settings)
    proxygen.sample(model=model, count=5, classes=3 if unet else None, out="pool", **settings)

    network = UNet2DModel.from_pretrained(model / "unet").requires_grad_(False)
    scheduler, x = DDPMScheduler.from_pretrained(model / "scheduler"), first_noise(5, 1, 8, 8)
    labels, timesteps = torch.arange(5) % 3 if unet else None, [999, 666, 333, 0]
    for timestep, following in zip(timesteps, [*timesteps[1:], 0], strict=True):
        clean = scheduler.step(
            network(x, timestep, labels).sample, timestep, x
        ).pred_original_sample
        now, after = scheduler.alphas_cumprod[[timestep, following]]
        x = after.sqrt() * clean + ((1 - after) / (1 - now)).sqrt() * (x - now.sqrt() * clean)
    assert_pool("pool", clean / 2 + 0.5)


@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 33, 20), (3, 64, 64)])
def test_a_patch_network_takes_any_size_and_loads_as_it_was_saved(shape, tmp_path):
    made = PatchDiffusion.new(Shape(*shape), 8, dropout=0).conditioned(Classes.named(["a", "b"]))
    weights = {name: torch.randn_like(each) / 4 for name, each in made.module.state_dict().items()}
    made.module.load_state_dict(weights)
    for name, content in made.to_files(weights).items():
        (tmp_path / name).write_bytes(content)
    loaded, x = load_generator(str(tmp_path)), torch.randn(2, *shape)
    first, second = (
        each.denoiser(each.network(), torch.arange(2), 1)(x, Level(0, 1.0))
        for each in (made, loaded)
    )
    assert first.shape == x.shape and torch.equal(first, second)
    assert (loaded.shape, loaded.classes.titles) == (shape, ["a", "b"])


def test_a_patch_network_draws_pure_black_and_white_and_keeps_other_shades():
    shades = np.repeat(np.array([0, 255, 30, 200], np.uint8), 2)
    noise = np.random.default_rng(0).integers(0, 9, (200, 8, 8), np.uint8)
    np.savez("stripes.npz", image=shades + noise * (shades % 255 > 0))
    proxygen.fit_generator(data="stripes.npz", arch="patch", steps=200, flip=False, out="model")
    proxygen.sample(model="model", count=50, steps=8, out="pool")
    black, white, dark, light = np.split(read_all("pool")[0], 4, axis=2)
    assert (black == 0).mean() > 0.98 and (white == 255).mean() > 0.98
    assert [dark.mean(), light.mean()] == pytest.approx([34, 204], abs=3)
