"""The comparisons behind pipelines/cifar10-fast.toml, on a run of it. benchmarks.gpu makes them."""

import json
import tempfile

import numpy as np
import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

import proxygen
from benchmarks.harness import print_header
from proxygen.assessment import features
from proxygen.backend import Backend, choose_device, fastest_dtype, measuring
from proxygen.classifiers.frozen import for_inference
from proxygen.evaluation.gain import Gain
from proxygen.pipeline.stopwatch import step_seconds
from proxygen.ranks import Ranks
from proxygen.settings.training import Train
from proxygen.sources.loader import open_images, open_real
from proxygen.stages.train import set_up
from proxygen.store import files
from proxygen.store.reader import Reader
from proxygen.store.splits import Subset
from proxygen.training.loop import Loop

EPS = 8 / 255
SAMPLERS = [("published", "fitted", 8), ("refitted", "unipc", 20)]
SAMPLERS += [("refitted", "fitted", steps) for steps in (12, 8, 6)]
RECIPE = {"arch": "preact-resnet18-silu", "eps": EPS, "synthetic_fraction": 0.7}
RECIPE |= {"optimizer": "nesterov", "lr": 0.2, "decay_norms": False, "validation_count": 1}
_CHEAP_TRADES = {"method": "trades", "label_smoothing": 0.1, "eps_warmup": 0.25}
_CHEAP_TRADES |= {"attack_steps": 3, "attack_warmup": 0.75}
# Each gives every key, so that it can replace the pipeline's own.
_PLAIN = dict.fromkeys([*_CHEAP_TRADES, "option"]) | {"label_smoothing": 0}
METHODS = {
    "pgd-10": _PLAIN | {"method": "pgd"},
    "liet": _PLAIN | {"method": "liet"},
    "trades-3": _CHEAP_TRADES | {"option": {"uniform_start": True}},
    "trades-pgd-3": _CHEAP_TRADES | {"option": {"pgd_attack": True}},
}
SHIPPED_METHOD = "trades-3"
APGD_STEPS, APGD_TARGETS = 30, 3


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


class Comparisons:
    def __init__(self, run, ddpm, out, *, cuda_graphs, rehearse):
        self.run, self.out, self.cuda_graphs, self.rehearse = run, out, cuda_graphs, rehearse
        out.mkdir(exist_ok=True)
        self.generators = {"published": ddpm, "refitted": run / "generator"}
        self.labellers = [run / "labeller-a", run / "labeller-b"]
        self.real, self.backend = open_real(str(run / "real")), Backend(choose_device(None))

    def count(self, images):
        """A rehearsal only shows that each command runs."""
        return 4 if self.rehearse else images

    def pool(self, generator, sampler, steps, count, **settings):
        out = self.out / "-".join(map(str, [generator, sampler, steps, *settings.values()]))
        solver = {"sampler": "unipc", "steps": 2} if self.rehearse else {}
        settings |= {"sampler": sampler, "steps": steps, "count": self.count(count)} | solver
        proxygen.sample(model=self.generators[generator], compile=False, out=out, **settings)
        return out, Subset.whole(Reader([open_images(str(out))]))

    def quality(self, *sampling):
        """The Fréchet distance in the first labeller's features, and the share that is kept."""
        samples, images = self.pool(*sampling, 5000)
        labels = proxygen.label(images=samples, classifier=self.labellers, out=f"{samples}-labels")
        dry = proxygen.filter(labels=labels.out, dry_run=True)
        kept = next(each["kept"] for each in dry.thresholds if each["min_confidence"] == 0.9)
        return f"{self.distance(images):.2f}", f"{kept / dry.total:.1%}"

    def distance(self, images):
        network = proxygen.load_classifier(self.labellers[0])
        pair = self.real.train.drawn(self.count(10_000), key=0), images.first(self.count(5000))
        return features.frechet(
            *(features.features_and_logits(network, each.pixels, self.backend)[0] for each in pair)
        )

    def half_precision_error(self):
        """In 8-bit levels: the root mean square, and that of the worst image."""
        full, half = (
            self.pool("published", "unipc", 20, 500, precision=each)[1].first(500).pixels
            for each in ("float32", "bfloat16" if self.rehearse else "float16")
        )
        squares = np.mean((full.astype(float) - half) ** 2, axis=(1, 2, 3))
        return squares.mean() ** 0.5, squares.max() ** 0.5

    def training(self, method, steps):
        length = dict.fromkeys(["steps", "validate_every", "checkpoint_every"], steps)
        size = {"batch_size": self.count(512), "compile": not self.rehearse}
        size |= {"arch": "tiny"} if self.rehearse else {}
        settings = {"real": self.run / "real", "cuda_graphs": self.cuda_graphs}
        return RECIPE | METHODS[method] | length | size | settings

    def seconds_a_step(self, method):
        """Measured once, or a comparison that is resumed would start other trainings."""
        if not (file := self.out / f"{method}.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                setup = set_up(Train(**self.training(method, 1000), out=scratch))
                seconds = step_seconds(Loop(setup, setup.claim(Ranks()), Ranks()))
            files.write_if_changed(file, files.to_json(seconds))
        return json.loads(file.read_text())

    def train(self, method, steps, with_proxy):
        return proxygen.train(
            **self.training(method, steps),
            synthetic=[self.run / "proxy"] if with_proxy else [],
            out=self.out / f"{method}-{steps}-{'proxy' if with_proxy else 'real'}",
        ).out

    def judge(self, folder, subset):
        """Which images are right, and which withstand short APGD-CE and targeted APGD."""
        model, device = proxygen.load_classifier(folder), self.backend.device
        exact, half = (
            for_inference(model, Backend(device, dtype))
            for dtype in (torch.float32, fastest_dtype(device))
        )
        pixels, labels = subset.first(self.count(4000))
        images, labels = self.backend.images(pixels).contiguous(), self.backend.tensor(labels)
        short = {"n_iter": APGD_STEPS, "eps": EPS, "seed": 0, "device": device}
        targeted = APGDAttack_targeted(half, n_target_classes=APGD_TARGETS, **short)
        with measuring(), torch.no_grad():
            right = exact(images).argmax(1) == labels
            robust = right & (half(images).argmax(1) == labels)
            for attack in (APGDAttack(half, **short), targeted):
                if len(rows := robust.nonzero()[:, 0]):
                    found = attack.perturb(images[rows], labels[rows])
                    robust[rows] = (found == images[rows]).flatten(1).all(1)
        return right.cpu().numpy(), robust.cpu().numpy()


def compare_generators(compare):
    print_header("Generator", "Sampler", "Steps", "Feature Fréchet distance", "Kept")
    print_row("test images", "", "", f"{compare.distance(compare.real.test):.2f}", "")
    for sampling in SAMPLERS:
        print_row(*sampling, *compare.quality(*sampling))
    typical, worst = compare.half_precision_error()
    print(f"\nHalf precision moves pixels by {typical:.2f} levels; at worst, {worst:.2f}.\n")


def compare_methods(compare, seconds):
    """Returns the method that is most robust on validation images, with the proxy."""
    lengths = {name: max(1, round(seconds / compare.seconds_a_step(name))) for name in METHODS}
    print_header("Data", "Method", "Steps", "Validation", "Clean", "Robust", "Against pgd-10 (95%)")
    for with_proxy in (False, True):
        reference, scores = None, {}
        for name, steps in lengths.items():
            model = compare.train(name, steps, with_proxy)
            _, validated = compare.judge(model, compare.real.validation)
            scores[name] = validated.mean()
            right, robust = compare.judge(model, compare.real.test)
            reference = robust if reference is None else reference
            gain = Gain.paired(reference, robust)
            print_row(
                "Real + proxy" if with_proxy else "Real only",
                *(name, f"{steps:,}", *(f"{it.mean():.1%}" for it in (validated, right, robust))),
                "{:+.1%} ({:+.1%} to {:+.1%})".format(gain.value, *gain.interval),
            )
    return max(scores, key=scores.get)
