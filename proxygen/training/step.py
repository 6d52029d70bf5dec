"""One step's work on the device: a job's gradients, the optimiser and the moving average.

Whatever differs between steps is first copied into fixed tensors. The device then gets the same
operations on the same inputs at every step, which is what a CUDA graph needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.backend import Backend, seed_globally
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.ranks import Ranks
from proxygen.training.batches import BatchBuffers, Batches, Loaded
from proxygen.training.checkpoints import State, Weights
from proxygen.training.optimiser import Average, Recipe


class Job(ABC):
    """What differs between training a generator and training a classifier."""

    model: nn.Module  # already on the backend's device
    backend: Backend
    state: Weights  # the job's own tensors, which checkpoints keep
    steps_per_batch = 1
    validate_every = 0
    # The key of `validate`'s result by which the best weights are chosen.
    score = ""

    def set_progress(self, progress: float) -> None:  # noqa: B027
        """Called before each batch, with the share of the run that its first step completes."""

    @abstractmethod
    def gradients(self, batch: Batch) -> Iterator[Tensor]:
        """Leave gradients on the weights and yield the loss, `steps_per_batch` times."""

    def before_update(self) -> None:  # noqa: B027
        """Called when the weights hold the whole batch's gradient."""

    def validate(self, model: nn.Module, ranks: Ranks) -> dict[str, float]:
        return {}

    @abstractmethod
    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]: ...


class Step:
    def __init__(self, job: Job, batches: Batches, recipe: Recipe, ranks: Ranks) -> None:
        self.job, self.recipe, self.ranks = job, recipe, ranks
        self._buffers = BatchBuffers(batches, job.backend, ranks)
        # The learning rate and the average's weight at each of a batch's steps.
        self._scalars = torch.zeros(job.steps_per_batch, 2, device=job.backend.device)
        # The sum of the losses since the last row of the log, and their number.
        self.losses = torch.zeros(2, device=job.backend.device)
        self.state = State(
            job.model,
            Average(job.model, job.backend),
            recipe.new_optimizer(job.model),
            {**job.state, "losses": self.losses},
        )
        self._weights = list(job.model.parameters())
        buffers = job.model.state_dict(keep_vars=True).values()
        self._statistics = [
            each
            for each in buffers
            if each.is_floating_point() and not isinstance(each, nn.Parameter)
        ]

    def __call__(self, loaded: Loaded) -> None:
        """Take a batch's optimiser steps. Nothing here waits for the device."""
        recipe, backend, first = self.recipe, self.job.backend, self.state.step
        steps = range(first, first + self.job.steps_per_batch)[: recipe.steps - first]
        scalars = [(recipe.learning_rate(step), recipe.average_weight(step)) for step in steps]
        backend.upload(np.array(scalars, np.float32), self._scalars[: len(steps)])
        self._buffers.fill(loaded)
        seed_globally(backend.device, derive_seed(recipe.seed, "dropout", first, self.ranks.rank))
        self.job.set_progress((first + 1) / recipe.steps)
        self.on_device(len(steps))
        self.state.step = steps.stop

    def on_device(self, steps: int) -> None:
        optimizer, losses = self.state.optimizer, self.job.gradients(self._buffers.batch())
        for number, loss in enumerate(losses):
            learning_rate, average_weight = self._scalars[number]
            self._share(loss)
            self.job.before_update()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
            self.state.average.update(average_weight)
            self.losses[0].add_(loss)
            self.losses[1].add_(1)
            if number + 1 == steps < self.job.steps_per_batch:
                break  # the run ends within this batch

    @torch.no_grad()
    def _share(self, loss: Tensor) -> None:
        """Add up the ranks' losses and gradients, and average their BatchNorm statistics."""
        if self.ranks.count > 1:
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            self.ranks.add_up([loss, *gradients, *self._statistics])
            for statistic in self._statistics:
                statistic /= self.ranks.count
