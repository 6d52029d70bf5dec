import math
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import everything, random_pixels, read_all, read_tables, save_class_folders

import proxygen
from proxygen.errors import Refused
from proxygen.labelling.rule import KEPT, REASONS, FilterRule
from proxygen.labelling.scores import Scores


def reasons(rule, predictions, confidences, given=None):
    scores = Scores(
        np.arange(len(predictions)), given, np.array(predictions), np.float32(confidences)
    )
    return [None if each == KEPT else REASONS[each] for each in rule.judge(scores).reasons]


def test_the_rule():
    predictions = [[1, 1], [1, 1], [1, 1], [1, 2]]
    confidences = [[0.95, 0.9], [0.9, 0.5], [0.89, 0.89], [0.99, 0.99]]
    low, differ = "low_confidence", "disagreement"
    assert reasons(FilterRule(0.9, "any", True), predictions, confidences) == [
        None,
        None,
        low,
        differ,
    ]
    assert reasons(FilterRule(0.9, "all", True), predictions, confidences) == [
        None,
        low,
        low,
        differ,
    ]
    assert reasons(FilterRule(0, "any", False), predictions, confidences) == [None] * 4
    given_classes = np.array([0, 1, 1, 1])
    assert reasons(FilterRule(0.9, "any", True), predictions, confidences, given_classes)[:2] == [
        differ,
        None,
    ]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([0.2, 0.6, 0.61, 0.999999, 1])), min_size=1
    ),
    st.integers(1, 6),
)
def test_a_quota_keeps_the_best_of_each_class_across_shards(rows, quota):
    labels, confidences = np.array([row[0] for row in rows]), np.float32([row[1] for row in rows])
    shards = [
        Scores(part, None, labels[part, None], confidences[part, None])
        for part in np.array_split(np.arange(len(rows)), 3)
    ]
    rule = FilterRule(0.5, "any", True).with_quota(quota, 3, lambda: shards)
    kept = np.flatnonzero(np.concatenate([rule.judge(shard).reasons for shard in shards]) == KEPT)
    ranked = [i for i in np.argsort(-confidences, kind="stable") if confidences[i] > 0.5]
    assert set(kept) == {
        i for each in range(3) for i in [j for j in ranked if labels[j] == each][:quota]
    }


@pytest.mark.parametrize("seed", range(5))
def test_a_floor_spares_the_best_of_each_class_but_no_copy(seed):
    random = np.random.default_rng(seed)
    given, share, rule = (
        random.integers(3, size=90),
        random.random(),
        FilterRule(0.9, "any", True, True),
    )
    predictions = np.where(random.random((90, 2)) < given[:, None] / 2, given[:, None], 2)
    confidences, novelty = np.float32(random.uniform(0.5, 1, (90, 2))), random.random(90) * 9
    columns = np.arange(90), given, predictions, confidences, novelty
    shards = [Scores(*(each[rows] for each in columns)) for rows in np.split(np.arange(90), 3)]

    def kept(rule):
        return set(np.flatnonzero(rule.judge(Scores(*columns)).reasons == KEPT))

    merit, expected = (confidences * (predictions == given[:, None])).mean(1), kept(rule)
    for label in range(3):
        ranked = [
            i for i in np.argsort(-merit, kind="stable") if given[i] == label and novelty[i] >= 1
        ]
        expected |= set(ranked[: math.ceil(share * len(ranked))])
    assert kept(rule.with_floor(share, 3, lambda: shards)) == expected > kept(rule)


def test_scores_come_from_the_stored_pixels_and_the_filter_follows_them(
    samples, labels, proxy, labellers
):
    pixels, _ = read_all(samples)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        logits = torch.stack([proxygen.load_classifier(path)(images) for path in labellers], dim=1)
    confidences, predictions = logits.softmax(2).max(2)
    table = read_tables(labels)
    assert table["predictions"] == predictions.tolist() and not list(labels.glob("*.tar"))
    np.testing.assert_allclose(table["confidences"], confidences, atol=1e-5)

    keep = (predictions[:, 0] == predictions[:, 1]) & (confidences.amax(1) >= 0.5)
    assert 10 < keep.sum() < 240
    kept_pixels, kept_labels = read_all(proxy)
    assert (
        np.array_equal(kept_pixels, pixels[keep]) and kept_labels == predictions[keep, 0].tolist()
    )
    assert [why is None for why in read_tables(proxy)["dropped"]] == keep.tolist()
    dry = proxygen.filter(labels=labels, dry_run=True)
    assert {row["min_confidence"]: row["kept"] for row in dry.thresholds}[0.5] == keep.sum()


def test_keeping_nothing_is_refused_and_leaves_no_folder(labels, tmp_path):
    with pytest.raises(Refused, match="keeps nothing"):
        proxygen.filter(labels=labels, min_confidence=1, confident="all", out=tmp_path / "proxy")
    assert not (tmp_path / "proxy").exists()


def test_a_quota_chooses_again_when_the_pool_grows(generator, labellers, tmp_path):
    def pipeline(count, out):
        proxygen.sample(model=generator, count=count, steps=2, shard_size=4, out=tmp_path / "s")
        proxygen.label(images=tmp_path / "s", classifier=labellers, out=tmp_path / "l")
        return proxygen.filter(
            labels=tmp_path / "l", min_confidence=0, per_class=1, out=tmp_path / out
        )

    pipeline(20, "grown")
    result = pipeline(80, "grown")
    assert (
        max(row["kept"] for row in result.by_class.values()) == 1 and result.dropped["over_quota"]
    )
    pipeline(80, "fresh")
    grown, fresh = (
        {p.name: p.read_bytes() for p in (tmp_path / n).glob("*.tar")} for n in ("grown", "fresh")
    )
    assert grown == fresh and len(grown) < 20
    assert len(read_all(tmp_path / "grown")[0]) == result.count
    proxygen.export(dir=tmp_path / "grown", out=tmp_path / "some-empty.parquet")
    names = [
        [each.classes[label] for _, label in each]
        for each in map(
            proxygen.open_dataset, [tmp_path / "some-empty.parquet", tmp_path / "grown"]
        )
    ]
    assert names[0] == names[1]


def test_folders_move_together(samples, labels, proxy, labellers, tmp_path):
    for folder in (samples, labels):
        shutil.copytree(folder, tmp_path / folder.name)
    before = everything(tmp_path)
    proxygen.label(images=tmp_path / "samples", classifier=labellers, out=tmp_path / "labels")
    assert everything(tmp_path) == before
    proxygen.filter(labels=tmp_path / "labels", min_confidence=0.5, out=tmp_path / "proxy")
    assert read_all(tmp_path / "proxy")[1] == read_all(proxy)[1]
    shutil.rmtree(tmp_path / "samples")
    with pytest.raises(Refused, match="Move the two folders together"):
        proxygen.filter(labels=tmp_path / "labels", out=tmp_path / "other")


def test_an_unfinished_pool_is_refused(generator, labellers, tmp_path):
    proxygen.sample(
        model=generator, count=4, steps=1, shard_size=2, worker="0/2", out=tmp_path / "s"
    )
    with pytest.raises(Refused, match="unfinished: part 000001"):
        proxygen.label(images=tmp_path / "s", classifier=labellers, out=tmp_path / "l")


# The paper's labellers give tuples and want normalised input. One needs a mode and gives a softmax.
STAND_INS = """
import proxygen, torch
from authors import LaNet, SplitNet

class Adapter(torch.nn.Module):
    def __init__(self, network, **arguments):
        super().__init__()
        self.network, self.arguments = network, arguments

    def forward(self, images):
        return self.network((images - 0.5) / 0.25, **self.arguments)

def core():
    return proxygen.load_classifier({labeller!r}).network

def lanet():
    return Adapter(LaNet(core()))

def splitnet():
    return Adapter(SplitNet(core()), mode="test")

def backwards():
    model = Adapter(LaNet(core(), order=list(range(9, -1, -1))))
    model.class_names = list("9876543210")
    return model

def miscounted():
    model = lanet()
    model.class_names = list("abc")
    return model

def mislabelled():
    return Adapter(LaNet(core(), order=list(range(9, -1, -1))))
"""
AUTHORS = """
import torch

class LaNet(torch.nn.Module):
    def __init__(self, core, order=slice(None)):
        super().__init__()
        self.core, self.order = core, order

    def forward(self, x):
        hidden = self.core[:4](x)
        return self.core[5:](hidden.view(len(x), -1))[:, self.order], None

class SplitNet(LaNet):
    def forward(self, x, mode="train"):
        assert mode == "test"
        return super().forward(x)[0].softmax(1), [], 0
"""


@pytest.fixture
def stand_ins(tmp_path, labellers):
    (tmp_path / "authors.py").write_text(AUTHORS)
    (tmp_path / "adapters.py").write_text(STAND_INS.format(labeller=str(labellers[0])))
    return tmp_path / "adapters.py"


def test_outside_labellers_score_as_the_network_inside_them(
    stand_ins, samples, labels, digits, tmp_path
):
    references = [f"{stand_ins}:{name}" for name in ("lanet", "splitnet", "backwards")]
    result = proxygen.label(
        images=samples, classifier=references, data=digits, precision="float32", out=tmp_path / "l"
    )
    assert min(result.accuracies) > 0.9
    theirs, ours = read_tables(tmp_path / "l"), read_tables(labels)
    assert theirs["predictions"] == [row[:1] * 3 for row in ours["predictions"]]
    np.testing.assert_allclose(
        theirs["confidences"], [row[:1] * 3 for row in ours["confidences"]], atol=1e-5
    )


def test_names_must_match_the_logits(stand_ins, samples, tmp_path):
    with pytest.raises(Refused, match="names 3 classes but gives 10"):
        proxygen.label(images=samples, classifier=f"{stand_ins}:miscounted", out=tmp_path / "l")


def test_a_labeller_near_chance_is_refused(stand_ins, samples, digits, tmp_path):
    proxygen.fit_classifier(data=digits, steps=1, lr=1e-9, out=tmp_path / "untrained")
    with pytest.raises(Refused, match="untrained is near chance"):
        proxygen.label(
            images=samples, classifier=tmp_path / "untrained", data=digits, out=tmp_path / "l"
        )
    with pytest.raises(Refused, match="mislabelled seems to number its classes in another order"):
        proxygen.label(
            images=samples, classifier=f"{stand_ins}:mislabelled", data=digits, out=tmp_path / "l"
        )
    assert not (tmp_path / "l").exists()


def test_wrong_sizes_and_differing_classes_are_refused(samples, labellers, proxy, digits, tmp_path):
    pets = save_class_folders(tmp_path / "pets", "abcdefghij")
    large = save_class_folders(tmp_path / "large", "0123456789", shape=(12, 12))
    proxygen.fit_classifier(data=pets, steps=1, out=tmp_path / "other")
    out = tmp_path / "out"
    for words, attempt in [
        (
            "different classes",
            lambda: proxygen.label(
                images=samples, classifier=[labellers[0], tmp_path / "other"], out=out
            ),
        ),
        ("different classes", lambda: proxygen.train(real=pets, synthetic=proxy, out=out)),
        (
            "different classes",
            lambda: proxygen.evaluate(model=labellers[0], data=pets, eps=0.1, out=out),
        ),
        (
            "1×8×8, but .* 1×12×12",
            lambda: proxygen.label(images=large, classifier=labellers, out=out),
        ),
        ("1×8×8, but .* 1×12×12", lambda: proxygen.train(real=large, synthetic=proxy, out=out)),
        ("has no labels", lambda: proxygen.train(real=digits, synthetic=samples, out=out)),
    ]:
        with pytest.raises(Refused, match=words):
            attempt()
        assert not out.exists()


def test_a_timm_model_gets_its_own_weights_and_preprocessing(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.pretrained_cfg |= {"input_size": (3, 48, 48), "crop_pct": 0.8, "mean": (0.1, 0.5, 0.9)}
    timm.models.save_for_hf(
        network, tmp_path, {"label_names": ["c", "a", "b"]}, safe_serialization=True
    )
    model = proxygen.load_classifier(f"local-dir:{tmp_path}")
    assert model.classes.names == ("c", "a", "b") and not model.training

    image = Image.fromarray(random_pixels(1, 32, 32, 3)[0] // 2 + 64)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(image)
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    logits = model(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(seen[0][0], expected, atol=0.02, rtol=0)
    torch.testing.assert_close(logits, network(seen[0]))
