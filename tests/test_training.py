import copy
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import everything, flip_byte, outputs, read_all, save_class_folders
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import proxygen
from benchmarks.past_threshold import broken
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend
from proxygen.classifiers.frozen import FrozenCopy
from proxygen.classifiers.trained import new_classifier
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner
from proxygen.methods.registry import load_method
from proxygen.ranks import Ranks
from proxygen.settings.training import METHODS
from proxygen.sources.loader import open_images, open_real
from proxygen.store.classes import Classes
from proxygen.store.reader import Reader
from proxygen.store.records import Shape
from proxygen.store.splits import Subset
from proxygen.training.batches import (
    Augmentation,
    BatchBuffers,
    Batches,
    ByRealShares,
    Mixture,
    epoch_order,
)
from proxygen.training.classifier import ClassifierJob
from proxygen.training.muon import Muon
from proxygen.training.optimiser import Average, Recipe
from proxygen.training.step import Step

CPU = Backend(torch.device("cpu"))
CIFAR = Shape(3, 32, 32)


@pytest.mark.parametrize(
    ("arch", "weights"),
    [("resnet18", 11_173_962), ("preact-resnet18", 11_172_170), ("wrn-28-10-silu", 36_479_194)],
)
def test_architectures_have_their_published_sizes(arch, weights):
    with torch.device("meta"):
        model = new_classifier(arch, CIFAR, Classes(10), None)
    assert sum(each.numel() for each in model.parameters()) == weights


@pytest.mark.parametrize(
    "arch",
    ["small", "patches", "strokes", "resnet9", "wrn-10-1-silu", "timm:test_resnet", "test_vit"],
)
def test_the_frozen_copy_follows_the_model_and_leaves_it_alone(arch):
    model, images = (
        new_classifier(arch, Shape(3, 14, 18), Classes(5), None),
        torch.rand(4, 3, 14, 18),
    )
    CPU.prepare(model)
    frozen = FrozenCopy(model, CPU)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
        model(images)
    frozen.refresh()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    (mine,) = torch.autograd.grad(frozen(images.requires_grad_()).square().sum(), images)
    assert model.training and all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (plain,) = torch.autograd.grad(model.eval()(images).square().sum(), images)
    assert (mine - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_network_for_strokes_has_its_ramp_and_hides_no_gradient(dtype, digits, tmp_path):
    proxygen.fit_classifier(data=digits, arch="strokes", centre=True, steps=1, out=tmp_path)
    model, levels = proxygen.load_classifier(tmp_path), torch.arange(256.0).view(1, 1, 16, 16)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        patches = model.network[0](model.inputs(levels.requires_grad_() / 255))
    expected = np.interp(levels.detach() / 255, [0.33, 0.57], [-1, 1])
    np.testing.assert_allclose(torch.pixel_shuffle(patches.detach(), 2), expected, atol=0.01)
    assert (torch.autograd.grad(patches.sum(), levels)[0] > 0).all()


def test_the_attack_past_a_threshold_finds_a_linear_heads_exact_mistakes():
    model, eps = new_classifier("strokes", Shape(1, 5, 7), Classes(3), None), 0.1
    head = torch.nn.Linear(48, 3)
    model.network = torch.nn.Sequential(model.network[0], torch.nn.Flatten(), head)
    clean = torch.rand(200, 1, 5, 7)
    labels = model.requires_grad_(False)(clean).argmax(dim=1)
    expected = torch.zeros(200, dtype=torch.bool)
    for target in range(3):
        towards = (head.weight[target] - head.weight[labels]).view(200, 4, 3, 4)
        worst = clean + eps * torch.pixel_shuffle(towards, 2)[:, :, :5, :7].sign()
        expected |= model(worst.clamp(0, 1)).argmax(dim=1) != labels
    assert 0.2 < expected.float().mean() < 0.95
    assert torch.equal(broken(model, clean, labels, eps, steps=3), expected)


def test_a_half_precision_attack_is_as_strong_and_stays_in_the_ball(robust, digits):
    pixels, labels = read_all(digits / "test")
    images, labels, threat = CPU.images(pixels), torch.tensor(labels), Threat("linf", 1 / 8)
    model, accuracies = proxygen.load_classifier(robust), []
    for dtype in (torch.float32, torch.bfloat16):
        learner = Learner(model, replace(CPU, dtype=dtype), threat)
        attacked = learner.pgd(
            Batch(images, labels, None, None, len(labels), torch.Generator(), Ranks())
        )
        assert attacked.dtype == torch.float32 and threat.contains(attacked, images).all()
        accuracies.append((model(attacked).argmax(1) == labels).float().mean())
    assert accuracies[0] < 0.9 and abs(accuracies[0] - accuracies[1]) <= 0.005


@pytest.mark.parametrize("name", METHODS)
def test_a_step_never_reads_from_the_device(name):
    """The meta device holds no values, so a host sync or a stray CPU tensor fails on it."""
    backend = Backend(torch.device("meta"))
    learner = Learner(
        new_classifier("wrn-10-1", CIFAR, Classes(10), None), backend, Threat("linf", 0.1)
    )
    learner.full_attack_steps, learner.progress = 1, 0.3
    learner.batch_size, learner.real_count = 4, 9
    rows = torch.zeros(4, dtype=torch.long, device="meta")
    images, weights = learner.zeros(4, *CIFAR), learner.zeros(4)
    batch = Batch(images, rows, weights, rows, 4, torch.Generator(), Ranks())
    batch = replace(
        batch,
        images=Augmentation(4, True, augment_synthetic=False).apply(
            images, batch.uniform(3, 1), rows
        ),
    )
    method = load_method(name, {})
    method.start(learner)
    learner.state.get("strength", torch.zeros(())).fill_(2)
    assert next(method.gradients(learner, batch)).is_meta
    assert all(each.grad.is_meta for each in learner.model.parameters())


def test_batches_are_exactly_mixed_at_any_world_size(digits, proxy):
    real, synthetic = open_real(str(digits)).train, Subset.whole(Reader([open_images(str(proxy))]))
    batches = Batches(real, synthetic, Mixture.of(18, 0.5, 0.4), Augmentation(1, True), seed=3)

    def seventh(ranks):
        buffers = BatchBuffers(batches, CPU, ranks)
        buffers.fill(batches.load(7, ranks))
        return buffers.batch()

    whole = seventh(Ranks())
    is_real = whole.real_rows >= 0
    assert is_real.sum() == 9 and whole.weights[is_real].sum() == pytest.approx(0.4)
    assert whole.weights.sum() == pytest.approx(1)
    for rank in range(4):
        part = seventh(Ranks(rank, 4))
        assert torch.equal(part.images, whole.images[rank::4])
        assert (part.real_rows >= 0).sum() in (2, 3)


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_images_keep_the_real_class_shares(seed, tmp_path, caplog):
    random, subsets = np.random.default_rng(seed), []
    for name, shares in [("real", [0.5, 0.1, 0.3, 0.1]), ("pool", [0.03, 0.8, 0.17, 0])]:
        labels = np.append(random.choice(4, 200, p=shares), 3)
        np.savez(tmp_path / f"{name}.npz", image=np.zeros((201, 4, 4), "u1"), label=labels)
        reader = Reader([open_images(str(tmp_path / f"{name}.npz"))])
        subsets.append(Subset(reader, np.array([7, 200]), others=True))
    real, pool = (each.first(len(each)).labels for each in subsets)
    wanted = np.bincount(real)[:3]

    rows = ByRealShares(*subsets, seed).rows(np.arange(9 * wanted.sum()))
    assert "1 classes have no synthetic image" in caplog.text
    for each_round in rows.reshape(9, -1):
        assert np.array_equal(np.bincount(pool[each_round]), wanted)
    uses = np.bincount(rows, minlength=len(pool))
    assert all(np.ptp(uses[pool == label]) <= 1 for label in range(3))


@pytest.mark.parametrize(("margin", "step"), [(None, 2), (1, 3), (9, 4)])
def test_later_weights_are_kept_within_the_margin(margin, step, digits, tmp_path, monkeypatch):
    scores = iter([0.5, 0.8, 0.77, 0.75])  # a standard error is 0.04
    monkeypatch.setattr(ClassifierJob, "validate", lambda *_: {"clean_accuracy": next(scores)})
    settings = {"data": digits, "steps": 4, "validate_every": 1, "validation_count": 100}
    result = proxygen.fit_classifier(**settings, best_margin=margin, centre=True, out=tmp_path)
    weights = [(tmp_path / f"{name}.safetensors").read_bytes() for name in ("model", "last")]
    assert result.best["step"] == step and (weights[0] == weights[1]) == (step == 4)
    mean = read_all(digits / "train")[0].mean() / 255
    assert float(proxygen.load_classifier(tmp_path).mean) == pytest.approx(mean, abs=0.015)


def test_muon_takes_the_steps_of_torchs_own_and_adamw_the_rest():
    ours = torch.nn.Linear(24, 40)
    theirs, settings = copy.deepcopy(ours), {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": list(ours.parameters()), **settings}], 0.01, ours, torch.float32),
        torch.optim.Muon([theirs.weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([theirs.bias], betas=(0.9, 0.99), **settings),
    ]
    start = ours.weight.detach().clone()
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch's works in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - start).norm()
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_each_pass_has_every_image_once():
    first, second = epoch_order(np.arange(200), 100, seed=0).reshape(2, 100)
    assert sorted(first) == sorted(second) == list(range(100)) and list(first) != list(second)


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_shift_and_mirror_and_nothing_else(flip):
    image, count = torch.rand(2, 5, 6), 400
    rows = torch.arange(count) - 1
    images, draws = image.expand(count, -1, -1, -1), torch.rand(count, 3, 1)
    result = Augmentation(1, flip, augment_synthetic=False).apply(images, draws, rows)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = torch.stack([padded[:, y : y + 5, x : x + 6] for y in range(3) for x in range(3)])
    expected = torch.cat([crops, crops.flip(3)]) if flip else crops
    assert torch.equal(result.unique(dim=0), expected.unique(dim=0)) and torch.equal(
        result[0], image
    )


def test_the_average_trails_the_weights():
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    average, recipe = Average(model, CPU), Recipe(2000, "sgd", 1, 0, True, "cosine", 0, 0.9, 0)
    for step, value, expected in [(0, 5, 5), (1000, 15, 6)]:
        model.weight.fill_(value)
        average.update(torch.tensor(recipe.average_weight(step)))
        assert average.model.weight.item() == pytest.approx(expected)


def test_adversarial_training_is_more_robust_than_natural(robust, labellers, digits):
    hardened, natural = (
        proxygen.evaluate(model=model, data=digits, attack="pgd", eps=1 / 8, count=300)
        for model in (robust, labellers[0])
    )
    assert hardened.robust_accuracy > max(0.7, natural.robust_accuracy + 0.1)


def test_the_logs_hold_the_validations_that_chose_the_model(robust):
    rows = [json.loads(line) for line in (robust / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(robust / "tensorboard")).Reload().Scalars("robust_accuracy")
    validated = [row for row in rows if "robust_accuracy" in row]
    assert [event.step for event in events] == [row["step"] for row in validated]
    assert rows[-1]["step"] == 150 and rows[-1]["loss"] < rows[0]["loss"]


def interrupt(monkeypatch, step, **settings):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        learn = Step.__call__
        patch.setattr(
            Step, "__call__", lambda loop, b: learn(loop, b) if loop.state.step < step else 1 / 0
        )
        proxygen.train(**settings)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    optimizer, digits, tmp_path, monkeypatch
):
    settings = {
        "real": digits,
        "steps": 12,
        "batch_size": 8,
        "attack_steps": 1,
        "checkpoint_every": 3,
    }
    settings |= {"arch": "wrn-10-1", "optimizer": optimizer, "validation_count": 4, "crop": 1}
    proxygen.train(**settings, out=tmp_path / "straight")
    interrupt(monkeypatch, 10, **settings, out=tmp_path / "run")
    assert proxygen.status(dir=tmp_path / "run").count == 9
    flip_byte(tmp_path / "run/checkpoints/000000009.safetensors", -1)
    assert proxygen.train(**settings, out=tmp_path / "run").first_step == 6
    assert outputs(tmp_path / "run") == outputs(tmp_path / "straight")


@pytest.mark.parametrize("quota", [None, 2])
def test_a_run_keeps_the_data_it_started_with(
    quota, digits, generator, labellers, tmp_path, monkeypatch
):
    def grow(count):
        proxygen.sample(model=generator, count=count, steps=2, out=tmp_path / "s")
        proxygen.label(images=tmp_path / "s", classifier=labellers, out=tmp_path / "l")
        proxygen.filter(
            labels=tmp_path / "l", min_confidence=0, per_class=quota, out=tmp_path / "f"
        )

    settings = {"real": digits, "synthetic": tmp_path / "f", "steps": 20, "attack_steps": 1}
    grow(40)
    proxygen.train(**settings, out=tmp_path / "straight")
    interrupt(monkeypatch, 10, **settings, out=tmp_path / "run")
    grow(80)
    assert proxygen.train(**settings, out=tmp_path / "run").first_step == 10
    assert outputs(tmp_path / "run") == outputs(tmp_path / "straight")


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(robust, digits, tmp_path):
    out = shutil.copytree(robust, tmp_path / "moved")
    settings, before = (
        {"real": "digits", "steps": 150, "attack_steps": 3, "out": out},
        everything(out),
    )
    assert proxygen.train(**settings, eps=0.125).first_step == 150
    with pytest.raises(Refused, match="eps: 0.125 there, 0.1 now"):
        proxygen.train(**settings, eps=0.1)
    assert everything(out) == before


def test_divergence_stops_before_it_reaches_a_checkpoint(digits, tmp_path):
    with pytest.raises(Refused, match="NaN or infinite"):
        proxygen.train(
            real=digits, optimizer="sgd", lr=1e12, steps=50, attack_steps=1, out=tmp_path
        )
    assert not list(tmp_path.rglob("*.safetensors"))


def test_several_synthetic_sets_are_matched_by_class_name(tmp_path):
    real = save_class_folders(tmp_path / "real", ["cat", "dog"])
    swapped = tmp_path / "swapped.parquet"
    proxygen.export(dir=real, out=swapped)
    import pyarrow.parquet as pq

    table = pq.read_table(swapped)
    metadata = {
        "huggingface": table.schema.metadata[b"huggingface"].replace(
            b'"cat", "dog"', b'"dog", "cat"'
        )
    }
    table = table.set_column(1, "label", [1 - table["label"].to_numpy()])
    pq.write_table(table.replace_schema_metadata(metadata), swapped)
    reader = Reader(
        [open_images(str(swapped)), open_images(str(real))], like=open_images(str(real))
    )
    assert reader.read(np.arange(48)).labels.tolist() == 2 * read_all(real)[1]


@pytest.mark.parametrize("arch", ["wrn-10-1", "timm:test_resnet"])
def test_an_exported_model_runs_with_torch_alone(arch, digits, tmp_path):
    proxygen.fit_classifier(data=digits, arch=arch, steps=3, batch_size=8, out=tmp_path / "model")
    for _ in range(2):
        proxygen.export(dir=tmp_path / "model", out=tmp_path / "model.pt2")
    model, images = (
        proxygen.load_classifier(tmp_path / "model"),
        torch.rand(5, 1, 8, 8, requires_grad=True),
    )
    logits = model(images)
    torch.save(
        [images, logits, *torch.autograd.grad(logits.sum(), images)], tmp_path / "expected.pt"
    )
    program = """
import sys, torch
sys.modules["proxygen"] = sys.modules["timm"] = None
model = torch.export.load("model.pt2").module()
images, logits, gradient = torch.load("expected.pt")
torch.testing.assert_close(model(images[:1]), logits[:1], atol=1e-4, rtol=1e-4)
torch.testing.assert_close(torch.autograd.grad(model(images).sum(), images)[0], gradient)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_trades_moves_every_image_in_half_precision():
    torch.manual_seed(0)
    model = new_classifier("small", Shape(1, 8, 8), Classes(2), None)
    learner = Learner(model, replace(CPU, dtype=torch.bfloat16), Threat("linf", 0.1))
    images, seen = torch.rand(200, 1, 8, 8), []
    learner.frozen()
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = Batch(
        images, torch.zeros(200).long(), torch.ones(200), None, 200, torch.Generator(), Ranks()
    )
    next(load_method("trades", {}).gradients(learner, batch))
    assert (seen[-1] - images).abs().amax((1, 2, 3)).min() > 0.05


def test_one_class_is_refused_and_a_class_may_be_called_train(tmp_path):
    with pytest.raises(Refused, match="one class only"):
        proxygen.train(real=save_class_folders(tmp_path / "one", ["cat"]), out=tmp_path / "out")
    assert proxygen.open_dataset(
        save_class_folders(tmp_path / "two", ["bus", "train"])
    ).classes == ["bus", "train"]
