import json
import re
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import linalg
from support import random_pixels, read_all, read_tables, save_class_folders

import proxygen
from proxygen.assessment import features
from proxygen.assessment.arc import area
from proxygen.assessment.robustness import margins
from proxygen.assessment.wasserstein import matched_distances
from proxygen.backend import Backend
from proxygen.errors import Refused
from proxygen.store.records import Images

CPU = Backend(torch.device("cpu"))


def save(path, pixels, labels):
    np.savez(path, image=np.asarray(pixels, np.uint8), label=labels)
    return path


@pytest.mark.parametrize(("norm", "distance"), [("linf", 0.2), ("l2", 0.2 * 4)])
def test_shifted_point_masses(norm, distance, tmp_path):
    labels = np.arange(200) % 2
    real = save(tmp_path / "real.npz", np.full((200, 4, 4), 100), labels)
    proxy = save(tmp_path / "proxy.npz", np.full((200, 4, 4), 151), labels)
    proxygen.fit_classifier(data=real, steps=1, out=tmp_path / "features")
    settings = {"proxy": proxy, "real": real, "norm": norm, "features": tmp_path / "features"}
    result = proxygen.assess(**settings, steps=60, out=tmp_path / "out")
    assert result.conditional_wasserstein == pytest.approx(distance)
    assert result.measures["conditional_wasserstein"]["floor"] == 0
    assert result.arc == pytest.approx(distance / 4, rel=0.1) and result.copy_rate == 0
    assert proxygen.assess(**settings, steps=60, out=tmp_path / "out") == result


def test_transport_finds_the_best_of_all_matchings():
    first, second = random_pixels(6, 4, 4, 1), random_pixels(6, 4, 4, 1, seed=1)
    costs = [
        np.linalg.norm((first / 255 - second[list(order)] / 255).reshape(6, -1), axis=1).mean()
        for order in permutations(range(6))
    ]
    assert matched_distances(first, second, "l2").mean() == pytest.approx(min(costs))


def test_area_takes_the_best_discriminator_at_each_radius():
    assert area(np.array([[1, 1, 1, 1], [0, 3, 3, 3]])) == pytest.approx(0.5 * 1 + 0.25 * 2)
    assert area(np.array([[0, 0, 9, 9]])) == 0


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_average_robustness_of_a_linear_model(norm, dual):
    weights = torch.cos(torch.arange(36.0))
    pixels = np.random.default_rng(0).integers(100, 156, (50, 6, 6, 1), np.uint8)
    scores = (pixels.reshape(50, -1) / 255 - 0.5) @ weights.numpy()
    labels = ((scores > 0) ^ (np.arange(50) % 10 == 0)).astype(np.int64)

    def network(x):
        return torch.stack([0 * x.sum((1, 2, 3)), (x.flatten(1) - 0.5) @ weights], dim=1)

    exact = np.where(labels, scores, -scores).clip(0) / np.linalg.norm(weights, dual)
    found = margins(network, Images(pixels, labels), norm, CPU)
    assert np.all(found >= exact - 1e-6)
    np.testing.assert_allclose(found, exact, rtol=0.02, atol=1e-5)


def test_frechet_distance_against_the_textbook_formula():
    generator = np.random.default_rng(0)
    a, b = (
        generator.normal(size=(200, 5)) @ generator.normal(size=(5, 5)) + shift for shift in (0, 1)
    )
    first, second = np.cov(a.T), np.cov(b.T)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(
        first + second - 2 * linalg.sqrtm(first @ second).real
    )
    assert features.frechet(a, b) == pytest.approx(expected)


def test_a_dropped_mode_costs_recall_and_not_precision():
    generator = np.random.default_rng(0)
    real = generator.normal(size=(800, 2)) + 50 * (np.arange(800) % 2)[:, None]
    measures = features.compare(real, generator.normal(size=(400, 2)), seed=0)
    assert (
        measures["precision"].value > 0.9
        and 0.4 < measures["recall"].value <= 0.5 < measures["recall"].floor
    )


@pytest.fixture(scope="module")
def planted(tmp_path_factory, digits):
    """Half of the test split plays a perfect generator, with copies planted among its images."""
    root = tmp_path_factory.mktemp("planted")
    (train, train_labels), (test, test_labels) = (
        read_all(digits / "train"),
        read_all(digits / "test"),
    )
    (root / "real").mkdir()
    save(root / "real/train.npz", train, train_labels)
    save(root / "real/validation.npz", test[:50], test_labels[:50])
    save(root / "real/test.npz", test[50:400], test_labels[50:400])
    noise = np.random.default_rng(0).integers(-4, 5, (20, 8, 8, 1))
    pixels = [(train[:20] + noise).clip(0, 255), train[20:40, :, ::-1], test[50:70], test[400:740]]
    save(
        root / "proxy.npz",
        np.concatenate(pixels),
        train_labels[:40] + test_labels[50:70] + test_labels[400:740],
    )
    result = proxygen.assess(
        proxy=root / "proxy.npz", real=root / "real", steps=40, out=root / "assessed"
    )
    return root, result


def test_planted_copies_are_counted_and_a_perfect_generator_scores_as_real_data(planted):
    _, result = planted
    assert result.copy_rate == pytest.approx(0.1, abs=0.005)
    assert result.measures["test_copy_rate"]["value"] == pytest.approx(0.05, abs=0.005)
    distance = result.measures["conditional_wasserstein"]
    assert distance["value"] == pytest.approx(distance["floor"], rel=0.1) and result.arc < 0.01


def test_the_filter_drops_copies_and_ranks_by_realism(planted, labellers, tmp_path):
    root, _ = planted
    discriminator = root / "assessed/discriminator-0"
    proxygen.label(
        images=root / "proxy.npz",
        classifier=labellers,
        data=root / "real",
        copies=True,
        discriminator=discriminator,
        precision="float32",
        out=tmp_path / "l",
    )
    everything = {"labels": tmp_path / "l", "min_confidence": 0, "agreement": False}
    proxygen.filter(**everything, drop_copies=True, out=tmp_path / "novel")
    reasons = read_tables(tmp_path / "novel")["dropped"]
    assert reasons[:60] == ["copy"] * 60 and reasons[60:].count("copy") <= 3

    proxygen.filter(**everything, per_class=1, rank="realism", out=tmp_path / "best")
    table = {name: np.array(column) for name, column in read_tables(tmp_path / "best").items()}
    images = CPU.images(read_all(root / "proxy.npz")[0])
    realism = proxygen.load_classifier(discriminator)(images).softmax(1)[:, 1].detach().numpy()
    np.testing.assert_allclose(table["realism"], realism, atol=1e-5)
    for row in np.flatnonzero(np.equal(table["dropped"], None)):
        assert (
            table["realism"][row] == table["realism"][table["label"] == table["label"][row]].max()
        )


def test_filtering_by_what_was_not_scored_is_refused(labels, tmp_path):
    with pytest.raises(Refused, match="label --copies"):
        proxygen.filter(labels=labels, drop_copies=True, out=tmp_path)


def test_the_decomposition_adds_up_and_noise_scores_badly(
    planted, digits, proxy, samples, tmp_path
):
    proxygen.train(real=digits, synthetic=proxy, steps=40, attack_steps=1, out=tmp_path / "model")
    result = proxygen.assess(
        proxy=samples,
        real=digits,
        model=tmp_path / "model",
        features=tmp_path / "model",
        steps=40,
        count=100,
        out=tmp_path / "out",
    )
    terms = ("empirical_robustness", "generalisation_penalty", "distribution_shift_penalty")
    total = sum(result.measures[term]["value"] for term in terms)
    assert total == pytest.approx(result.measures["average_robustness"]["value"])
    assert result.measures["generalisation_penalty"]["count"] <= 250 - len(read_all(proxy)[1])
    assert 5 * planted[1].arc < result.arc <= result.conditional_wasserstein / 4
    assert "Conditional Wasserstein distance" in str(result)
    page = proxygen.report(dir=tmp_path / "out").path
    assert "Distribution-shift penalty" in (tmp_path / page).read_text()


def test_standard_fid_goes_through_torch_fidelity(tmp_path, monkeypatch):
    """With random weights, and few features: the real ones need a download and minutes."""
    import torch_fidelity
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_, **__: None)
        torch.save({}, tmp_path / "weights.pth")
        network = FeatureExtractorInceptionV3("", ["64"], str(tmp_path / "weights.pth"))
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    calculate = torch_fidelity.calculate_metrics
    monkeypatch.setattr(
        torch_fidelity,
        "calculate_metrics",
        lambda **keywords: calculate(**keywords, feature_layer_fid="64"),
    )
    # A worker process would run a script that has no `__main__` guard again.
    monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
    real = random_pixels(6, 8, 8, 1)
    same, darker = (
        features.standard_fid(real, other, CPU, tmp_path / "weights.pth")
        for other in (real, real // 4)
    )
    assert abs(same) < darker / 100


def test_a_report_keeps_names_as_text_and_needs_no_network(tmp_path):
    hostile = '<script>alert(1)<&>"'
    data = save_class_folders(tmp_path / "data", [hostile, "plain"], 20)
    proxygen.fit_classifier(data=data, steps=30, batch_size=8, out=tmp_path / "c")
    proxygen.label(images=data, classifier=[tmp_path / "c"] * 2, data=data, out=tmp_path / "<b>")
    proxygen.filter(labels=tmp_path / "<b>", out=tmp_path / "f")
    for stage in ("c", "<b>", "f"):
        page = (tmp_path / proxygen.report(dir=tmp_path / stage).path).read_text()
        assert "<script" not in page and "<h1><b>" not in page
        assert ("&lt;script&gt;" in page) == (stage != "c")
        assert not re.search(r"https?:|url\(|@import", page)


def test_an_unfinished_stage_has_a_report(samples, tmp_path):
    pool = shutil.copytree(samples, tmp_path / "pool")
    (pool / "receipts/000000.json").unlink()
    page = (tmp_path / proxygen.report(dir=pool).path).read_text()
    assert "Not finished: pool" in page and "data:image/png" in page
    assert json.loads((pool / "manifest.json").read_text())["fingerprint"]["model"] in page
