"""The table in docs/methods.md: every method on digits, with and without proxy data.

    python -m benchmarks.methods --out runs/methods

It can be stopped and run again. Each process uses one thread.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from pathlib import Path

import torch

import proxygen
from proxygen.settings.training import METHODS
from proxygen.store.folder import Folder

SEEDS = (0, 1, 2)
UP_TO_THE_PROXY = ("real", "generator", "labeller-a", "labeller-b", "samples", "labels", "proxy")
VARIANTS = {
    f"{name} {each}".strip(): (name, {"regulariser": each} if each else {})
    for name in METHODS
    for each in (("r1", "r2", "r3") if name == "sat" else ("",))
}


def train(variant, seed, pipeline, out, **settings):
    method, option = VARIANTS[variant]
    frozen = [pipeline / "labeller-a"] if method == "ensemble" else []
    shared = {"real": pipeline / "real", "eps": "1/8", "seed": seed, "frozen": frozen}
    return proxygen.train(**shared, method=method, option=option, out=out, **settings)


def accuracies(options, variant, seed, with_proxy):
    torch.set_num_threads(1)
    pipeline = options.out / f"seed-{seed}"
    out = options.out / f"{variant}-{seed}-{'proxy' if with_proxy else 'real'}".replace(" ", "-")
    synthetic = [pipeline / "proxy"] if with_proxy else []
    train(variant, seed, pipeline, out / "model", synthetic=synthetic, steps=options.steps)
    result = proxygen.evaluate(
        model=out / "model", data=pipeline / "real", count=options.count, out=out / "test"
    )
    print(time.strftime("%X"), out.name, result.headline(), flush=True)
    return result.clean_accuracy, result.robust_accuracy


def seconds_per_step(options, variant):
    """The median of the runs' last steps, at which every schedule has reached its full cost."""
    folders = options.out.glob(f"{variant.replace(' ', '-')}-?-*/model")
    return statistics.median(
        Folder.open(each).finished(0).facts["seconds_per_step"] for each in folders
    )


def summary(values):
    return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--count", type=int, default=200, help="test images for AutoAttack")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for seed in SEEDS:
        for stage in UP_TO_THE_PROXY:
            proxygen.run(pipeline="digits", seed=seed, only=stage, out=options.out / f"seed-{seed}")

    jobs = [
        (variant, seed, proxy) for seed in SEEDS for proxy in (False, True) for variant in VARIANTS
    ]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = dict(
            zip(jobs, pool.starmap(accuracies, [(options, *job) for job in jobs], 1), strict=True)
        )

    print(
        "| Method | Real: clean | Real: AutoAttack | + proxy: clean | + proxy: AutoAttack | Cost |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for variant in VARIANTS:
        cells = [
            summary([results[variant, seed, proxy][kind] for seed in SEEDS])
            for proxy in (False, True)
            for kind in (0, 1)
        ]
        cost = seconds_per_step(options, variant) / seconds_per_step(options, "pgd")
        print(f"| `{variant}` | {' | '.join(cells)} | {cost:.2f} |")


if __name__ == "__main__":
    main()
