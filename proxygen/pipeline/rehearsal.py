"""What each stage costs, from a moment of its real work on networks that have learnt nothing.

Each stage is set up by its own code, which refuses what the run would refuse. It then leaves a
stand-in in a scratch folder, for the stages that read it.
"""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from proxygen.attacks.threat import Threat
from proxygen.backend import activations_to_compile, measuring
from proxygen.batching import Batcher
from proxygen.commands import as_started, started_values
from proxygen.errors import Refused
from proxygen.evaluation.corruptions import CorruptionTest
from proxygen.evaluation.runner import Evaluation
from proxygen.evaluation.suites import COSTLY
from proxygen.generators import fitted
from proxygen.generators.generator import Diffusion, Level
from proxygen.generators.loading import load_generator
from proxygen.generators.samplers import one_step
from proxygen.generators.sampling import Sampling
from proxygen.pipeline.steps import Step
from proxygen.pipeline.stopwatch import (
    AttackTimer,
    forward_seconds,
    seconds_each,
    step_seconds,
    validation_seconds,
)
from proxygen.ranks import Ranks
from proxygen.settings.data import Filter
from proxygen.settings.inference import Certify, Evaluate, Label, Sample
from proxygen.sources.corruptions import holds_corruptions
from proxygen.sources.loader import open_images
from proxygen.stages import evaluate, fit_classifier, fit_generator, label, sample, train
from proxygen.store.folder import Folder
from proxygen.store.reader import Reader
from proxygen.store.records import Layout
from proxygen.store.splits import Subset
from proxygen.training.batches import Mixture
from proxygen.training.defaults import is_tiny, networks_against, widths_for
from proxygen.training.loop import Loop
from proxygen.training.symmetry import Probe

_SET_UPS: dict[str, Callable[[Any], Any]] = {
    "fit generator": fit_generator.set_up,
    "fit classifier": fit_classifier.set_up,
    "train": train.set_up,
}
# A CPU is timed on part of a batch that has more: eight images of PGD-10 on a ResNet-18.
_STEP_ACTIVATIONS = 4e8
# Robust accuracy is guessed as a kernel classifier's clean accuracy to this power.
_ROBUST_POWER = 1.5
# From this radius on networks may learn to threshold pixels. Square then finds something in the
# sample of `quick`, and so sees all images.
_MASKING_EPS, _MASKING_EPS_IF_TINY = 0.1, 0.2
_SCORE_BYTES, _FILTER_BYTES_A_SECOND = 16, 100e6
_LEVEL_SEARCH_SECONDS, _MOST_SCORED = 1.0, 4096


@dataclass(frozen=True)
class Cost:
    """Of a stage whose size is a number of steps or of images."""

    fixed_seconds: float = 0.0
    seconds_each: float = 0.0
    size: int = 0  # as it stands, with no budget
    fixed_bytes: int = 0
    bytes_each: float = 0.0
    # For `quick`, whose costly attacks see a sample only: their time for each image.
    sampled_seconds: float = 0.0
    masks: bool = False  # whether they will probably be needed on all images
    networks: Sequence[object] = ()  # that a budget may choose for a training, the cheapest first
    compiled_from: float = math.inf  # this size on


class Rehearsal:
    def __init__(self, steps: Mapping[str, Step], scratch: Path) -> None:
        self._steps, self._scratch = steps, scratch
        self._stand_ins: dict[Path, str] = {}  # by the folder that each stands for
        # By what decides them, so that a baseline is not timed again.
        self._trainings: dict[str, tuple[float, float, int]] = {}
        self._attacks: dict[str, dict[str, float]] = {}
        self._probes: dict[str, Probe] = {}  # of the images behind each stand-in

    def cost(self, step: Step) -> Cost | None:
        """Stages come in order. None is for one whose time cannot be told."""
        folder = Folder.find(step["out"])
        if folder and step.command in _SET_UPS:
            _refuse_other_numbers(step, folder)
        if folder and folder.is_complete() and step.command in ("import", *_SET_UPS):
            return Cost()
        started = as_started(step.settings, step.values)
        inputs = {key: self._stood_in(each, step) for key, each in vars(started).items()}
        # A stage can be rehearsed again, with other settings.
        out = Path(mkdtemp(dir=self._scratch), step.name)
        settings = replace(started, **inputs | {"out": out})
        rehearse: dict[str, Callable[[Step, Any], Cost | None]] = {
            **dict.fromkeys(_SET_UPS, self._training),
            **{"import": self._import, "sample": self._sample, "label": self._label},
            **{"filter": self._filter, "evaluate": self._evaluate, "certify": self._certify},
        }
        if step.command not in rehearse:
            return None
        self._stand_ins[step["out"]] = str(out)
        try:
            return rehearse[step.command](step, settings)
        except Refused as refusal:
            message = re.sub(f"{re.escape(str(self._scratch))}/[^/]+/", "", str(refusal))
            raise Refused(f"In [{step.name}]: {message}") from None

    def _stood_in(self, value: object, step: Step) -> object:
        if isinstance(value, tuple):
            return tuple(self._stood_in(each, step) for each in value)
        is_stage = isinstance(value, str) and step.needs
        return self._stand_ins.get(Path(str(value)), value) if is_stage else value

    def _import(self, step: Step, settings: Any) -> Cost:
        start = time.perf_counter()
        step.changed(**vars(settings)).run()
        size = sum(path.stat().st_size for path in settings.out.rglob("*") if path.is_file())
        return Cost(time.perf_counter() - start, fixed_bytes=size)

    def _training(self, step: Step, settings: Any) -> Cost:
        start, pools = time.perf_counter(), settings.synthetic if step.command == "train" else ()
        if pools:
            # A filter's stand-in may have no labels. Real images take as long.
            filtered = {str(self._stood_in(str(each), step)) for each in self._filters()}
            settings = replace(settings, synthetic=[it for it in pools if it not in filtered])
        setup = _SET_UPS[step.command](replace(settings, compile=False))
        full, device = setup.settings, setup.job.backend.device
        if pools:
            Mixture.of(full.batch_size, full.synthetic_fraction, full.gamma)
        fixed = time.perf_counter() - start

        fitting = max(2, int(_STEP_ACTIVATIONS / setup.job.activations))
        if device.type == "cpu" and fitting < full.batch_size:
            # These would follow the batch, or be measured again.
            part = full.pick(*{"steps", "flip", "crop"}.intersection(full.names()))
            part |= {"synthetic": ()} if pools else {}
            setup = _SET_UPS[step.command](
                replace(settings, batch_size=fitting, compile=False, **part)
            )
        loop = Loop(setup, setup.claim(Ranks()), Ranks())
        loop.publish()
        key = repr(vars(full) | dict.fromkeys(["out", "seed", "synthetic"]))
        if key not in self._trainings:
            seconds = step_seconds(loop) * full.batch_size / setup.batches.mixture.size
            self._trainings[key] = seconds, validation_seconds(setup, full), _weight_bytes(loop)
        seconds, validating, size = self._trainings[key]
        self._probes[str(settings.out)] = Probe(real := setup.images.train)
        networks: Sequence[object] = ()
        if step.command == "train":
            networks = networks_against(full.build(Threat), real)
        elif step.command == "fit generator":
            networks = widths_for(real.reader.shape, len(real))
        return Cost(
            fixed + validating,
            seconds,
            full.steps,
            fixed_bytes=size,
            networks=networks,
            compiled_from=activations_to_compile(settings, device)
            / (full.batch_size * setup.job.activations),
        )

    def _filters(self) -> list[Path]:
        return [each["out"] for each in self._steps.values() if each.command == "filter"]

    def _sample(self, step: Step, settings: Sample) -> Cost:
        start = time.perf_counter()
        generator = load_generator(settings.model, settings.device, settings.classes)
        full = sample.with_sampling_defaults(settings, generator)
        activations = generator.activations()
        plain = sample.sampling_backend(replace(full, compile=False), generator, activations)
        sampling, fixed = Sampling(generator, plain), time.perf_counter() - start

        def evaluate_once(count: int) -> object:
            level = Level(0, generator.one_step_sigma or 1.0)
            return sampling.draw(one_step, [level], 0, np.arange(count)).cpu()

        batcher = Batcher(plain, full.batch_size, activations=activations, rows=full.count)
        seconds = seconds_each(evaluate_once, batcher.size)
        assert full.steps
        if full.sampler == "fitted" and isinstance(generator, Diffusion):
            evaluations = fitted.evaluations(generator.sigmas, full.steps)
            evaluations *= fitted.image_count(generator.shape)
            fixed += _LEVEL_SEARCH_SECONDS + seconds * evaluations
        few = {"count": 2, "steps": 1, "sampler": None, "compile": False, "worker": "0/1"}
        step.changed(**vars(settings) | few).run()
        stride = Layout(generator.shape, labelled=bool(generator.classes)).stride
        least = activations_to_compile(full, plain.device) / (activations * full.steps)
        return Cost(fixed, seconds * full.steps, full.count, bytes_each=stride, compiled_from=least)

    def _label(self, step: Step, settings: Label) -> Cost:
        start, dataset = time.perf_counter(), open_images(settings.images)
        # The stand-in's two images would make every shard that small.
        pool = step.upstream(self._steps, "sample")
        rows = min(_MOST_SCORED, (pool and pool["shard_size"]) or _MOST_SCORED)
        scorer = label.Scorer(replace(settings, compile=False), dataset, share=0, rows=rows)
        fixed, images = time.perf_counter() - start, Subset.whole(Reader([dataset])).first(64)

        def score(count: int) -> object:
            numbers = np.arange(count)
            return scorer.scores(numbers, images.select(numbers % len(images.pixels)))

        # A filter reads these images, and is stood in for by them.
        self._stand_ins[step["out"]] = settings.images
        return Cost(
            fixed,
            seconds_each(score, rows),
            len(dataset),
            bytes_each=_SCORE_BYTES * len(scorer.models),
        )

    def _filter(self, step: Step, settings: Filter) -> Cost | None:
        if not (labels := step.upstream(self._steps, "label")):
            return None  # its scores come from outside the run
        settings.require_scores(copies=labels["copies"], realism=labels["discriminator"])
        images = self._stand_ins[step["out"]] = self._stand_ins[labels["out"]]
        dataset = open_images(images)
        stride = Layout(dataset.shape, labelled=True).stride
        return Cost(0, stride / _FILTER_BYTES_A_SECOND, len(dataset), bytes_each=stride)

    def _evaluate(self, step: Step, settings: Evaluate) -> Cost:
        if holds_corruptions(settings.data):
            return self._corruptions(settings)
        start, timer = time.perf_counter(), AttackTimer()
        evaluation = Evaluation(replace(settings, out=None))
        threat = evaluate.threat_for(settings, evaluation.model.threat)
        half = settings.attack == "quick" and evaluation.half_network
        evaluation.network = timer.unbreakable(evaluation.network)
        evaluation.half_network = timer.unbreakable(half) if half else None
        suite, fixed = evaluate.suite_for(settings, evaluation, threat), time.perf_counter() - start

        key = repr([evaluation.model.definition, suite.name, evaluation.batcher.size, threat.norm])
        if key not in self._attacks:
            pixels, _ = evaluation.test.first(evaluation.batcher.size)
            images = evaluation.backend.images(pixels)
            with measuring():
                self._attacks[key] = {
                    name: suite.passes[name] * timer.seconds_a_pass(attack, images)
                    for name, attack in suite.attacks.items()
                }
        radii, robust = len({*settings.curve, threat.eps}), self._robust_share(evaluation)
        seconds = {name: radii * robust * each for name, each in self._attacks[key].items()}
        least = _MASKING_EPS_IF_TINY if is_tiny(evaluation.scored.dataset.shape) else _MASKING_EPS
        masks = threat.norm == "linf" and threat.eps >= least
        sampled = sum(seconds.pop(name) for name in COSTLY if settings.attack == "quick")
        each = sum(seconds.values())
        return Cost(fixed, each, evaluation.count, sampled_seconds=sampled, masks=masks)

    def _corruptions(self, settings: Evaluate) -> Cost:
        start, test = time.perf_counter(), CorruptionTest(settings)
        fixed, shape = time.perf_counter() - start, test.sets[0].shape
        seconds = forward_seconds(test.network, test.backend, shape, test.batcher.size)
        return Cost(fixed, len(test.sets) * seconds, len(test.rows))

    def _robust_share(self, evaluation: Evaluation) -> float:
        """Attacks spend their time on the images that they cannot break."""
        trained = evaluation.model.folder
        if trained and (best := trained.require_finished()[0].facts["best"]):
            return float(best.get("robust_accuracy", 0))
        probe = self._probes.get(evaluation.settings.model)
        return float(probe.accuracy() ** _ROBUST_POWER) if probe else 0.5

    def _certify(self, step: Step, settings: Certify) -> Cost:
        start = time.perf_counter()
        evaluation = Evaluation(replace(settings, out=None), rows=settings.draws)
        settings.noise_for(evaluation.model.noise_sigma)
        fixed, shape = time.perf_counter() - start, evaluation.scored.dataset.shape
        network, backend = evaluation.network, evaluation.backend
        seconds = settings.draws * forward_seconds(network, backend, shape, evaluation.batcher.size)
        return Cost(fixed, seconds, evaluation.count)


def _refuse_other_numbers(step: Step, folder: Folder) -> None:
    """A training's inputs may not exist yet, so its whole fingerprint cannot be compared."""
    started = started_values(step.settings, step.values)
    started.pop("synthetic_fraction", None)  # it is recorded as rounded to the batch
    given = {key: step[key] for key in started if isinstance(step[key], int | float)}
    folder.refuse_other_settings(step.command, {**folder.fingerprint, **given})


def _weight_bytes(loop: Loop) -> int:
    """The published weights, and a checkpoint, which also has the best ones if it validates."""
    published = sum(each["bytes"] for each in loop.folder.require_finished()[0].files.values())
    checkpoint = sum(each.nbytes for each in loop.state.copied().tensors.values())
    return int(published * (1.5 if loop.job.score else 1)) + checkpoint
