"""Images a second at equal quality, on the published CIFAR-10 DDPM.

Quality is the error from a converged float32 solution on the same noise, which diffusers computes
once into --out. With --schedulers, it prints the errors by which the baseline's was chosen.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from diffusers import DEISMultistepScheduler, DPMSolverMultistepScheduler, UniPCMultistepScheduler

from benchmarks import baselines, inputs
from benchmarks.cases import DEVICE, GPU, ours, peers, pixels_in
from benchmarks.harness import COLUMNS, Case, print_header, run_case
from proxygen import hub

MODEL, SEED = "google/ddpm-cifar10-32", 1
BATCH, SCORED = 1024 if GPU else 16, 64
STEPS, CONVERGED_STEPS = 20, 100
SCHEDULERS = {
    f"{kind.__name__}, order {order}, {spacing}": (kind, order, spacing)
    for kind in (UniPCMultistepScheduler, DPMSolverMultistepScheduler, DEISMultistepScheduler)
    for order in (2, 3)
    for spacing in ("karras", "exponential", "linear")
}
BEST = SCHEDULERS["UniPCMultistepScheduler, order 2, karras"]


def new_scheduler(kind, order, spacing, steps):
    """With its other defaults, `thresholding` is the clipping that the model's config asks for."""
    spaced = {} if spacing == "linear" else {f"use_{spacing}_sigmas": True}
    scheduler = kind(solver_order=order, thresholding=True, **spaced)
    scheduler.set_timesteps(steps)
    return scheduler


def errors(folder, converged):
    squares = np.mean(((pixels_in(folder, SCORED) - converged) / 255) ** 2, axis=(1, 2, 3))
    return f"error {squares.mean() ** 0.5:.4f}, median image {np.median(squares) ** 0.5:.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/samplers"))
    parser.add_argument("--schedulers", action="store_true")
    options = parser.parse_args()
    root, model, count = options.out, hub.fetch(MODEL), 8 * BATCH

    def solve(name, scheduler, steps, *, tuned):
        if not (root / name).exists():
            (scratch := root / "unfinished").mkdir(parents=True, exist_ok=True)
            noise = inputs.saved_noise(root, (3, 32, 32), SCORED, SEED)
            new = partial(new_scheduler, *scheduler, steps)
            baselines.sample(model, noise, new, BATCH, DEVICE, tuned, scratch)
            scratch.rename(root / name)
        return root / name

    converged = pixels_in(solve("converged", BEST, CONVERGED_STEPS, tuned=False), SCORED)
    for name, scheduler in SCHEDULERS.items() if options.schedulers else []:
        print(f"{name}: {errors(solve(name, scheduler, STEPS, tuned=True), converged)}", flush=True)

    noise = inputs.saved_noise(root, (3, 32, 32), count, SEED)
    contenders = peers(baselines.sample, model, noise, partial(new_scheduler, *BEST, STEPS), BATCH)
    contenders |= ours("sample", model=model, count=count, sampler="fitted", seed=SEED)

    def check(folders):
        return "\n".join(f"{name}: {errors(each, converged)}" for name, each in folders.items())

    print_header(*COLUMNS)
    case = Case("`sample`, CIFAR-10 DDPM", count, "images", contenders, check, steady=True)
    with tempfile.TemporaryDirectory() as results:
        run_case(case, Path(results), 0)
