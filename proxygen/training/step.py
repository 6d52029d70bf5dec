"""One step's work on the device: a job's gradients, the optimiser and the moving average.

Whatever differs between steps is first copied into fixed tensors. The device then gets the same
operations on the same inputs at every step, so a GPU can replay them as a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.backend import Backend, seed_globally
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.ranks import Ranks
from proxygen.training.batches import BatchBuffers, Batches, Loaded
from proxygen.training.checkpoints import State, Weights
from proxygen.training.graphs import StepGraphs
from proxygen.training.optimiser import Average, Recipe


class Job(ABC):
    """What differs between training a generator and training a classifier."""

    model: nn.Module  # already on the backend's device
    backend: Backend
    state: Weights  # the job's own tensors, which checkpoints keep
    activations: int  # that one image causes in a step, backward passes included
    steps_per_batch = 1
    validate_every = 0
    # The key of `validate`'s result by which the best weights are chosen.
    score = ""

    def set_progress(self, progress: float, step: int) -> None:  # noqa: B027
        """Called before each batch, with its first step and the share of the run that this ends."""

    def variant(self) -> Hashable | None:
        """Equal for steps that give the device the same operations. None promises nothing."""
        return None

    @abstractmethod
    def gradients(self, batch: Batch) -> Iterator[Tensor]:
        """Leave gradients on the weights and yield the loss, once for each optimiser step."""

    def before_update(self) -> None:  # noqa: B027
        """Called when the weights hold the whole batch's gradient."""

    def validate(self, model: nn.Module, ranks: Ranks) -> dict[str, Any]:
        return {}

    def margin(self, best: float) -> float:
        """How far under the best score later weights may be, and still be kept."""
        return 0.0

    @abstractmethod
    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]: ...


class Step:
    def __init__(
        self, job: Job, batches: Batches, recipe: Recipe, ranks: Ranks, *, cuda_graphs: bool
    ) -> None:
        self.job, self.recipe, self.ranks = job, recipe, ranks
        self._buffers = BatchBuffers(batches, job.backend, ranks)
        # The learning rate, and the step's weight in the moving average.
        self._scalars = torch.zeros(2, device=job.backend.device)
        # The sum of the losses since the last row of the log, and their number.
        self.losses = torch.zeros(2, device=job.backend.device)
        self.state = State(
            job.model,
            Average(job.model, job.backend),
            recipe.new_optimizer(job.model, job.backend),
            {**job.state, "losses": self.losses},
        )
        replays = cuda_graphs and job.backend.device.type == "cuda" and ranks.count == 1
        self._graphs = StepGraphs(self._buffers.generator) if replays else None
        self.prepared_graph = False  # whether the last call did, and so took unusually long
        self._weights = list(job.model.parameters())
        buffers = job.model.state_dict(keep_vars=True).values()
        self._statistics = [
            each
            for each in buffers
            if each.is_floating_point() and not isinstance(each, nn.Parameter)
        ]

    def __call__(self, loaded: Loaded) -> None:
        """Take a batch's optimiser steps. Nothing here waits for the device."""
        step, recipe = self.state.step, self.recipe
        self._buffers.fill(loaded)
        self._set_scalars()
        seed = derive_seed(recipe.seed, "dropout", step, self.ranks.rank)
        seed_globally(self.job.backend.device, seed)
        self.job.set_progress((step + 1) / recipe.steps, step)
        if self._graphs and (variant := self.job.variant()) is not None:
            self.prepared_graph = variant not in self._graphs
            self._graphs.run(self.on_device, variant)
            self.state.step = step + 1  # a replay runs no Python
        else:
            self.on_device()
        self.state.batches += 1

    def on_device(self) -> None:
        state, (learning_rate, average_weight) = self.state, self._scalars
        for repeat, loss in enumerate(self.job.gradients(self._buffers.batch())):
            if repeat:
                self._set_scalars()
            self._share(loss)
            self.job.before_update()
            for group in state.optimizer.param_groups:
                group["lr"] = (
                    learning_rate if group["boost"] == 1 else group["boost"] * learning_rate
                )
            state.optimizer.step()
            state.optimizer.zero_grad()
            state.average.update(average_weight)
            self.losses[0].add_(loss)
            self.losses[1].add_(1)
            state.step += 1
            if state.step == self.recipe.steps:
                break

    def _set_scalars(self) -> None:
        step = self.state.step
        values = [self.recipe.learning_rate(step), self.recipe.average_weight(step)]
        self.job.backend.upload(np.array(values, np.float32), self._scalars)

    @torch.no_grad()
    def _share(self, loss: Tensor) -> None:
        """Add up the ranks' losses and gradients, and average their BatchNorm statistics."""
        if self.ranks.count > 1:
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            self.ranks.add_up([loss, *gradients, *self._statistics])
            for statistic in self._statistics:
                statistic /= self.ranks.count
