import copy
import json

import numpy as np
import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    UniPCMultistepScheduler,
)
from safetensors.torch import load_file, save_file
from scipy import stats
from support import everything, outputs, read_all, save_generator

import proxygen
from proxygen.backend import Backend
from proxygen.batching import Batcher
from proxygen.errors import Refused
from proxygen.generators.ddpm import DDPM, NetworkDenoiser
from proxygen.generators.generator import Level
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import SAMPLERS, choose_levels
from proxygen.generators.unet import FastUNet
from proxygen.noise import ImageNoise, philox

SIGMAS = DDPM(torch.nn.Module(), DDPMScheduler()).sigmas
MEAN, SPREAD = 0.2, 0.4


def gaussian_network(prediction):
    """The exact network for pixels drawn from N(MEAN, SPREAD²)."""

    def network(scaled, timesteps, labels):
        sigma = float(SIGMAS[timesteps[0]])
        x = scaled * (1 + sigma**2) ** 0.5
        clean = MEAN + (x - MEAN) * SPREAD**2 / (SPREAD**2 + sigma**2)
        noise = (x - clean) / sigma
        velocity = (noise - sigma * clean) / (1 + sigma**2) ** 0.5
        return {"epsilon": noise, "sample": clean, "v_prediction": velocity}[prediction]

    return network


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize(
    ("sampler", "steps", "spacing", "tolerance"),
    [
        ("ddpm", 1000, "quadratic", 0.02),
        ("ddpm", 100, "quadratic", 0.06),
        ("ddim", 200, "linear", 0.03),
        ("dpm++", 20, "quadratic", 0.03),
        ("dpm++", 40, "karras", 0.02),
        ("unipc", 20, "quadratic", 0.02),
    ],
)
def test_samplers_reproduce_a_gaussian(sampler, steps, spacing, tolerance, prediction):
    torch.manual_seed(0)
    levels, shape = choose_levels(SIGMAS, steps, spacing), (1, 1, 160, 160)
    start = torch.randn(shape) * (1 + levels[0].sigma ** 2) ** 0.5
    denoiser = NetworkDenoiser(gaussian_network(prediction), prediction, None, 0.0)
    result = SAMPLERS[sampler](denoiser, start, levels, lambda: torch.randn(shape))
    assert result.std().item() == pytest.approx(SPREAD, rel=tolerance)
    assert result.mean().item() == pytest.approx(MEAN, abs=0.01)


@pytest.mark.parametrize(
    ("sampler", "scheduler", "steps"),
    [
        ("ddim", DDIMScheduler(clip_sample=False), 10),
        ("dpm++", DPMSolverMultistepScheduler(), 10),
        ("unipc", UniPCMultistepScheduler(), 10),
        ("ddpm", DDPMScheduler(clip_sample=False), 10),
        ("ddpm", DDPMScheduler(clip_sample=False, variance_type="fixed_large"), 10),
        ("ddpm", DDPMScheduler(clip_sample=False, variance_type="learned_range"), 10),
    ],
)
def test_samplers_follow_diffusers(sampler, scheduler, steps):
    variance = scheduler.config.get("variance_type")

    def network(x, timesteps, labels=None):
        noise = gaussian_network("epsilon")(x, timesteps, None) + 0.05 * torch.sin(3 * x)
        return torch.cat([noise, torch.cos(x)], dim=1) if variance == "learned_range" else noise

    start = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(1))
    scheduler.set_timesteps(steps)
    theirs, generator = start, torch.Generator().manual_seed(0)
    for timestep in scheduler.timesteps:
        options = {"generator": generator} if sampler == "ddpm" else {}
        theirs = scheduler.step(
            network(theirs, [timestep]), timestep, theirs, **options
        ).prev_sample

    levels = [Level(int(t), float(SIGMAS[t])) for t in scheduler.timesteps]
    generator.manual_seed(0)
    mine = SAMPLERS[sampler](
        NetworkDenoiser(network, "epsilon", None, float(variance == "fixed_large")),
        start * (1 + levels[0].sigma ** 2) ** 0.5,
        levels,
        lambda: torch.randn(start.shape, generator=generator),
    )
    assert (mine - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("spacing", ["linear", "quadratic", "karras"])
@pytest.mark.parametrize("steps", [1, 2, 20, 600, 999, 1000])
def test_levels_start_at_the_top_and_never_repeat(steps, spacing):
    timesteps = [level.timestep for level in choose_levels(SIGMAS, steps, spacing)]
    assert timesteps[0] == 999 and timesteps[-1] >= 0
    assert len(timesteps) == steps and all(np.diff(timesteps) < 0)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_authors_known_answers(word, expected):
    assert philox([torch.tensor(word)] * 4, word << 32 | word).tolist() == expected


def test_noise_is_normal_and_each_images_own():
    noise = ImageNoise(0, torch.arange(1000))
    first, second = noise.normal(50), noise.normal(50)
    assert stats.kstest(first.flatten(), "norm").pvalue > 0.01
    assert torch.equal(ImageNoise(0, torch.tensor([7, 3])).normal(50), first[[7, 3]])
    others = [ImageNoise(seed, torch.arange(1000)).normal(50) for seed in (1, 2**32)]
    assert len(torch.cat([first, second, *others]).unique(dim=0)) == 4000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_head_dim": None, "mid_block_scale_factor": 2},
        {"upsample_type": "resnet", "downsample_type": "resnet"},
    ],
)
def test_the_fast_network_equals_the_plain_one(options, tmp_path):
    unet = load_generator(str(save_generator(tmp_path, **options))).unet
    twin, x, timesteps = copy.deepcopy(unet), torch.randn(3, 1, 8, 8), torch.full((3,), 500)
    fast = Backend(torch.device("cpu")).prepare(FastUNet(twin))
    mine, theirs = fast(x, timesteps, None), unet(x, timesteps).sample
    torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=0)
    (mine.square().mean() + theirs.square().mean()).backward()
    for name, weight in unet.named_parameters():
        found = twin.get_parameter(name).grad
        torch.testing.assert_close(
            0 * weight if found is None else found, weight.grad, atol=1e-5, rtol=0
        )


def test_a_pool_is_the_same_at_any_batch_size_and_worker_count(tmp_path, generator, samples):
    settings = {"model": generator, "count": 250, "steps": 3}
    assert not proxygen.sample(
        **settings, shard_size=100, worker="1/2", out=tmp_path / "a"
    ).complete
    assert proxygen.sample(**settings, shard_size=100, worker="0/2", out=tmp_path / "a").complete
    assert outputs(tmp_path / "a") == outputs(samples)
    proxygen.sample(**settings, batch_size=7, out=tmp_path / "b")
    assert np.abs(read_all(tmp_path / "b")[0].astype(int) - read_all(samples)[0]).max() <= 1


def test_ancestral_noise_is_each_images_own_too(tmp_path, generator):
    for size in (2, 5):
        proxygen.sample(
            model=generator,
            count=5,
            sampler="ddpm",
            steps=5,
            batch_size=size,
            out=tmp_path / str(size),
        )
    assert np.abs(read_all(tmp_path / "2")[0].astype(int) - read_all(tmp_path / "5")[0]).max() <= 1


def test_a_larger_count_does_only_the_new_part(tmp_path, generator, labellers):
    def pipeline(count):
        proxygen.sample(model=generator, count=count, steps=2, shard_size=40, out=tmp_path / "s")
        proxygen.label(images=tmp_path / "s", classifier=labellers, out=tmp_path / "l")
        return proxygen.filter(
            labels=tmp_path / "l", min_confidence=0, agreement=False, out=tmp_path / "f"
        )

    pipeline(50)
    before = everything(tmp_path)
    assert pipeline(50).count == pipeline(30).count == 50
    assert everything(tmp_path) == before
    assert pipeline(100).count == 100
    after = everything(tmp_path)
    assert {path.name for path in before if before[path] != after[path]} == {
        "manifest.json",
        "_info.json",
    }
    assert len(np.unique(read_all(tmp_path / "f")[0], axis=0)) == 100


def test_other_settings_are_refused_by_name(samples, generator):
    before = everything(samples)
    with pytest.raises(Refused, match=r"(?s)seed: 0 there, 1 now.*steps: 3 there, 4 now"):
        proxygen.sample(model=generator, count=250, steps=4, seed=1, out=samples)
    assert everything(samples) == before


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_network_stops_the_job(value, tmp_path):
    file = save_generator(tmp_path / "model") / "unet/diffusion_pytorch_model.safetensors"
    save_file(load_file(file) | {"conv_out.bias": torch.tensor([value])}, file)
    with pytest.raises(Refused, match="NaN or infinity"):
        proxygen.sample(model=tmp_path / "model", count=4, steps=2, out=tmp_path / "pool")
    assert not list((tmp_path / "pool").glob("*.tar"))


def test_conditional_and_learned_variance_models(tmp_path):
    scheduler = {"variance_type": "learned_range", "prediction_type": "v_prediction"}
    model = save_generator(
        tmp_path / "m", channels=3, out_channels=6, num_class_embeds=3, scheduler=scheduler
    )
    proxygen.sample(model=model, count=7, sampler="ddpm", steps=4, out=tmp_path / "pool")
    pixels, labels = read_all(tmp_path / "pool")
    assert pixels.shape == (7, 8, 8, 3) and labels == [0, 1, 2, 0, 1, 2, 0]


def test_a_model_saved_with_another_scheduler_gives_the_same_images(samples, tmp_path):
    model = save_generator(tmp_path / "model")
    DPMSolverMultistepScheduler(prediction_type="v_prediction").save_config(model / "scheduler")
    proxygen.sample(model=model, count=250, steps=3, shard_size=100, out=tmp_path / "pool")
    assert outputs(tmp_path / "pool") == outputs(samples)


def test_other_kinds_of_model_are_refused(tmp_path):
    model = save_generator(tmp_path / "model")
    config = model / "scheduler/scheduler_config.json"
    config.write_text(json.dumps({"_class_name": "ScoreSdeVeScheduler", "sigma_max": 50}))
    with pytest.raises(Refused, match="not a pixel-space DDPM"):
        proxygen.sample(model=model, count=1, out=tmp_path / "pool")
    assert not (tmp_path / "pool").exists()


def test_running_out_of_memory_halves_only_an_automatic_batch():
    sizes = []

    def work(batch):
        sizes.append(len(batch))
        if len(batch) > 10:
            raise torch.OutOfMemoryError
        return torch.from_numpy(batch)

    # A compiled network must see one shape, so a short last batch is padded.
    backend = Backend(torch.device("cpu"), compiled=True)
    result = Batcher(backend, None, activations=1, rows=35).collect(work, np.arange(35))
    assert result.tolist() == list(range(35)) and sizes == [35, 17, 8, 8, 8, 8, 8]
    with pytest.raises(torch.OutOfMemoryError):
        Batcher(backend, 35, activations=1, rows=35).collect(work, np.arange(35))


@pytest.mark.parametrize("arch", ["unet", "patch"])
def test_a_fitted_conditional_generator_draws_its_classes(arch, tmp_path, digits, labellers):
    settings = {"data": digits, "batch_size": 32, "optimizer": "muon", "lr": 0.015, "dropout": 0}
    proxygen.fit_generator(**settings, arch=arch, width=16, steps=5, out=tmp_path / "first")
    proxygen.fit_generator(
        **settings, init=tmp_path / "first", conditional=True, steps=150, out=tmp_path / "g"
    )
    if arch == "unet":
        assert DDPMPipeline.from_pretrained(tmp_path / "g").unet.config.num_class_embeds == 10
    proxygen.sample(model=tmp_path / "g", count=100, steps=8, out=tmp_path / "pool")
    pixels, labels = read_all(tmp_path / "pool")
    logits = proxygen.load_classifier(labellers[0])(
        torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    )
    assert np.mean(logits.argmax(1).numpy() == labels) > 0.3  # chance is 0.1


@pytest.mark.slow
def test_the_published_ddpm_gives_images_not_static(tmp_path):
    """Real CIFAR-10's neighbouring pixels differ by 0.053 on average, and static's by 0.133."""
    try:
        model = load_generator("google/ddpm-cifar10-32")
    except Refused as refusal:
        pytest.skip(str(refusal))
    assert model.scheduler.config.variance_type == "fixed_large"
    for sampler in ("unipc", "ddpm"):
        proxygen.sample(
            model="google/ddpm-cifar10-32",
            count=2,
            sampler=sampler,
            steps=12,
            out=tmp_path / sampler,
        )
        images = read_all(tmp_path / sampler)[0] / 255
        assert 0.015 < np.abs(np.diff(images, axis=2)).mean() < 0.08 and images.std() > 0.12
