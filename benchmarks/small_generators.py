"""The table in docs/generators.md: how soon each network learns a small set.

    python -m benchmarks.small_generators --data REAL unet:600 patch:600 patch:2400

Samples are compared with the data's test images, in the features of a classifier of that data.
"""

import argparse
from pathlib import Path

import numpy as np

import proxygen
from proxygen.assessment.features import covered, features_and_logits, frechet
from proxygen.backend import Backend, choose_device
from proxygen.sources.loader import open_images, open_real
from proxygen.store.folder import Folder
from proxygen.store.reader import Reader
from proxygen.store.splits import Subset

RECIPES = {"unet": {}, "unet-muon": {"optimizer": "muon"}, "patch": {"arch": "patch"}}
COUNT = 1000


def row(options, contender):
    recipe, steps = contender.split(":")
    model, pool, judge = (options.out / name for name in (f"{recipe}-{steps}", "pool", "judge"))
    pool = pool / model.name
    proxygen.fit_generator(
        data=options.data, conditional=True, steps=steps, out=model, **RECIPES[recipe]
    )
    proxygen.sample(model=model, count=COUNT, sampler="unipc", steps=12, out=pool)
    proxygen.fit_classifier(data=options.data, arch="tiny", optimizer="muon", steps=400, out=judge)

    samples = Subset.whole(Reader([open_images(str(pool))])).first(COUNT)
    real = open_real(options.data).test.first(COUNT)
    classifier, backend = proxygen.load_classifier(judge), Backend(choose_device(None))
    (ours, logits), (theirs, _) = (
        features_and_logits(classifier, each.pixels, backend) for each in (samples, real)
    )
    shares = [covered(ours, theirs) / len(ours), covered(theirs, ours) / len(theirs)]
    shares.append(np.mean(logits.argmax(axis=1) == samples.labels))
    seconds = Folder.open(model).finished(0).seconds
    cells = [recipe, steps, f"{seconds:.0f}", f"{frechet(theirs, ours):.1f}"]
    return "| " + " | ".join([*cells, *(f"{100 * each:.1f}" for each in shares)]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="+", help=f"RECIPE:STEPS, of {', '.join(RECIPES)}")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/small-generators"))
    options = parser.parse_args()
    print("| Network | Steps | Seconds | Fréchet distance | Precision | Recall | Right class |")
    for contender in options.contenders:
        print(row(options, contender), flush=True)


if __name__ == "__main__":
    main()
