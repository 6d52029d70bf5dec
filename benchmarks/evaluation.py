"""AutoAttack called directly, beside proxygen's and `quick`, on a model of yours.

python -m benchmarks.evaluation MODEL --data cifar10
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import proxygen
from benchmarks import baselines
from benchmarks.cases import DEVICE
from benchmarks.harness import COLUMNS, Case, command_line, print_header, run_case
from proxygen.backend import to_images
from proxygen.sources.loader import open_real


def robust_images(folder):
    if (folder / "robust.npy").exists():
        return np.load(folder / "robust.npy")
    return pq.read_table(sorted(folder.glob("*.parquet")))["broken_by"].is_null().to_numpy()


def compare(folders):
    robust = {name: robust_images(folder) for name, folder in folders.items()}
    return "\n".join(
        f"{name}: {each.mean():.1%} robust; {np.sum(each != robust['stock'])} verdicts differ"
        for name, each in robust.items()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()

    load = partial(proxygen.load_classifier, options.model)
    pixels, labels = map(torch.from_numpy, open_real(options.data).test.first(options.count))
    images, eps = to_images(pixels).contiguous(), load().threat.eps
    contenders = {"stock": partial(baselines.evaluate, load, images, labels, eps, DEVICE)}
    for attack in ("autoattack", "quick"):
        settings = vars(options) | {"attack": attack}
        contenders[f"proxygen, {attack}"] = partial(command_line, "evaluate", settings)
    print_header(*COLUMNS)
    with tempfile.TemporaryDirectory() as scratch:
        run_case(Case("`evaluate`", len(images), "images", contenders, compare), Path(scratch), 0)
