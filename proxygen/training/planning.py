"""A classifier's training from its settings: defaults that suit the data, and what is recorded.

No default depends on the machine, so a run can move between machines.
"""

from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch

from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, own_random_state, seed_globally
from proxygen.classifiers.own import new_classifier
from proxygen.errors import Refused
from proxygen.methods.method import Learner, Method
from proxygen.noise import derive_seed
from proxygen.settings.training import ClassifierTraining
from proxygen.store.records import Shape
from proxygen.store.splits import RealData
from proxygen.training.batches import Batches
from proxygen.training.classifying import Classifying
from proxygen.training.recipe import Recipe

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

    def job(self, *, passes: int, **learner_settings: Any) -> Classifying:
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
        return Classifying(
            learner, self.method, self.batches, recipe, validation, settings.validate_every
        )
