"""The tables in docs/methods.md: PGD-10 against cheaper attacks that get a third of its time.

    python -m benchmarks.cheap_attacks RUN --eps 8/255 --out runs/cheap

RUN is a run of the `folder` pipeline, whose real images and proxy are used. It can be stopped and
run again, but a training that was stopped is timed wrongly.
"""

import argparse
from pathlib import Path

import torch

import proxygen
from proxygen.evaluation.gain import Gain, Verdicts
from proxygen.store.folder import Folder

RECIPE = {"arch": "tiny", "optimizer": "muon", "centre": True, "best_margin": 1, "compile": False}
REFERENCE = "pgd-10"
# Each one's settings, and its share of the reference's steps.
VARIANTS = {
    REFERENCE: ({}, 1),
    "pgd-10-short": ({}, 0.3),
    "pgd-4-rising": ({"attack_steps": 4, "attack_warmup": 0.4}, 0.62),
    "nfgsm": ({"method": "nfgsm"}, 1),
    "liet": ({"method": "liet"}, 0.8),
}


def measure(options, variant, with_proxy):
    """The training's steps and seconds, the clean accuracy, and which test images are robust."""
    out, real = options.out / f"{variant}-{'proxy' if with_proxy else 'real'}", options.run / "real"
    settings, share = VARIANTS[variant]
    trained = proxygen.train(
        **RECIPE | settings,
        real=real,
        synthetic=[options.run / "proxy"] if with_proxy else [],
        augment_synthetic=False,
        eps=options.eps,
        steps=round(share * options.steps),
        out=out / "model",
    )
    tested = proxygen.evaluate(
        model=out / "model", data=real, attack="quick", count=options.count, out=out / "test"
    )
    robust = Verdicts.of(Folder.open(out / "test")).robust
    seconds = Folder.open(out / "model").finished(0).seconds
    return trained.steps, seconds, tested.clean_accuracy, robust


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--eps", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/cheap"))
    parser.add_argument("--steps", type=int, default=2000, help="of the reference")
    parser.add_argument("--count", type=int, help="test images")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    torch.set_num_threads(1)

    print("| Data | Attack | Steps | Seconds | Clean | Robust | Against PGD-10 (95%) |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for with_proxy in (False, True):
        *_, reference = measure(options, REFERENCE, with_proxy)
        for variant in dict.fromkeys([REFERENCE, *options.variants]):
            steps, seconds, clean, robust = measure(options, variant, with_proxy)
            gain = Gain.paired(reference, robust)
            against = "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * each for each in (gain.value, *gain.interval))
            )
            print(
                f"| {'Real + proxy' if with_proxy else 'Real only'} | {variant} | {steps:,} | "
                f"{seconds:.0f} | {100 * clean:.1f} | {100 * robust.mean():.1f} | "
                f"{against if variant != REFERENCE else ''} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
