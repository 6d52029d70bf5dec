import contextlib
import io
import json
import pickle
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import everything, flip_byte, random_pixels, read_all, read_tables

import proxygen
from proxygen.errors import Refused
from proxygen.sources import importer
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.parts import Worker
from proxygen.store.reader import Reader
from proxygen.store.receipts import Part
from proxygen.store.records import Images, Layout, Shape
from proxygen.store.splits import RealData, shuffled, stratified

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quick
@given(st.sampled_from([1, 3]), st.integers(1, 200), st.integers(1, 300), st.booleans())
def test_tarfile_and_pillow_read_any_shape(channels, height, width, labelled):
    pixels, numbers = random_pixels(3, height, width, channels), np.array([0, 41, 9_999_999_999])
    labels = np.array([0, 12, 99_999]) if labelled else None
    layout = Layout(Shape(channels, height, width), labelled=labelled)
    archive = layout.encode(numbers, Images(pixels, labels))

    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    for row, number in enumerate(numbers):
        png = members.pop(f"{number:010d}.png")
        Image.open(io.BytesIO(png)).verify()
        assert np.array_equal(np.atleast_3d(Image.open(io.BytesIO(png))), pixels[row])
        if labelled:
            assert members.pop(f"{number:010d}.cls") == b"%d" % labels[row]
    assert not members
    decoded = layout.decode(layout.records(archive))
    assert np.array_equal(decoded.pixels, pixels) and np.array_equal(decoded.labels, labels)


@quick
@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key=key)) == list(range(size))


def test_shuffle_mixes_a_sorted_set():
    order = shuffled(np.arange(20_000), 10**8, key=1)
    assert np.abs(np.bincount(order // 10**7) - 2000).max() < 200
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03
    assert np.mean(order == shuffled(np.arange(20_000), 10**8, key=2)) < 0.001


@quick
@given(st.lists(st.integers(0, 4), min_size=1, max_size=200), st.integers(1, 9))
def test_stratified_sets_are_disjoint_and_ignore_shard_bounds(labels, pieces):
    labels = np.array(labels)
    sizes = [len(labels) // 5, len(labels) // 10]
    test, validation = stratified(lambda: np.array_split(labels, pieces), 5, sizes)
    assert np.array_equal(test, stratified(lambda: [labels], 5, sizes)[0])
    assert len({*test, *validation}) == len(test) + len(validation)
    assert set(np.delete(labels, [*test, *validation])) == set(labels)
    expected = np.bincount(labels, minlength=5) * sizes[0] / len(labels)
    assert np.abs(np.bincount(labels[test], minlength=5) - expected).max() <= 1


def test_held_out_images_are_never_trained_on(digits):
    data = RealData(Dataset.open(digits / "train"))
    parts = [
        each.positions(np.arange(len(each))) for each in (data.train, data.validation, data.test)
    ]
    assert list(map(len, parts)) == [720, 80, 200]
    assert sorted(np.concatenate(parts)) == list(range(1000))


def test_stock_readers_agree(proxy, tmp_path):
    import datasets
    from timm.data import create_dataset

    pixels, labels = read_all(proxy)
    shards = [str(path) for path in sorted(proxy.glob("*.tar"))]
    stock = webdataset.WebDataset(shards, shardshuffle=False).decode("l8").to_tuple("png", "cls")
    timms = create_dataset("wds/", root=str(proxy), split="train", input_img_mode="L")
    hub = datasets.load_dataset(str(proxy), cache_dir=str(tmp_path))["train"]
    for items in (stock, timms, [(row["png"], row["cls"]) for row in hub]):
        images, classes = zip(*items, strict=True)
        assert np.array_equal(np.stack(images)[..., None], pixels) and list(classes) == labels


def test_open_dataset_works_in_a_dataloader(proxy):
    dataset = proxygen.open_dataset(proxy)
    image, label = dataset[-1]
    assert image.shape == (1, 8, 8) and image.dtype == torch.float32
    assert pickle.loads(pickle.dumps(dataset))[len(dataset) - 1][1] == label
    loader = torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=1)
    table = read_tables(proxy)
    kept = [each for each, why in zip(table["label"], table["dropped"], strict=True) if not why]
    assert torch.cat([labels for _, labels in loader]).tolist() == kept


READ_TWICE = """
import os, resource, sys, numpy
from proxygen.store.dataset import Dataset, Path
from proxygen.store.reader import Reader

resource.setrlimit(resource.RLIMIT_NOFILE, (300, int(sys.argv[2])))
reader, opened = Reader([Dataset.open(Path(sys.argv[1]))]), []
first = reader.read(numpy.arange(600)).pixels
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(arguments))
assert (reader.read(numpy.arange(600)).pixels == first).all()
print(len(opened))
"""


def test_600_shards_are_opened_once_and_a_lower_file_limit_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "default_shard_size", lambda shape: 1)
    np.savez(tmp_path / "x.npz", image=random_pixels(600, 4, 4), label=np.arange(600) % 2)
    proxygen.import_data(source=tmp_path / "x.npz", out=(pool := tmp_path / "pool"))
    roomy, tight = (
        int(subprocess.check_output([sys.executable, "-c", READ_TWICE, pool, hard_limit]))
        for hard_limit in ("1024", "512")
    )
    assert roomy == 0 and 0 < tight < 600


def test_processes_share_the_hashing_but_trust_only_the_same_file(pool, tmp_path, monkeypatch):
    check, hashed = Folder.require_intact, []
    monkeypatch.setattr(
        Folder,
        "require_intact",
        lambda folder, receipt, hashes=True: (
            hashes and hashed.append(receipt.index),
            check(folder, receipt, hashes=hashes),
        ),
    )

    def second_hashes(first_path):
        """What the second of two processes hashes, given what the first tells it."""
        told = []
        with contextlib.suppress(Refused):
            first = Reader([Dataset.open(first_path)])
            first.check_all(slice(0, None, 2), lambda stamps: told.append(stamps.copy()))
        hashed.clear()
        second = Reader([Dataset.open(pool)])
        second.check_all(slice(1, None, 2), lambda stamps: np.add(stamps, told[0], out=stamps))
        second.read(np.arange(250))
        return sorted(hashed)

    assert second_hashes(pool) == [1]
    assert second_hashes(shutil.copytree(pool, tmp_path / "local copy")) == [0, 1, 2]
    flip_byte(pool / "000002.tar", 5)
    with pytest.raises(Refused, match="000002.tar is altered"):
        second_hashes(pool)


@pytest.fixture
def pool(tmp_path, samples):
    return shutil.copytree(samples, tmp_path / "pool")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tar: tar.write_bytes(tar.read_bytes()[: 10 * 1024]), "000001.tar is truncated"),
        (lambda tar: flip_byte(tar, 600), "000001.tar is altered"),
        (lambda tar: tar.unlink(), "000001.tar is missing"),
        (lambda tar: shutil.copy(tar.with_stem("000000"), tar), "000001.tar is altered"),
        (lambda tar: flip_byte(tar.parent / "receipts/000001.json", 150), "000001"),
    ],
)
def test_damage_is_refused_then_repaired(
    damage, words, pool, samples, generator, labellers, tmp_path
):
    damage(pool / "000001.tar")
    for read in (
        lambda: read_all(pool),
        lambda: proxygen.label(images=pool, classifier=labellers, out=tmp_path / "labels"),
        lambda: proxygen.verify(dir=pool),
    ):
        with pytest.raises(Refused, match=words):
            read()
    assert proxygen.verify(dir=pool, repair=True).to_redo == 1
    assert not proxygen.status(dir=pool).complete
    proxygen.sample(model=generator, count=250, steps=3, shard_size=100, out=pool)
    assert (pool / "000001.tar").read_bytes() == (samples / "000001.tar").read_bytes()
    assert proxygen.verify(dir=pool).parts == 3


def test_verify_finds_a_flipped_byte_in_any_file(tmp_path, robust, proxy):
    for source in (robust, proxy):
        folder = shutil.copytree(source, tmp_path / source.name)
        derived = ("_info.json", "README.md", ".lock", ".training")
        for path in folder.rglob("*"):
            if path.is_file() and path.name not in derived and path.parent.name != "tensorboard":
                position = path.stat().st_size // 2
                flip_byte(path, position)
                with pytest.raises(Refused):
                    proxygen.verify(dir=folder)
                flip_byte(path, position)
        assert proxygen.verify(dir=folder).to_redo == 0


def test_damage_after_the_first_read_is_noticed(pool):
    reader = Reader([Dataset.open(pool)])
    reader.read(np.array([0]))
    flip_byte(pool / "000000.tar", 512 + 60)
    with pytest.raises(Refused, match="000000.tar is altered"):
        reader.read(np.array([0]))


def test_of_two_workers_on_one_part_the_first_wins(tmp_path):
    first, second = (Folder.claim(tmp_path, "sample", {}, plan=["0:1"]) for _ in range(2))
    first.publish(0, Part({"000000.tar": b"first"}, 1), 0)
    second.publish(0, Part({"000000.tar": b"second"}, 1), 0)
    assert first.read(first.finished(0), "000000.tar") == b"first"
    assert not list(tmp_path.glob(".*.partial")) and not list(tmp_path.glob(".locks/*"))


def test_someone_elses_folder_is_left_alone(tmp_path, generator):
    (tmp_path / "manifest.json").write_text(json.dumps({"mine": True}))
    before = everything(tmp_path)
    with pytest.raises(Refused, match="already holds manifest.json"):
        proxygen.sample(model=generator, count=1, out=tmp_path)
    assert everything(tmp_path) == before


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": 2, "WORLD_SIZE": 4}, (2, 4)),
        (
            {"SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_MIN": 1, "SLURM_ARRAY_TASK_COUNT": 3},
            (2, 3),
        ),
        ({"JOB_COMPLETION_INDEX": 1, "JOB_COMPLETIONS": 2, "RANK": 1, "WORLD_SIZE": 4}, (5, 8)),
    ],
)
def test_workers_follow_their_launcher(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert Worker.choose(None) == Worker(*expected)
    assert Worker.choose("0/7") == Worker(0, 7)
