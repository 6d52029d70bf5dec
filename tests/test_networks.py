"""A user's own networks and weights, other people's files, and ours in other people's tools."""

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support import SMALL_DIGITS, Command, outputs, random_pixels, read_all, save_class_folders
from torch import nn
from torch.nn import functional

import proxygen
from proxygen import hub
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend
from proxygen.classifiers import graph
from proxygen.classifiers.frozen import FrozenCopy
from proxygen.classifiers.initial import initial_classifier
from proxygen.errors import Refused
from proxygen.evaluation.suites import autoattack_suite
from proxygen.pipeline.steps import read_pipeline
from proxygen.settings.pipelines import Run
from proxygen.settings.training import FitClassifier
from proxygen.sources.loader import open_real
from proxygen.store.folder import Folder

NET = """
import torch
from torch import nn
from torch.nn import functional as F

class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (4 * x).round() / 4)
    backward = staticmethod(lambda ctx, gradient: gradient)

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(shape[0], 8, 3, padding=1), nn.BatchNorm2d(8)
        self.wide, self.before = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.head = nn.Linear(2 * shape[1] * shape[2], classes)
        self.register_buffer("shift", torch.tensor(0.4), persistent=False)

    def forward(self, x):
        x = self.wide(F.relu(self.norm(self.stem({} - self.shift))))
        x = F.max_pool2d(F.relu(self.before(x)) + x, 2)
        return {}

def build(classes, shape):
    return Net(shape, classes)

def load():
    torch.manual_seed(0)
    return Net((1, 8, 8), 3)
"""
SHORT = {"steps": 40, "batch_size": 32}
AT_ONCE = {"steps": 1, "batch_size": 4, "lr": 1e-9, "batchnorm_momentum": 1e-9}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def own(function="build", images="x", logits="self.head(x.view(x.size(0), -1))"):
    Path("net.py").write_text(NET.format(images, logits))
    return f"net.py:{function}"


def assert_same(first, second, shape=(1, 8, 8), rows=slice(None)):
    images = torch.rand(3, *shape)
    first, second = (
        each if callable(each) else proxygen.load_classifier(each) for each in (first, second)
    )
    torch.testing.assert_close(first(images), second(images)[:, rows], rtol=1e-3, atol=1e-3)


def on_another_machine(monkeypatch):
    monkeypatch.setenv("PROXYGEN_CACHE", str(Path("empty").absolute()))


def test_a_network_of_ones_own_trains_and_its_folder_needs_no_code(digits, monkeypatch):
    settings = {"real": digits, "arch": own(), "eps": 0.05, "attack_steps": 2, **SHORT}
    assert proxygen.train(**settings, out="m").best["clean_accuracy"] > 0.7
    itself = proxygen.load_classifier("m", arch="net.py:build")
    assert type(itself.network).__name__ == "Net"

    Path("net.py").write_text("raise SystemExit('never')")
    on_another_machine(monkeypatch)
    assert_same("m", itself)
    first, second = (
        proxygen.evaluate(model=each, data=digits, attack="pgd", count=50) for each in ("m", itself)
    )
    assert first == second and 0.3 < first.robust_accuracy < first.clean_accuracy
    proxygen.export(dir="m", out="m.pt2")
    assert_same("m.pt2", itself)
    with pytest.raises(Refused, match="--arch beside --init"):
        proxygen.train(real=digits, init="m", steps=1, out="more")
    proxygen.train(real=digits, init="m", arch=own(), **AT_ONCE, out="more")
    assert_same("more", itself)


def test_its_code_counts_and_its_place_does_not(digits):
    proxygen.fit_classifier(data=digits, arch=own(), steps=2, out="m")
    shutil.copy("net.py", "moved.py")
    assert proxygen.fit_classifier(data=digits, arch="moved.py:build", out="m").first_step == 2
    with pytest.raises(Refused, match="arch: "):
        proxygen.fit_classifier(data=digits, arch=own(images="2 * x"), out="m")


@pytest.mark.parametrize(
    "logits", ["self.head(x.flatten(1)).softmax(1)", "{'logits': self.head(x.view(len(x), -1))}"]
)
def test_it_may_end_as_any_classifier_does(logits, digits):
    trained = proxygen.fit_classifier(data=digits, arch=own(logits=logits), **SHORT, out="m")
    assert trained.best["clean_accuracy"] > 0.7 and Path("m/graph.json").exists()
    assert_same("m", proxygen.load_classifier("m", arch="net.py:build"))


@pytest.mark.parametrize("images", ["Rounded.apply(x)", "(x if x.sum() > 0 else -x)"])
def test_one_that_no_graph_can_stand_for_keeps_its_code(images, digits, monkeypatch):
    """As a graph, the first would have no gradient, and so seem robust."""
    proxygen.fit_classifier(data=digits, arch=own(images=images), **SHORT, out="m")
    assert not Path("m/graph.json").exists()
    assert (
        proxygen.evaluate(model="m", data=digits, attack="pgd", eps=0.4, count=40).robust_accuracy
        < 0.1
    )
    on_another_machine(monkeypatch)
    with pytest.raises(Refused, match="code is not here"):
        proxygen.load_classifier("m")


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten.view.__getattribute__",
        "aten.no.such",
        "call",
    ],
)
def test_a_graph_runs_only_arithmetic(name):
    contents = {
        graph.GRAPH: json.dumps([[name, ["sprung"], {}]]),
        graph.CONSTANTS: safetensors.torch.save({}),
    }
    with pytest.raises(Refused, match="does not run"):
        graph.Graph(contents, {})


@pytest.mark.parametrize("compiled", [False, True])
def test_it_gets_the_fast_path_with_the_same_logits(compiled, digits):
    settings = FitClassifier(data=digits, arch=own(), out="m")
    model = initial_classifier(settings, open_real(str(digits)), None, None)
    # The second convolution also feeds the shortcut.
    assert model.foldable == [("network.stem", "network.norm")]
    assert model.accepts_channels_last and model.views_copy
    for _ in range(20):
        model.train()(torch.rand(4, 1, 8, 8))
    assert_same(FrozenCopy(model.eval(), Backend(torch.device("cpu"), compiled=compiled)), model)


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        ("self.head(x.flatten(1))[:, :3]", "gives 3 logits"),
        ("self.head(x)", "fails on images of size"),
    ],
)
def test_one_that_does_not_suit_the_data_leaves_no_folder(logits, words, digits):
    with pytest.raises(Refused, match=words):
        proxygen.train(real=digits, arch=own(logits=logits), out="m")
    assert not Path("m").exists()


def test_training_longer_starts_where_the_run_ended(robust, digits):
    proxygen.train(real=digits, init=robust, **AT_ONCE, out="same")
    assert_same("same", robust)
    proxygen.train(real=digits, init=robust, attack_steps=1, out="more")
    recorded = Folder.open(Path("more")).fingerprint
    assert (recorded["eps"], recorded["eps_warmup"], recorded["lr"]) == (1 / 8, 0, 0.001)
    with pytest.raises(Refused, match="init: "):
        proxygen.train(real=digits, init="same", out="more")
    with pytest.raises(Refused, match="Leave out --arch"):
        proxygen.train(real=digits, init=robust, arch="resnet9", out="other")


def test_what_the_first_weights_learnt_is_never_scored():
    for name, seed in ("first", 1), ("second", 2):
        np.savez(name, image=random_pixels(60, 8, 8, 1, seed=seed), label=np.arange(60) % 2)
    proxygen.fit_classifier(data="first.npz", steps=2, out="a")
    proxygen.fit_classifier(data="second.npz", init="a", steps=2, out="b")
    proxygen.export(dir="b", out="b.pt2")
    for model in "b", "b.pt2":
        assert proxygen.evaluate(model=model, data="first.npz", attack="fgsm", eps=0).count == 12


def test_known_classes_keep_their_weights_and_others_get_new_ones(robust):
    save_class_folders(Path("known"), ["3", "7"])
    proxygen.fit_classifier(data="known", init=robust, **AT_ONCE, out="a")
    assert_same("a", robust, rows=[3, 7])
    save_class_folders(Path("new"), ["cat", "dog", "eel"])
    proxygen.fit_classifier(data="new", init=robust, **AT_ONCE, out="b")
    first, second = map(proxygen.load_classifier, (robust, "b"))
    assert second.classes.titles == ["cat", "dog", "eel"]
    torch.testing.assert_close(first.network[0].weight, second.network[0].weight)


def test_a_new_last_layer_becomes_confident_at_the_default_rate(labellers, digits):
    pixels, labels = read_all(digits / "train")
    np.savez("pairs", image=pixels, label=np.array(labels) // 2)
    proxygen.fit_classifier(data="pairs.npz", init=labellers[0], out="m")
    logits = proxygen.load_classifier("m")(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    assert (logits.softmax(dim=1).amax(dim=1) > 0.9).float().mean() > 0.8


def test_a_plugins_weights_can_be_trained_and_trained_again(digits):
    trained = proxygen.fit_classifier(data=digits, init=own("load"), lr=0.01, **SHORT, out="a")
    assert trained.best["clean_accuracy"] > 0.7
    proxygen.fit_classifier(data=digits, init="a", **AT_ONCE, out="b")
    assert_same("a", "b")


def test_a_killed_fine_tuning_resumes_to_the_same_weights(digits, tmp_path):
    flags = ["fit", "classifier", "--data", digits, "--init", f"{tmp_path}/{own('load')}"]
    flags += ["--steps", 150, "--checkpoint-every", 20, "--out"]
    killed, saved = Command(tmp_path / "log", *flags, "m"), Path("m/checkpoints/000000020.json")
    assert killed.signal_when(saved.exists, signal.SIGKILL) == -9
    for out in "m", "whole":
        assert Command(tmp_path / "log", *flags, out).wait() == 0
    assert outputs(Path("m")) == outputs(Path("whole"))


def test_a_state_dict_starts_a_network_of_ones_own(digits):
    first = proxygen.load_classifier(own("load")).network
    torch.save({"epoch": 3, "model": nn.DataParallel(first).state_dict()}, "mine.pth")
    proxygen.fit_classifier(data=digits, arch=own(), init="mine.pth", **AT_ONCE, out="m")
    trained = proxygen.load_classifier("m", arch=own()).network
    torch.testing.assert_close(trained.wide.weight, first.wide.weight)
    assert trained.head.out_features == 10
    torch.save(first.stem.state_dict(), "part.pth")
    with pytest.raises(Refused, match="only one of them has"):
        proxygen.fit_classifier(data=digits, arch=own(), init="part.pth", out="other")


@pytest.fixture
def on_the_hub(monkeypatch):
    """timm's own files for a real tag, with random weights."""
    network = timm.create_model("test_resnet.r160_in1k").eval()
    for each in network.parameters():
        nn.init.normal_(each, std=0.3)
    timm.models.save_for_hf(network, Path("hub"), safe_serialization=True)
    monkeypatch.setattr(hub, "fetch", {"timm/test_resnet.r160_in1k": Path("hub")}.get)
    return network


def test_a_tag_means_pretrained_with_its_own_preprocessing(on_the_hub, digits):
    proxygen.fit_classifier(
        data=digits, arch="timm:test_resnet.r160_in1k", **AT_ONCE, validation_count=4, out="m"
    )
    shutil.rmtree("hub")
    model = proxygen.load_classifier("m")
    torch.testing.assert_close(model.network.conv1[0].weight, on_the_hub.conv1[0].weight)
    config = on_the_hub.pretrained_cfg
    assert (model.preprocessing.size, model.preprocessing.mean) == (
        [160, 160],
        list(config["mean"]),
    )
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 10)
    with pytest.raises(Refused, match="It has test_resnet.r160_in1k"):
        proxygen.fit_classifier(data=digits, arch="timm:test_resnet.r161", out="other")


def smooth_image(height, width):
    image = Image.fromarray(random_pixels(1, 3, 4, 3)[0]).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    return image, torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_images_are_cropped_as_timm_does(mode):
    network = timm.create_model("test_resnet")
    network.pretrained_cfg["crop_mode"] = mode
    timm.models.save_for_hf(network, Path("m"), safe_serialization=True)
    image, pixels = smooth_image(60, 120)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(image)
    assert (proxygen.load_classifier("m").inputs(pixels)[0] - theirs).abs().mean() < 0.04


def save_transformer(kind, **processing):
    import transformers as library

    labels = {"id2label": {0: "dog", 1: "cat"}}
    if kind == "vit":
        sizes = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = library.ViTConfig(
            image_size=32, patch_size=8, initializer_range=0.5, **sizes, **labels
        )
        processor = library.ViTImageProcessor(size={"height": 32, "width": 32}, **processing)
    else:
        config = library.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels)
        processor = library.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875)
    network = library.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained("hf")
    processor.save_pretrained("hf")
    return lambda image: network(**processor(image, return_tensors="pt")).logits


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_transformers_classifier_labels_evaluates_and_trains(kind):
    theirs, (image, pixels) = save_transformer(kind), smooth_image(40, 60)
    torch.testing.assert_close(
        proxygen.load_classifier("hf")(pixels), theirs(image), atol=0.05, rtol=0.02
    )
    save_class_folders(Path("pets"), ["cat", "dog"], shape=(16, 16, 3))
    assert proxygen.label(images="pets", classifier="hf", out="labels").count == 24
    result = proxygen.evaluate(model="hf", data="pets", attack="fgsm", eps=0)
    pixels, labels = read_all("pets")
    says_cat = np.array([theirs(Image.fromarray(each)).argmax().item() for each in pixels])
    assert result.clean_accuracy == pytest.approx(np.mean(says_cat != labels), abs=0.05)
    proxygen.fit_classifier(data="pets", init="hf", **AT_ONCE, out="m")
    assert Path("m/graph.json").exists()
    assert_same("m", "hf", (3, 16, 16), rows=[1, 0])


def test_a_processor_with_steps_of_its_own_is_refused():
    import transformers

    save_transformer("vit")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    transformers.MobileViTImageProcessor(**sizes).save_pretrained("hf")  # it swaps red and blue
    with pytest.raises(Refused, match="does more than resize"):
        proxygen.load_classifier("hf")


def test_one_override_gives_a_pipeline_two_different_pretrained_labellers():
    def labellers(pipeline, *changes):
        steps = read_pipeline(Run(pipeline=pipeline, set=["data=digits", *changes], out="run"))
        return [
            steps[name].settings.pick("arch", "init", "seed")
            for name in ("labeller-a", "labeller-b")
        ]

    first, second = labellers("folder", "pretrained=true")
    assert first["arch"] == "timm:resnet18.a1_in1k" != second["arch"]
    assert labellers("folder", "pretrained=false") == labellers("folder")
    first, second = labellers("folder", "fit_classifier.init=mine")
    assert first == {"arch": None, "init": "mine", "seed": 0} and second["seed"] == 1


def test_a_pipeline_runs_on_a_network_of_ones_own():
    changes = [*SMALL_DIGITS, f"model.arch={own()}", "proxy.min_confidence=0"]
    command = Command(
        Path("log").absolute(),
        "run",
        "digits",
        "--out",
        "run",
        *(f"--set={each}" for each in changes),
    )
    assert command.wait() == 0, command.err
    assert "The proxy data changes" in command.out and Path("run/baseline/graph.json").exists()


def wide_resnet_logits(weights, x, *, deepmind=False):
    """A WRN-10 from the names and the arithmetic that RobustBench's two classes have."""
    stem, block, first, one, second, two, skip, last, head = (
        "init_conv layer.{}.block.0 batchnorm_0 conv_0 batchnorm_1 conv_1 shortcut batchnorm logits"
        if deepmind
        else "conv1 block{1}.layer.0 bn1 conv1 bn2 conv2 convShortcut bn1 fc"
    ).split()

    def tensor(name, *shape):
        new = (
            torch.rand(shape) + 0.5
            if "var" in name
            else torch.randn(shape) / max(2, np.prod(shape[1:])) ** 0.5
        )
        return weights.setdefault(name, new)

    def conv(name, x, width, size, stride=1):
        sides = [0, 1] if deepmind and stride == 2 else [1, 1]
        x = functional.pad(x, sides * 2) if size == 3 else x
        return functional.conv2d(
            x, tensor(f"{name}.weight", width, x.shape[1], size, size), stride=stride
        )

    def activated(name, x):
        keys = "running_mean", "running_var", "weight", "bias"
        x = functional.batch_norm(x, *(tensor(f"{name}.{key}", x.shape[1]) for key in keys))
        return functional.silu(x) if deepmind else x.relu()

    x = conv(stem, x, 16, 3)
    for stage, width in enumerate([32, 64, 128]):
        at, stride = block.format(stage, stage + 1), min(stage + 1, 2)
        x = activated(f"{at}.{first}", x)
        inner = activated(f"{at}.{second}", conv(f"{at}.{one}", x, width, 3, stride))
        x = conv(f"{at}.{two}", inner, width, 3) + conv(f"{at}.{skip}", x, width, 1, stride)
    features = activated(last, x).mean(dim=(2, 3))
    return functional.linear(
        features, tensor(f"{head}.weight", 10, 128), tensor(f"{head}.bias", 10)
    )


def normalised(x, mean, std):
    return (x - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("Carmon2019Unlabeled", [0], [1]),
        ("Hendrycks2019Using", [0.5], [0.5]),
        ("Wang2023Better_WRN-28-10", [0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]),
    ],
)
def test_a_zoo_file_is_a_model_and_a_start(name, mean, std):
    weights, path = {}, Path(f"Linf/{name}.pt")

    def theirs(images):
        return wide_resnet_logits(weights, normalised(images, mean, std), deepmind="Wang" in name)

    theirs(torch.rand(1, 3, 32, 32))
    path.parent.mkdir()
    torch.save({"epoch": 1, "state_dict": {f"module.{key}": weights[key] for key in weights}}, path)
    assert_same(path, theirs, (3, 32, 32))
    assert proxygen.load_classifier(path).threat.eps == 8 / 255
    np.savez("data", image=random_pixels(60, 32, 32, 3), label=np.arange(60) % 10)
    proxygen.train(real="data.npz", init=path, attack_steps=1, **AT_ONCE, out="m")
    assert_same("m", theirs, (3, 32, 32))

    torch.save(weights | {"block1.layer.0.gate": torch.ones(1)}, path)
    with pytest.raises(Refused, match="it has block1.layer.0.gate"):
        proxygen.load_classifier(path)


def test_an_export_is_what_robustbench_loads():
    np.savez("data", image=random_pixels(60, 32, 32, 3), label=np.arange(60) % 10)
    proxygen.train(real="data.npz", arch="wrn-10-2", steps=2, batch_size=4, attack_steps=1, out="m")
    proxygen.export(dir="m", out="mine.pt")
    weights = torch.load("mine.pt", weights_only=True)
    names = set(weights)
    assert_same(
        lambda x: wide_resnet_logits(weights, (x - weights["mu"]) / weights["sigma"]),
        "m",
        (3, 32, 32),
    )
    assert set(weights) == names
    assert_same("mine.pt", "m", (3, 32, 32))
    assert proxygen.evaluate(model="mine.pt", data="data.npz", attack="fgsm").count == 12

    record = json.loads(Path("mine.json").read_text())
    assert (record["architecture"], record["eps"], record["autoattack_acc"]) == (
        "WideResNet-10-2",
        "8/255",
        None,
    )
    Path("mine.json").write_text(json.dumps(record | {"authors": "Me"}))
    proxygen.export(dir="m", out="mine.pt")
    assert json.loads(Path("mine.json").read_text())["authors"] == "Me"
    proxygen.evaluate(model="m", data="data.npz", attack="fgsm", out="test")
    with pytest.raises(Refused, match="needs AutoAttack"):
        proxygen.export(dir="m", evaluation="test", out="mine.pt")
    summary = json.loads(Path("test/summary.json").read_text())
    suite = autoattack_suite(nn.Identity(), Threat("linf", 0.03), 10, 0).name
    Path("test/summary.json").write_text(json.dumps(summary | {"suite": suite, "count": 10_000}))
    proxygen.export(dir="m", evaluation="test", out="mine.pt")
    record = json.loads(Path("mine.json").read_text())
    assert float(record["autoattack_acc"]) == round(100 * summary["robust_accuracy"], 2)
    with pytest.raises(Refused, match="model.json exists"):
        proxygen.export(dir="m", out="m/model.pt")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_other_files_of_weights_run_nothing(robust):
    torch.save({"state_dict": Trap()}, "m.pt")
    with pytest.raises(Refused, match=r"calls \w+.mkdir"):
        proxygen.load_classifier("m.pt")
    torch.export.save(torch.export.export(nn.Flatten(), (torch.zeros(2, 1, 8, 8),)), "other.pt2")
    with pytest.raises(Refused, match="may run any code"):
        proxygen.load_classifier("other.pt2")
    assert not Path("sprung").exists()

    proxygen.export(dir=robust, out="ours.pt2")
    assert_same("ours.pt2", torch.export.load("ours.pt2").module())
    with zipfile.ZipFile("ours.pt2") as whole, zipfile.ZipFile("cut.pt2", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if "weight_0" in name else None])
    with pytest.raises(Refused, match="is damaged"):
        proxygen.load_classifier("cut.pt2")


def save_corruptions(images, labels, names=("fog", "gaussian_noise")):
    Path("DIGITS-C").mkdir()
    np.save("DIGITS-C/labels.npy", np.tile(np.array(labels, np.uint8), 5))
    for seed, name in enumerate(names):
        noise = np.random.default_rng(seed).normal(size=images.shape)
        levels = [(images + 6 * severity**2 * noise).clip(0, 255) for severity in range(5)]
        np.save(f"DIGITS-C/{name}.npy", np.concatenate(levels).astype(np.uint8))


def test_corruptions_are_scored_by_kind_and_severity(robust, digits):
    images, labels = read_all(digits / "test")
    save_corruptions(images, labels)
    result = proxygen.evaluate(model=robust, data="DIGITS-C", out="test")
    pixels = torch.tensor(np.load("DIGITS-C/fog.npy")).permute(0, 3, 1, 2) / 255
    right = proxygen.load_classifier(robust)(pixels).argmax(dim=1).view(5, -1) == torch.tensor(
        labels
    )
    assert list(result.by_corruption["fog"].values()) == pytest.approx(
        right.double().mean(1).tolist(), abs=0.005
    )
    assert result.count > 790 and right[0].sum() > right[4].sum() + 50
    everything = [each for row in result.by_corruption.values() for each in row.values()]
    assert result.corruption_accuracy == pytest.approx(np.mean(everything))
    before = outputs(Path("test"))
    assert proxygen.evaluate(model=robust, data="DIGITS-C", out="test") == result
    assert before == outputs(Path("test"))
    assert "under 2 corruptions" in Path(proxygen.report(dir="test").path).read_text()
    Path("p.toml").write_text(f"[c]\ncommand = 'evaluate'\nmodel = '{robust}'\ndata = 'DIGITS-C'")
    planned = proxygen.run(pipeline="p.toml", out="run", plan=True).stages["c"]
    assert planned.size == len(labels) and planned.seconds > 0


def test_corruptions_of_learnt_images_are_refused(robust, digits):
    save_corruptions(*read_all(digits / "train"))
    with pytest.raises(Refused, match="learnt from the images"):
        proxygen.evaluate(model=robust, data="DIGITS-C")


def test_folders_of_corruptions_are_told_from_classes_of_those_names():
    for name in "snow/1", "snow/2", "fog/1":
        save_class_folders(Path("corrupted", name), "abc")
    result = proxygen.evaluate(model=own("load"), data="corrupted")
    assert {name: list(row) for name, row in result.by_corruption.items()} == {
        "fog": ["1"],
        "snow": ["1", "2"],
    }
    save_class_folders(Path("weather"), ["fog", "frost", "snow"])
    assert proxygen.evaluate(model=own("load"), data="weather", attack="fgsm", eps=0).count == 36
