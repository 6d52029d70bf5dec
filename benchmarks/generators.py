"""The table in docs/assessing.md: do `assess`'s measures rank generators as robustness does?

python -m benchmarks.generators --out runs/generators
"""

import argparse
from pathlib import Path

import proxygen
from benchmarks.harness import print_header

STEPS = (60, 250, 1200)
MEASURES = ("conditional_wasserstein", "arc", "feature_frechet", "precision", "recall", "copy_rate")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/generators"))
    root = parser.parse_args().out
    print_header("Generator's steps", "Kept", *MEASURES, "Robust accuracy")
    for steps in STEPS:
        out = root / str(steps)
        stages = proxygen.run(pipeline="digits", set=[f"generator.steps={steps}"], out=out).stages
        measures = proxygen.assess(
            proxy=out / "proxy", real=out / "real", out=root / f"{steps}-assessed"
        ).measures
        cells = [f"{measures[key]['value']:.3g}" for key in MEASURES]
        kept, robust = (
            stages["proxy"].count / stages["samples"].count,
            stages["model-test"].robust_accuracy,
        )
        print(f"| {steps:,} | {kept:.0%} | {' | '.join(cells)} | {robust:.1%} |", flush=True)
    floors = [
        "" if measures[key]["floor"] is None else f"{measures[key]['floor']:.3g}"
        for key in MEASURES
    ]
    robust = stages["baseline-test"].robust_accuracy
    print(f"| Real images alone | | {' | '.join(floors)} | {robust:.1%} |")
