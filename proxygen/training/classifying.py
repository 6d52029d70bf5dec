"""Training a classifier with a method, and choosing its best weights on held-out images."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.attacks.examining import UNBROKEN, Exam
from proxygen.attacks.suites import gradient_suite
from proxygen.backend import Backend, Batcher, measuring
from proxygen.classifiers import own
from proxygen.classifiers.frozen import for_inference
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.ranks import Ranks
from proxygen.store.records import Images
from proxygen.training.batches import Batches
from proxygen.training.loop import Job
from proxygen.training.recipe import Recipe
from proxygen.training.state import Weights

_VALIDATION_ATTACK_STEPS = 10


class Classifying(Job):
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
        exam = Exam(network, backend, batcher, pixels, labels, numbers)
        predictions = exam.predictions(self.learner.model.noise_sigma)
        clean = int(np.sum(predictions == labels))
        if not self._method.adversarial:
            return [clean, 0]
        suite = gradient_suite("pgd", network, threat, steps=_VALIDATION_ATTACK_STEPS)
        return [clean, int(np.sum(exam.broken_by(suite, threat, predictions) == UNBROKEN))]

    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]:
        return own.to_files(self.learner.model, best, last)
