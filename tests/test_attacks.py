import logging
import re
from collections import Counter
from functools import partial

import numpy as np
import pyautoattack
import pytest
import torch
from scipy import stats
from support import everything, read_all, read_tables

import proxygen
from proxygen import progress
from proxygen.attacks.pgd import ascend, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.errors import Refused
from proxygen.evaluation import suites
from proxygen.evaluation.intervals import chance_of_at_least, wilson
from proxygen.noise import ImageNoise
from proxygen.store.folder import Folder

LINEAR = """
import torch

class Linear(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.w = torch.nn.Parameter(scale * torch.cos(torch.arange(36.0)))

    def forward(self, x):
        score = (x.view(len(x), -1) - 0.5) @ self.w
        return torch.stack([-score / 2, score / 2], dim=1)

def plain():
    return Linear(1)

def overconfident():
    return Linear(1e4)

class Rounded(Linear):
    def forward(self, x):
        return super().forward((x * 255).round() / 255)

def masked():
    return Rounded(1)

class Broken(Linear):
    def forward(self, x):
        return super().forward(x + (0 * x).sqrt())

def nan_gradient():
    return Broken(1)
"""
W = np.cos(np.arange(36.0))


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """Two classes, far enough from 0 and 1 that the ball is never clipped, and their margins."""
    root = tmp_path_factory.mktemp("linear")
    (root / "model.py").write_text(LINEAR)
    pixels = np.random.default_rng(0).integers(80, 176, (120, 6, 6), np.uint8)
    scores = (pixels.reshape(120, -1) / 255 - 0.5) @ W
    labels = (scores > 0) ^ (np.arange(120) % 10 == 0)
    for split in ("train", "test"):
        np.savez(root / f"{split}.npz", image=pixels + (split == "train"), label=labels.astype(int))
    return root, np.where(labels, scores, -scores)


@pytest.mark.parametrize("model", ["plain", "overconfident"])
@pytest.mark.parametrize("attack", ["fgsm", "ifgsm", "pgd"])
@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.015, 1), ("l2", 0.08, 2)])
def test_attacks_reach_a_linear_models_optimum(model, attack, norm, eps, dual, linear, tmp_path):
    root, margins = linear
    result = proxygen.evaluate(
        model=f"{root}/model.py:{model}", data=root, attack=attack, norm=norm, eps=eps, out=tmp_path
    )
    robust = margins > eps * np.linalg.norm(W, dual)
    assert 0.2 < robust.mean() < 0.6
    assert [why is None for why in read_tables(tmp_path)["broken_by"]] == robust.tolist()
    assert (result.count, result.clean_accuracy, result.robust_accuracy) == (
        120,
        0.9,
        robust.mean(),
    )


def test_the_training_attack_stops_at_the_edge_of_the_image_range():
    weights, clean = torch.randn(3, 5, 5), torch.rand(4, 3, 5, 5)
    threat, labels = Threat("linf", 0.2), torch.zeros(4, dtype=torch.long)

    def network(x):
        return torch.stack([0 * x.sum((1, 2, 3)), (x * weights).sum((1, 2, 3))], dim=1)

    start = threat.start(clean, ImageNoise(0, torch.arange(4)))
    found = ascend(network, clean, start, wrong_class_odds(labels), threat, 10)
    torch.testing.assert_close(found, (clean + 0.2 * weights.sign()).clamp(0, 1))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_starts_are_uniform_in_the_ball(norm):
    threat, clean = Threat(norm, 0.1), torch.full((2000, 1, 2, 2), 0.5)
    radii = threat.size(threat.start(clean, ImageNoise(0, torch.arange(2000))) - clean) / 0.1
    assert stats.kstest(radii.flatten() ** 4, "uniform").pvalue > 0.01


def test_the_curve_and_two_class_autoattack_are_exact(linear):
    root, margins = linear
    result = proxygen.evaluate(
        model=f"{root}/model.py:plain", data=root, eps=0.015, count=40, curve=[0, 0.03]
    )
    assert "without apgd-t" in result.suite and not result.warnings
    expected = [np.mean(margins[:40] > eps * np.abs(W).sum()) for eps in (0, 0.015, 0.03)]
    assert [point["robust_accuracy"] for point in result.curve] == expected


def test_masked_gradients_are_flagged(linear):
    root, margins = linear
    result = proxygen.evaluate(model=f"{root}/model.py:masked", data=root, eps=4 / 255, count=30)
    assert result.after_attack["apgd-ce"] > result.robust_accuracy
    assert result.robust_accuracy >= np.mean(margins[:30] > 4 / 255 * np.abs(W).sum())
    assert "Square broke" in result.warnings[0] and "gradient is zero on 30" in result.warnings[1]


@pytest.mark.parametrize("attack", ["pgd", "quick", "autoattack"])
def test_a_nan_gradient_is_not_taken_for_robustness(attack, linear):
    with pytest.raises(Refused, match="NaN or infinity in its gradients"):
        proxygen.evaluate(
            model=f"{linear[0]}/model.py:nan_gradient", data=linear[0], attack=attack, eps=0.01
        )


@pytest.mark.parametrize(
    ("norm", "eps"), [("Linf", 0.17), pytest.param("L2", 0.9, marks=pytest.mark.slow)]
)
def test_autoattack_equals_the_authors_called_directly(norm, eps, robust, digits, tmp_path):
    state = torch.get_rng_state()
    result = proxygen.evaluate(
        model=robust, data=digits, norm=norm.lower(), eps=eps, count=16, out=tmp_path
    )
    assert torch.equal(state, torch.get_rng_state())

    pixels, labels = read_all(digits / "test")
    x, y = torch.from_numpy(pixels[:16]).reshape(16, 1, 8, 8) / 255, torch.tensor(labels[:16])
    model = proxygen.load_classifier(robust)
    found, _ = pyautoattack.AutoAttack(model, norm=norm, eps=eps, seed=0).run_standard_evaluation(
        x, y
    )
    survived = (model(found).argmax(1) == y).tolist()
    assert [why is None for why in read_tables(tmp_path)["broken_by"]] == survived
    assert (
        result.suite == "autoattack (standard)"
        and 0 < result.robust_accuracy < result.clean_accuracy
    )


@pytest.fixture
def attacked(monkeypatch):
    """How many images each of the authors' attacks is given."""
    counts, build = Counter(), suites._authors_attacks

    def counted(name, attack, clean, *others):
        counts[name] += len(clean)
        return attack(clean, *others)

    def counting(*arguments):
        return {name: partial(counted, name, each) for name, each in build(*arguments).items()}

    monkeypatch.setattr(suites, "_authors_attacks", counting)
    return counts


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_quick_is_exact_on_a_linear_model_and_samples_the_costly_attacks(
    has_bfloat16, linear, attacked, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    root, margins = linear
    settings = {"model": f"{root}/model.py:plain", "data": root, "eps": 0.015, "out": tmp_path}
    result = proxygen.evaluate(**settings, attack="quick", sample_count=10)
    robust = margins > 0.015 * np.abs(W).sum()
    assert [why is None for why in read_tables(tmp_path)["broken_by"]] == robust.tolist()
    assert attacked["square"] == attacked["fab-t"] == robust[:10].sum() > 0
    assert attacked["apgd-ce"] >= 108 and "fab-t and square on 10" in str(result)
    assert "autoattack" not in str(result).lower()


def test_quick_tries_everything_on_all_images_once_its_sample_needs_it(linear, tmp_path):
    settings = {"model": f"{linear[0]}/model.py:masked", "data": linear[0], "eps": 4 / 255}
    settings |= {"attack": "quick", "count": 24, "sample_count": 8, "shard_size": 16}
    # This worker's own share is the second shard, which is not in the sample.
    assert not proxygen.evaluate(**settings, worker="1/2", out=tmp_path).complete
    assert "square" in read_tables(tmp_path)["broken_by"][8:]
    result = proxygen.evaluate(**settings, worker="0/2", out=tmp_path)
    assert result.sample_count is None and "Square broke" in result.warnings[0]


def test_quick_falls_back_on_fewer_images_only_if_all_need_every_attack(linear, tmp_path):
    settings = {"data": linear[0], "eps": 4 / 255, "attack": "quick", "count": 24}
    settings |= {"sample_count": 8, "fallback_count": 11}
    assert proxygen.evaluate(model=f"{linear[0]}/model.py:plain", **settings).count == 24

    settings |= {"model": f"{linear[0]}/model.py:masked", "out": tmp_path}
    result, written = proxygen.evaluate(**settings), everything(tmp_path)
    assert (result.count, result.sample_count) == (11, None)
    assert len(read_tables(tmp_path)["id"]) == 11 and Folder.open(tmp_path).is_complete()
    assert proxygen.evaluate(**settings) == result and everything(tmp_path) == written
    assert proxygen.evaluate(**settings | {"fallback_count": None}).count == 24


def test_quick_searches_again_where_half_precision_was_wrong(linear):
    root, margins = linear
    exact = proxygen.load_classifier(f"{root}/model.py:plain")
    pixels, labels = read_all(root / "test.npz")
    clean, labels = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels)

    def misleading(images):
        return -exact(images)

    suite = suites.quick_suite(exact, misleading, Threat("linf", 0.015), 2, seed=0)
    rows = torch.from_numpy(margins > 0)
    proposed = suite.attacks["apgd-ce"](clean[rows], labels[rows], labels[rows])
    survived = exact(proposed).argmax(1) == labels[rows]
    assert survived.tolist() == (margins[rows] > 0.015 * np.abs(W).sum()).tolist()


def test_quick_agrees_with_autoattack_and_shows_progress_within_a_shard(
    robust, digits, caplog, monkeypatch
):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    caplog.set_level(logging.INFO, "proxygen")
    full, quick = (
        proxygen.evaluate(model=robust, data=digits, count=40, eps=0.17, attack=each, **sample)
        for each, sample in [("autoattack", {}), ("quick", {"sample_count": 5})]
    )
    assert 0.1 < quick.robust_accuracy < 0.9 and quick.suite == "quick"
    # Their batches differ, and so their random starts, which can decide a borderline image.
    assert abs(quick.robust_accuracy - full.robust_accuracy) < 1.5 / 40
    assert len(set(re.findall(r"0/40 images.* square .* ([\d,]+) passes", caplog.text))) > 5


def test_evaluation_splits_across_workers_and_extends(robust, digits, tmp_path):
    settings = {"model": robust, "data": digits, "attack": "pgd", "attack_steps": 5}
    shared = settings | {"shard_size": 30, "out": tmp_path}
    assert not proxygen.evaluate(**shared, count=100, worker="0/2").complete
    assert proxygen.evaluate(**shared, count=100, worker="1/2") == proxygen.evaluate(
        **settings, count=100
    )
    for count in (150, 45):
        result = proxygen.evaluate(**shared, count=count)
        assert result == proxygen.evaluate(**settings, count=count, batch_size=7)
    assert (result.norm, result.eps) == ("linf", 1 / 8)


def test_part_of_a_sorted_test_split_has_every_class(robust, digits, tmp_path):
    pixels, labels = read_all(digits / "test")
    for split in ("train", "test"):
        np.savez(tmp_path / f"{split}.npz", image=pixels[np.argsort(labels)], label=np.sort(labels))
    result = proxygen.evaluate(model=robust, data=tmp_path, attack="fgsm", count=70)
    assert len(result.by_class) == 10


def test_a_labeller_has_no_default_radius(labellers, digits):
    with pytest.raises(Refused, match="--eps 8/255"):
        proxygen.evaluate(model=labellers[0], data=digits)


@pytest.mark.parametrize("trials", [0, 1, 30])
def test_the_binomial_tail_also_holds_at_its_ends(trials):
    hits = np.arange(-3.0, trials + 1)
    expected = stats.binom.sf(hits - 1, trials, 0.3)
    np.testing.assert_allclose(chance_of_at_least(hits, trials, 0.3), expected)


def test_wilson_intervals():
    for hits, count in [(0, 10), (7, 10), (650, 797)]:
        expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
        assert wilson(hits, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_certified_radii_approach_a_linear_models_from_below(linear, tmp_path):
    root, margins = linear
    result = proxygen.certify(
        model=f"{root}/model.py:plain", data=root, sigma=0.25, count=30, draws=20_000, out=tmp_path
    )
    table, distances = read_tables(tmp_path), np.abs(margins[:30]) / np.linalg.norm(W)
    assert np.all(table["radius"] <= distances) and np.all(table["radius"] > distances - 0.03)
    assert result.abstained == table["prediction"].count(-1) < 6
    right = np.equal(table["prediction"], table["label"])
    assert result.curve[1]["accuracy"] == np.mean(right & (np.array(table["radius"]) >= 0.125))


def test_a_thousand_classes(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 4, 4), np.uint8)
    for split in ("train", "test"):
        np.savez(tmp_path / f"{split}.npz", image=pixels, label=np.arange(1000))
    (tmp_path / "nearest.py").write_text(f"""
import numpy, torch

class Nearest(torch.nn.Module):
    centres = torch.tensor(numpy.load("{tmp_path}/test.npz")["image"]).flatten(1) / 255

    def forward(self, x):
        return 2 * x.flatten(1) @ self.centres.T - self.centres.square().sum(1)
""")
    result = proxygen.evaluate(
        model=f"{tmp_path}/nearest.py:Nearest", data=tmp_path, eps=0.3, count=4
    )
    assert (result.suite, result.clean_accuracy, result.robust_accuracy) == (
        "autoattack (standard)",
        1,
        0,
    )
