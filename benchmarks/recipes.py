"""The comparisons that are to settle pipelines/cifar10-fast.toml. None looks at the test split.

python -m benchmarks.recipes --data cifar10 --out runs/recipes [--rehearse]
"""

import argparse
from pathlib import Path

import proxygen
from benchmarks.harness import print_header
from proxygen.assessment import features
from proxygen.backend import Backend, choose_device
from proxygen.sources.loader import open_images, open_real
from proxygen.store.folder import Folder
from proxygen.store.reader import Reader
from proxygen.store.receipts import busy_seconds
from proxygen.store.splits import Subset

PUBLISHED = "google/ddpm-cifar10-32"
LABELLERS = ("resnet9", "resnet18", "wrn-16-4")
GENERATORS = {"published": None, "averaged": {}, "conditional": {"conditional": True}}
SAMPLERS = [(name, steps) for name in ("unipc", "dpm++", "ddim") for steps in (8, 14, 20, 50)]
SAMPLERS += [("fitted", steps) for steps in (6, 8, 12)]
TRAININGS = {
    "pgd": {},
    "trades": {"method": "trades"},
    "no average": {"average": 0},
    "silu": {"arch": "preact-resnet18-silu"},
    "70% synthetic": {"synthetic_fraction": 0.7},
    "real only": {"synthetic_fraction": 0},
    "no filter": {},
    "5 attack steps": {"attack_steps": 5},
    "curriculum": {"method": "curriculum"},
}


def minutes(folder):
    return f"{busy_seconds(Folder.open(folder).finished_parts()) / 60:.1f}"


class Comparisons:
    def __init__(self, options):
        self.out, self.real, self.rehearse = options.out, options.out / "real", options.rehearse
        proxygen.import_data(source=options.data, out=self.real)

    def length(self, steps, batch_size):
        """A rehearsal only shows that each command runs."""
        return (
            {"steps": 1, "batch_size": 4}
            if self.rehearse
            else {"steps": steps, "batch_size": batch_size}
        )

    def validation(self):
        return {"validation_count": 4} if self.rehearse else {}

    def labellers(self):
        print_header("Labeller", "Validation accuracy", "Minutes")
        for arch in LABELLERS:
            out = self.out / arch
            result = proxygen.fit_classifier(
                data=self.real, arch=arch, out=out, **self.length(12_000, 256), **self.validation()
            )
            print(f"| {arch} | {result.best['clean_accuracy']:.1%} | {minutes(out)} |", flush=True)

    def pool(self, generator, sampler, steps, count):
        """Returns the folder of the labels."""
        model, name = PUBLISHED, f"{generator}-{sampler}-{steps}"
        if GENERATORS[generator] is not None:
            model = self.out / generator
            settings = GENERATORS[generator] | self.length(10_000, 256)
            proxygen.fit_generator(
                data=self.real, init=PUBLISHED, average=0.999, out=model, **settings
            )
        proxygen.sample(
            model=model,
            sampler=sampler,
            steps=steps,
            count=2 if self.rehearse else count,
            out=self.out / name,
        )
        labellers = [self.out / arch for arch in LABELLERS[1:]]
        proxygen.label(
            images=self.out / name, classifier=labellers, out=self.out / f"{name}-labels"
        )
        return self.out / f"{name}-labels"

    def samples(self):
        backend, count = Backend(choose_device(None)), 2 if self.rehearse else 10_000
        network = proxygen.load_classifier(self.out / "resnet18")

        def features_of(subset):
            return features.features_and_logits(network, subset.first(count).pixels, backend)[0]

        real = features_of(open_real(str(self.real)).train)
        print_header("Generator", "Sampler", "Steps", "Feature Fréchet distance", "Kept")
        rows = [(generator, "unipc", 20) for generator in GENERATORS]
        for row in rows + [("averaged", *each) for each in SAMPLERS]:
            dry = proxygen.filter(labels=self.pool(*row, count), dry_run=True)
            kept = next(each["kept"] for each in dry.thresholds if each["min_confidence"] == 0.9)
            pool = Subset.whole(Reader([open_images(str(self.out / "-".join(map(str, row))))]))
            distance = features.frechet(real, features_of(pool))
            print(
                f"| {' | '.join(map(str, row))} | {distance:.3f} | {kept / dry.total:.0%} |",
                flush=True,
            )

    def trainings(self):
        labels, everything = (
            self.pool("conditional", "unipc", 20, 500_000),
            {"min_confidence": 0, "agreement": False},
        )
        proxygen.filter(labels=labels, out=self.out / "unfiltered", **everything)
        proxygen.filter(
            labels=labels, out=self.out / "filtered", **everything if self.rehearse else {}
        )
        print_header("Training", "Clean on validation", "PGD-10 on validation", "Minutes")
        for name, changes in TRAININGS.items():
            out, synthetic = (
                self.out / name.replace(" ", "-"),
                self.out / ("unfiltered" if name == "no filter" else "filtered"),
            )
            settings = {
                "arch": "preact-resnet18",
                **self.length(8_000, 256),
                **self.validation(),
                **changes,
            }
            best = proxygen.train(real=self.real, synthetic=synthetic, out=out, **settings).best
            cells = [f"{best[key]:.1%}" for key in ("clean_accuracy", "robust_accuracy")]
            print(f"| {name} | {' | '.join(cells)} | {minutes(out)} |", flush=True)


if __name__ == "__main__":
    parts = ["labellers", "samples", "trainings"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    parser.add_argument("--through", choices=parts, default=parts[-1], help="the last part to run")
    parser.add_argument("--rehearse", action="store_true", help="at a size that a CPU can run")
    options = parser.parse_args()
    comparisons = Comparisons(options)
    for part in parts[: parts.index(options.through) + 1]:
        getattr(comparisons, part)()
