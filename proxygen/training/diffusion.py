"""Training a generator on its denoising loss."""

from collections.abc import Hashable, Iterator

import numpy as np
import torch
from torch import Tensor

from proxygen.generators.generator import Diffusion
from proxygen.methods.batch import Batch
from proxygen.settings.training import Training
from proxygen.training.checkpoints import Weights
from proxygen.training.defaults import training_backend
from proxygen.training.step import Job

_MAX_GRADIENT_NORM = 1.0


class DiffusionJob(Job):
    def __init__(self, generator: Diffusion, rows: list[int] | None, settings: Training) -> None:
        """`rows` gives a conditional model's own number for each of the data's classes."""
        self.activations = 3 * generator.activations()
        backend = training_backend(settings, self.activations)
        self.model, self.backend, self.state = generator.module, backend, {}
        self._generator = generator
        self._network = backend.prepare(generator.network())
        self._rows = backend.tensor(np.array(rows)) if rows else None

    def variant(self) -> Hashable:
        return 0

    def gradients(self, batch: Batch) -> Iterator[Tensor]:
        noise, times = batch.normal(*self._generator.shape), batch.uniform()
        labels = None if self._rows is None else self._rows[batch.labels]
        loss = self.backend.compile(type(self._generator).loss)
        clean = 2 * batch.images - 1
        yield batch.backward(loss(self._generator, self._network, clean, noise, times, labels))

    def before_update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM, foreach=True)

    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]:
        return self._generator.to_files(last)
