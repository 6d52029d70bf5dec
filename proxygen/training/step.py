"""One step's work on the device: a job's gradients, the optimiser and the moving average."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from proxygen.backend import Backend, seed_globally
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.ranks import Ranks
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
    def __init__(self, job: Job, recipe: Recipe, ranks: Ranks) -> None:
        self.job, self.recipe, self.ranks = job, recipe, ranks
        # The sum of the losses since the last row of the log, and their number.
        self.losses = torch.zeros(2, device=job.backend.device)
        self.state = State(
            job.model,
            Average(job.model, recipe.average),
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

    def __call__(self, batch: Batch) -> None:
        """Take a batch's optimiser steps. Nothing here waits for the device."""
        state, optimizer = self.state, self.state.optimizer
        seed = derive_seed(self.recipe.seed, "dropout", state.step, self.ranks.rank)
        seed_globally(self.job.backend.device, seed)
        self.job.set_progress((state.step + 1) / self.recipe.steps)
        for loss in self.job.gradients(batch):
            self._share(loss)
            self.job.before_update()
            for group in optimizer.param_groups:
                group["lr"] = self.recipe.learning_rate(state.step)
            optimizer.step()
            optimizer.zero_grad()
            state.average.update(state.step)
            self.losses[0] += loss
            self.losses[1] += 1
            state.step += 1
            if state.step == self.recipe.steps:
                break

    @torch.no_grad()
    def _share(self, loss: Tensor) -> None:
        """Add up the ranks' losses and gradients, and average their BatchNorm statistics."""
        if self.ranks.count > 1:
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            self.ranks.add_up([loss, *gradients, *self._statistics])
            for statistic in self._statistics:
                statistic /= self.ranks.count
