"""Whether rate and memory hold as the data grows.

python -m benchmarks.scale [stages] [imports] [shards]
"""

import csv
import io
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

import proxygen
from benchmarks import inputs
from benchmarks.harness import command_line, print_header
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset, dataset_facts, shard_part
from proxygen.store.folder import Folder
from proxygen.store.parts import plan_spans, span
from proxygen.store.records import Images, Shape


def timed(command, **settings):
    start = time.perf_counter()
    peak = command_line(command, settings)
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e6:,.0f} MB"


def compare(sizes, measure, root):
    """`measure` gives a cell for each row, from a size and an empty folder."""
    columns = []
    for size in sizes:
        (root / str(size)).mkdir()
        columns.append(measure(size, root / str(size)))
        shutil.rmtree(root / str(size))
    print_header("", *(f"{size:,} images" for size in sizes))
    for row in columns[0]:
        print(f"| {row} | " + " | ".join(column[row] for column in columns) + " |")


def stages(count, root):
    real, labeller = inputs.random_shards(root / "real", 2000, seed=1), inputs.linear_labeller(root)
    arrays, pool, labels, proxy = (
        inputs.random_arrays(root / "arrays", count, classes=0),
        root / "pool",
        root / "labels",
        root / "proxy",
    )
    return {
        "`import` of .npz": timed("import", source=arrays, out=pool),
        "`label`, a linear classifier": timed(
            "label", images=pool, classifier=labeller, out=labels
        ),
        "`filter`": timed("filter", labels=labels, out=proxy),
        "`filter --per-class 1000`": timed(
            "filter", labels=labels, per_class=1000, out=root / "best"
        ),
        "`train`, 50 steps of `small`": timed(
            "train",
            real=real,
            synthetic=proxy,
            arch="small",
            method="natural",
            steps=50,
            out=root / "model",
        ),
        "`export` to .npz": timed("export", dir=proxy, out=root / "proxy.npz"),
        "`assess --count 200 --steps 10`": timed(
            "assess",
            proxy=proxy,
            real=real,
            features=root / "model",
            count=200,
            steps=10,
            out=root / "assessed",
        ),
        "`report` of the labels": timed("report", dir=labels),
        "`report` of the filter": timed("report", dir=proxy),
        "`verify`": timed("verify", dir=pool),
    }


def imports(count, root):
    with np.load(inputs.random_arrays(root / "npz", count) / "part0.npz") as data:
        pixels, labels = data["image"], data["label"]
    pixels.tofile(root / "images.bin")
    np.save(root / "images.npy", labels)
    proxygen.import_data(source=root / "npz", out=root / "own")
    proxygen.export(dir=root / "own", out=root / "images.parquet")
    (root / "flat").mkdir()
    with (
        (root / "flat/labels.csv").open("w") as file,
        webdataset.TarWriter(str(root / "images.tar")) as tar,
    ):
        rows = csv.writer(file)
        for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            Image.fromarray(image).save(png := io.BytesIO(), "PNG", compress_level=1)
            (root / f"classes/{label}").mkdir(parents=True, exist_ok=True)
            (root / f"classes/{label}/{number}.png").write_bytes(png.getvalue())
            (root / f"flat/{number}.png").hardlink_to(root / f"classes/{label}/{number}.png")
            rows.writerow([f"{number}.png", label])
            tar.write({"__key__": str(number), "png": png.getvalue(), "cls": int(label)})
    forms = {
        ".npz": "npz",
        ".bin": "images.bin",
        "Parquet": "images.parquet",
        "WebDataset": "images.tar",
    }
    forms |= {"Class folders": "classes", "Images with a CSV": "flat"}
    cells = {
        form: timed("import", source=root / name, out=root / f"out-{name}")
        for form, name in forms.items()
    }
    (root / "flat/labels.csv").unlink()
    return cells | {"Unlabelled folder": timed("import", source=root / "flat", out=root / "out")}


def shards(root, count=10_000):
    """The shards are tiny: opening reads a receipt and two sizes for each, whatever it holds."""
    facts = dataset_facts(Shape(3, 32, 32), Classes(10))
    folder = Folder.claim(root / "pool", "sample", {}, plan=plan_spans(2 * count, 2), facts=facts)
    for index in range(count):
        numbers = span(folder.plan[index])
        folder.publish(
            index,
            shard_part(index, numbers, Images(np.zeros((2, 32, 32, 3), np.uint8), numbers % 10)),
            0,
        )
    start = time.perf_counter()
    Dataset.open(folder.path)
    print(f"Opening {count:,} shards: {time.perf_counter() - start:.1f} s")
    print("status:", timed("status", dir=folder.path))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    real = inputs.random_shards(root / "real", 2000)
    print(
        "train, 50 steps within 1,024 open files:",
        timed(
            "train",
            real=real,
            synthetic=folder.path,
            arch="small",
            method="natural",
            steps=50,
            out=root / "model",
        ),
    )


if __name__ == "__main__":
    parts = {
        "stages": lambda root: compare([100_000, 1_000_000], stages, root),
        "imports": lambda root: compare([10_000, 100_000], imports, root),
        "shards": shards,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
