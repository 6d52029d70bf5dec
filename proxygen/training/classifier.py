"""Training a classifier with a method, and choosing its best weights on held-out images."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, measuring
from proxygen.batching import WITH_GRADIENTS, Batcher, count_activations
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import backend_for, for_inference
from proxygen.classifiers.initial import initial_classifier, with_init
from proxygen.classifiers.trained import is_outside, is_own_network, to_model_files
from proxygen.evaluation.diagnosis import is_at_chance, lost_classes
from proxygen.evaluation.suites import gradient_suite
from proxygen.evaluation.verdicts import UNBROKEN, Evaluator
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.methods.natural import Natural
from proxygen.methods.pgd import PGD
from proxygen.methods.registry import is_built_in
from proxygen.ranks import Ranks
from proxygen.settings.training import ClassifierTraining, FitClassifier
from proxygen.store.folder import Folder
from proxygen.store.records import Integers
from proxygen.store.splits import RealData
from proxygen.training.batches import Augmentation, Batches, Mixture
from proxygen.training.checkpoints import Weights
from proxygen.training.defaults import LABELLER_EPOCHS, training_backend, with_classifier_defaults
from proxygen.training.loop import Setup, Trained, already_trained
from proxygen.training.partition import Partition, partition
from proxygen.training.step import Job

VALIDATION_ATTACK_STEPS, _DISCRIMINATOR_ATTACK_STEPS = 10, 5


class ClassifierJob(Job):
    def __init__(
        self, learner: Learner, method: Method, settings: ClassifierTraining, images: Partition
    ) -> None:
        assert settings.validate_every and images.validation
        self.model, self.backend, self.state = learner.model, learner.backend, learner.state
        self.steps_per_batch, self.validate_every = method.steps_per_batch, settings.validate_every
        self.score = "robust_accuracy" if method.adversarial else "clean_accuracy"
        self.learner, self._method = learner, method
        passes = passes_a_step(method, learner.full_attack_steps)
        self.activations = passes * learner.model.activations(learner.shape)
        self._validation = images.validation.first(settings.validation_count)
        self._standard_errors = settings.best_margin or 0
        learner.real_count = len(images.train)
        method.start(learner)

    def set_progress(self, progress: float, step: int) -> None:
        self.learner.set_progress(progress, step)

    def variant(self) -> Hashable | None:
        learner, method = self.learner, self._method
        # Outside code may decide in Python at every step, and a replay would never ask it again.
        if not (is_own_network(learner.model.arch) and is_built_in(method)):
            return None
        phase = method.phase(learner)
        return None if phase is None else (phase, learner.attack_steps)

    def gradients(self, batch: Batch) -> Iterator[Tensor]:
        return self._method.gradients(self.learner, batch)

    def validate(self, model: nn.Module, ranks: Ranks) -> dict[str, Any]:
        labels, classes = self._validation.labels, self.learner.model.classes
        assert labels is not None and classes
        # Each image's prediction, and whether it is robust.
        results, numbers = torch.zeros(2, len(labels)).long(), np.arange(len(labels))[ranks.rows]
        if len(numbers):
            with measuring():
                results[:, numbers] = torch.from_numpy(np.stack(self._judge(model, numbers)))
        ranks.add_up([results])
        predictions, robust = results.numpy()

        row: dict[str, Any] = {"clean_accuracy": float(np.mean(predictions == labels))}
        if self._method.adversarial:
            row |= {"robust_accuracy": float(robust.mean()), "validation_count": len(labels)}
        self._method.validated(self.learner, row[self.score])
        if is_at_chance(predictions, labels):
            row["at_chance"] = True
        if lost := lost_classes(predictions, labels, classes.titles):
            row["lost_classes"] = lost
        return row

    def margin(self, best: float) -> float:
        return self._standard_errors * math.sqrt(best * (1 - best) / len(self._validation.pixels))

    def _judge(self, model: nn.Module, numbers: Integers) -> tuple[Integers, np.ndarray]:
        pixels, labels = self._validation.select(numbers)
        assert labels is not None
        backend, threat = Backend(self.backend.device), self.learner.full_threat
        network = for_inference(model, backend)
        activations = WITH_GRADIENTS * count_activations(network, backend.images(pixels[:2]))
        batcher = Batcher(backend, None, activations=activations, rows=len(pixels))
        evaluator = Evaluator(network, backend, batcher, pixels, labels, numbers)
        predictions = evaluator.predictions(self.learner.model.noise_sigma)
        if not self._method.adversarial:
            return predictions, np.zeros_like(predictions)
        suite = gradient_suite("pgd", network, threat, steps=VALIDATION_ATTACK_STEPS)
        return predictions, evaluator.broken_by(suite, threat, predictions) == UNBROKEN

    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]:
        return to_model_files(self.learner.model, best, last)


def set_up_classifier(
    settings: FitClassifier, data: RealData, threat: Threat | None = None
) -> Setup | Trained:
    """A labeller or a feature network; or with a threat model and PGD, a discriminator."""
    method = PGD() if threat else Natural()
    started = Folder.find(settings.out)
    settings, init = with_init(settings, data.dataset, started)
    settings = with_classifier_defaults(
        settings, data, method, epochs=LABELLER_EPOCHS, init=init.model
    )
    model = initial_classifier(settings, data, threat, init.model)
    fingerprint = settings.fingerprint(
        data=data.digest, arch=model.arch, init=init.digest, **(asdict(threat) if threat else {})
    )
    if trained := already_trained(settings.out, "fit classifier", fingerprint):
        return trained

    assert settings.batch_size
    backend = classifier_backend(settings, model, passes=3)
    attack = (
        {"full_threat": threat, "full_attack_steps": _DISCRIMINATOR_ATTACK_STEPS} if threat else {}
    )
    learner = settings.build(Learner, model=model, backend=backend, **attack)
    images = partition(data, started, sources=[init.ledger])
    batches = Batches(
        images.train,
        None,
        Mixture(settings.batch_size),
        settings.build(Augmentation),
        init.data_seed(settings.seed),
    )
    job = ClassifierJob(learner, method, settings, images)
    return Setup(job, batches, images, settings, "fit classifier", fingerprint)


def passes_a_step(method: Method, attack_steps: int) -> int:
    """At most, for most methods."""
    return 3 + 2 * attack_steps * method.adversarial


def classifier_backend(settings: ClassifierTraining, model: Classifier, passes: int) -> Backend:
    assert model.shape and model.arch
    backend = training_backend(settings, passes * model.activations(model.shape))
    if is_outside(model.arch) and not settings.precision:
        return backend_for([model.eval()], model.shape, backend)
    return backend
