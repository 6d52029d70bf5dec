"""Training a classifier with a method, and choosing its best weights on held-out images."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, Batcher, measuring, own_random_state, seed_globally
from proxygen.classifiers import trained
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.trained import new_classifier
from proxygen.errors import Refused
from proxygen.evaluation.suites import gradient_suite
from proxygen.evaluation.verdicts import UNBROKEN, Evaluator
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.methods.natural import Natural
from proxygen.methods.pgd import PGD
from proxygen.noise import derive_seed
from proxygen.ranks import Ranks
from proxygen.settings.training import ClassifierTraining, FitClassifier
from proxygen.store.records import Images, Shape
from proxygen.store.splits import RealData
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.loop import Job, Trained, finish
from proxygen.training.optimiser import Recipe
from proxygen.training.state import Weights

_VALIDATION_ATTACK_STEPS = 10


class ClassifierJob(Job):
    def __init__(
        self,
        learner: Learner,
        method: Method,
        batches: Batches,
        recipe: Recipe,
        validation: Images,
        validate_every: int,
    ) -> None:
        self.model, self.backend, self.state = learner.model, learner.backend, learner.state
        self.batches, self.recipe, self.validate_every = batches, recipe, validate_every
        self.steps_per_batch = method.steps_per_batch
        self.score = "robust_accuracy" if method.adversarial else "clean_accuracy"
        self.learner, self._method, self._validation = learner, method, validation
        learner.real_count, learner.batch_size = len(batches.real), batches.mixture.size
        method.start(learner)

    def gradients(self, batch: Batch, step: int) -> Iterator[Tensor]:
        self.learner.progress = (step + 1) / self.recipe.steps
        return self._method.gradients(self.learner, batch)

    def validate(self, model: nn.Module, ranks: Ranks) -> dict[str, float]:
        total = len(self._validation.pixels)
        numbers = np.arange(total)[ranks.rows]
        with measuring():
            correct = self._count_correct(model, numbers) if len(numbers) else [0, 0]
        counts = torch.tensor(correct)
        ranks.add_up([counts])
        clean, robust = (count / total for count in counts.tolist())
        scores = {"clean_accuracy": clean}
        if self._method.adversarial:
            scores["robust_accuracy"] = robust
        self._method.validated(self.learner, scores[self.score])
        return scores

    def _count_correct(self, model: nn.Module, numbers: np.ndarray) -> list[int]:
        pixels, labels = self._validation.select(numbers)
        assert labels is not None
        backend, threat = Backend(self.backend.device), self.learner.full_threat
        network = for_inference(model, backend)
        batcher = Batcher(backend, None, pixels=pixels[0, ..., 0].size, rows=len(pixels), cost=2)
        evaluator = Evaluator(network, backend, batcher, pixels, labels, numbers)
        predictions = evaluator.predictions(self.learner.model.noise_sigma)
        clean = int(np.sum(predictions == labels))
        if not self._method.adversarial:
            return [clean, 0]
        suite = gradient_suite("pgd", network, threat, steps=_VALIDATION_ATTACK_STEPS)
        return [clean, int(np.sum(evaluator.broken_by(suite, threat, predictions) == UNBROKEN))]

    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]:
        return trained.to_files(self.learner.model, best, last)


_ATTACK_STEPS = 5


def fit(settings: FitClassifier, data: RealData, threat: Threat | None = None) -> Trained:
    """Given a threat model, it trains on PGD examples."""
    method = PGD() if threat else Natural()
    settings = with_classifier_defaults(settings, data, method, epochs=LABELLER_EPOCHS)
    assert settings.batch_size
    augmentation = Augmentation(**settings.pick("crop", "flip"))
    batches = Batches(data.train, None, Mixture(settings.batch_size), augmentation, settings.seed)
    plan = ClassifierPlan(settings, data, method, batches, threat)
    fingerprint = {"data": data.digest, **plan.fingerprint(), **(asdict(threat) if threat else {})}
    attack = {"full_threat": threat, "attack_steps": _ATTACK_STEPS} if threat else {}
    return finish(settings, "fit classifier", fingerprint, lambda: plan.job(passes=3, **attack))


Declared = TypeVar("Declared", bound=ClassifierTraining)

_MIN_STEPS = 300
# The default length of a run, in passes over as many images as the real data has.
LABELLER_EPOCHS, ROBUST_EPOCHS = 50, 200


def is_tiny(shape: Shape) -> bool:
    """Such images are usually symbols, which a shift or a mirror would change."""
    return max(shape[1:]) <= 16


def with_classifier_defaults(
    settings: Declared, data: RealData, method: Method, *, epochs: int
) -> Declared:
    if data.dataset.require_classes().count < 2:
        raise Refused(
            f"{data.dataset.name} has one class only. Give a folder with one for each class."
        )
    shape, count = data.dataset.shape, len(data.train)
    settings = settings.with_defaults(**method.recipe).with_defaults(
        arch="small"
        if is_tiny(shape) or count < 1_000
        else "resnet18"
        if count >= 10_000
        else "resnet9",
        batch_size=256 if count >= 10_000 else 128,
        crop=0 if is_tiny(shape) else min(shape[1:]) // 8,
        flip=not is_tiny(shape),
    )
    assert settings.arch and settings.batch_size
    # SGD's large steps are safe only with BatchNorm and many of them.
    deep = settings.arch.startswith(("resnet18", "preact-", "wrn-"))
    settings = settings.with_defaults(
        steps=max(_MIN_STEPS, epochs * count // settings.batch_size),
        optimizer="sgd" if deep else "adamw",
        schedule="cosine",
        warmup=0.025,
    )
    assert settings.steps and settings.batch_size
    adam = settings.optimizer == "adamw"
    # About 20 validations, but never more than a tenth of the work.
    validation = min(settings.validation_count, len(data.validation))
    return settings.with_defaults(
        lr=0.003 if adam else 0.1,
        weight_decay=0.01 if adam else 5e-4,
        validate_every=max(1, settings.steps // 20, 10 * validation // settings.batch_size),
    )


@dataclass(frozen=True)
class ClassifierPlan:
    settings: ClassifierTraining  # with its defaults filled in
    data: RealData
    method: Method
    batches: Batches
    threat: Threat | None = None

    def fingerprint(self) -> dict[str, Any]:
        names = ["arch", "batch_size", "crop", "flip", "label_smoothing"]
        names += ["validate_every", "validation_count"]
        return asdict(Recipe.of(self.settings)) | self.settings.pick(*names)

    def job(self, *, passes: int, **learner_settings: Any) -> ClassifierJob:
        """`passes` is how often the network sees an image in a step."""
        settings, dataset = self.settings, self.data.dataset
        assert settings.arch and settings.validate_every
        recipe = Recipe.of(settings)
        images = recipe.steps * self.batches.mixture.size * passes
        backend = Backend.choose(
            settings, half=torch.bfloat16, pixel_passes=images * dataset.shape.area
        )
        if not self.method.compilable:
            backend = Backend(backend.device, backend.dtype)
        with own_random_state(backend.device):
            seed_globally(backend.device, derive_seed(settings.seed, "weights"))
            model = new_classifier(
                settings.arch, dataset.shape, dataset.require_classes(), self.threat
            )
        learner = Learner(
            model, backend, label_smoothing=settings.label_smoothing, **learner_settings
        )
        validation = self.data.validation.first(settings.validation_count)
        return ClassifierJob(
            learner, self.method, self.batches, recipe, validation, settings.validate_every
        )
