"""The training loop. A job computes gradients; the loop owns everything else."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from proxygen import stopping
from proxygen.backend import Backend, own_random_state, seed_globally
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.progress import Progress, log
from proxygen.ranks import Ranks, joined
from proxygen.settings.training import Training
from proxygen.store import files
from proxygen.store.checkpoints import Checkpoints
from proxygen.store.folder import Folder
from proxygen.store.receipts import Part
from proxygen.training import loop
from proxygen.training.batches import Batches
from proxygen.training.optimiser import Average, Recipe
from proxygen.training.state import METRICS, State, Weights, snapshot, to_lines, write_metrics

_SECONDS_BETWEEN_CHECKPOINTS = 300


class Job(ABC):
    """What differs between training a generator and training a classifier."""

    model: nn.Module  # already on the backend's device
    backend: Backend
    batches: Batches
    recipe: Recipe
    state: Weights  # the job's own tensors, which checkpoints keep
    steps_per_batch = 1
    validate_every = 0
    # The key of `validate`'s result by which the best weights are chosen.
    score = ""

    @abstractmethod
    def gradients(self, batch: Batch, step: int) -> Iterator[Tensor]:
        """Leave gradients on the weights and yield the loss, `steps_per_batch` times."""

    def before_update(self) -> None:  # noqa: B027
        """Called when the weights hold the whole batch's gradient."""

    def validate(self, model: nn.Module, ranks: Ranks) -> dict[str, float]:
        return {}

    @abstractmethod
    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]: ...


def run(job: Job, folder: Folder, checkpoint_every: int | None) -> int:
    """Train to the end and publish the result. Returns the step at which this call began."""
    with joined(job.backend.device) as ranks, ExitStack() as held:
        if ranks.leads:
            try:
                held.enter_context(files.locked(folder.path / ".training", wait=False))
            except BlockingIOError:
                raise Refused(
                    f"Another process is training in {folder.path}. Let it end."
                ) from None
        return Loop(job, folder, ranks, checkpoint_every).run()


class Loop:
    def __init__(
        self, job: Job, folder: Folder, ranks: Ranks, checkpoint_every: int | None
    ) -> None:
        self.job, self.folder, self.ranks, self.recipe = job, folder, ranks, job.recipe
        self.checkpoints = Checkpoints(folder.path)
        self.checkpoint_every = checkpoint_every or max(10, self.recipe.steps // 20)
        self.log_every = max(10, self.recipe.steps // 1000)
        # The sum of the losses since the last row of the log, and their number.
        self.losses = torch.zeros(2, device=job.backend.device)
        self.state = State(
            job.model,
            Average(job.model, self.recipe.average),
            self.recipe.new_optimizer(job.model),
            {**job.state, "losses": self.losses},
        )
        self.weights = list(job.model.parameters())
        self.statistics = [each for each in job.model.buffers() if each.is_floating_point()]

        resumed = self.state.restore(self.checkpoints)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()
        self.logged_at, self.seconds_per_step = self.saved_at, 0.0
        self.started_at = self.saved_at - (resumed.seconds if resumed else 0)

    def run(self) -> int:
        job, state, first_step = self.job, self.state, self.state.step
        if any(self.ranks.any_of(self.ranks.leaders(first_step) != first_step)):
            raise Refused(
                f"The ranks see different checkpoints. Put {self.folder.path} on a shared disk."
            )
        if first_step:
            log.info(f"Resuming from step {first_step:,}.")
        numbers = range(
            *(math.ceil(n / job.steps_per_batch) for n in (first_step, job.recipe.steps))
        )
        job.model.train()
        with (
            ExitStack() as signals,
            Progress(self.folder.stage, self.recipe.steps, "steps", done=first_step) as progress,
            closing(job.batches.stream(numbers, job.backend, self.ranks)) as batches,
        ):
            for batch in batches:
                before = state.step
                self.learn_from(batch)
                if before == first_step:
                    # Until now there was nothing to save, and compiling may have taken minutes.
                    signals.enter_context(stopping.deferred())
                progress.advance(state.step - before)
                if self._after_batch(before, progress):
                    break
        if self.ranks.leads:
            self._publish()
        # No rank goes on to read the result before it is there.
        self.ranks.any_of(True)
        return first_step

    def learn_from(self, batch: Batch) -> None:
        """Take a batch's optimiser steps. Nothing here waits for the device."""
        state, optimizer = self.state, self.state.optimizer
        seed = derive_seed(self.recipe.seed, "dropout", state.step, self.ranks.rank)
        seed_globally(self.job.backend.device, seed)
        for loss in self.job.gradients(batch, state.step):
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
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            self.ranks.add_up([loss, *gradients, *self.statistics])
            for statistic in self.statistics:
                statistic /= self.ranks.count

    def _after_batch(self, before: int, progress: Progress) -> bool:
        """Log, validate and save as is due. Returns whether to stop."""

        def due(interval: int) -> bool:
            step = self.state.step
            return interval > 0 and (
                step // interval > before // interval or step == self.recipe.steps
            )

        if due(self.log_every) or due(self.job.validate_every):
            self._log(progress, validate=due(self.job.validate_every))
        overdue = time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        stop, overdue = self.ranks.any_of(stopping.requested(), overdue)
        if stop or overdue or due(self.checkpoint_every):
            self._save()
        if stop:
            stopping.request()
        return stop

    def _log(self, progress: Progress, *, validate: bool) -> None:
        state = self.state
        total, count = self.losses.tolist()
        self.losses.zero_()
        self.seconds_per_step = (time.monotonic() - self.logged_at) / count
        if not math.isfinite(total):
            raise self._diverged()
        row = {
            "step": state.step,
            "loss": total / count,
            "lr": self.recipe.learning_rate(state.step - 1),
        }
        if validate:
            row |= self.job.validate(state.average.model, self.ranks)
        state.history.append(row)
        best = self._best_row()
        if best is row:
            state.best = snapshot(state.average.model.state_dict())
        self.logged_at = time.monotonic()
        progress.note = f"loss {row['loss']:.3f}"
        if best:
            progress.note += f", best {self.job.score.replace('_', ' ')} {best[self.job.score]:.1%}"

    def _best_row(self) -> dict[str, Any] | None:
        """Of equals, the latest."""
        validated = [row for row in reversed(self.state.history) if self.job.score in row]
        return max(validated, key=lambda row: row[self.job.score], default=None)

    def _save(self) -> None:
        if not self.state.is_finite():
            raise self._diverged()
        if self.ranks.leads:
            write_metrics(self.folder.path, self.state.history, self.saved_step)
            self.state.save(self.checkpoints, time.monotonic() - self.started_at)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()

    def _diverged(self) -> Refused:
        return Refused(
            f"The loss became NaN or infinite by step {self.state.step:,}; the last checkpoint is "
            f"from step {self.saved_step:,}. Try a lower --lr, in another --out."
        )

    def _publish(self) -> None:
        state = self.state
        last = snapshot(state.average.model.state_dict())
        contents = self.job.to_files(state.best or last, last) | {METRICS: to_lines(state.history)}
        facts: dict[str, Any] = {
            "best": self._best_row(),
            "last": state.history[-1] if state.history else None,
        }
        facts["seconds_per_step"] = self.seconds_per_step
        self.checkpoints.prune(state.step, keep=1)
        self.folder.publish(
            0, Part(contents, state.step, facts), time.monotonic() - self.started_at
        )


@dataclass(frozen=True)
class Trained:
    out: str
    first_step: int  # above 0 after a resume
    steps: int
    best: dict[str, float] | None  # rows of the metrics log; accuracies are on validation images
    last: dict[str, float] | None
    collapsed: bool

    def __str__(self) -> str:
        summary = f"{self.out}: {self.steps:,} steps"
        if self.best:
            scores = [
                f"{key[:-9]} {self.best[key]:.1%}" for key in self.best if key.endswith("_accuracy")
            ]
            summary += f", best at step {self.best['step']:,} ({', '.join(scores)} on validation)"
        elif self.last:
            summary += f", loss {self.last['loss']:.4f}"
        return summary


def finish(
    settings: Training,
    stage: str,
    fingerprint: Mapping[str, Any],
    new_job: Callable[[], loop.Job],
    facts: Mapping[str, Any] | None = None,
) -> Trained:
    """Do what is left of a run. The job is built first, so that a refusal leaves no folder."""
    found = Folder.find(settings.out)
    if found:
        found.refuse_other_settings(stage, fingerprint)
    job = None if found and found.is_complete() else new_job()
    if job:
        job.batches.check_all()
    folder = Folder.claim(settings.out, stage, fingerprint, plan=["weights"], facts=facts)
    first_step = fingerprint["steps"]
    if job:
        with own_random_state(job.backend.device):
            first_step = loop.run(job, folder, settings.checkpoint_every)

    (receipt,) = folder.require_finished()
    best, last = receipt.facts["best"], receipt.facts["last"]
    collapsed = _collapsed(best, last)
    if collapsed:
        log.warning(
            f"Training collapsed: robust accuracy fell from {best['robust_accuracy']:.1%} to "
            f"{last['robust_accuracy']:.1%}. The model is the one from step {best['step']:,}."
        )
    return Trained(str(settings.out), first_step, receipt.rows, best, last, collapsed)


def _collapsed(best: dict[str, float] | None, last: dict[str, float] | None) -> bool:
    """Whether robustness fell to under half its best, by more than validation's noise."""
    peak, end = ((row or {}).get("robust_accuracy", 0) for row in (best, last))
    return end < peak / 2 and peak - end > 0.1
