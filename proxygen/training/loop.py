"""The training loop. A job computes gradients; the loop owns everything else."""

import itertools
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from proxygen import stopping
from proxygen.backend import own_random_state
from proxygen.errors import Refused
from proxygen.evaluation.diagnosis import failure_in
from proxygen.progress import Progress, log
from proxygen.ranks import Ranks, joined
from proxygen.settings.training import Training
from proxygen.store import ledger
from proxygen.store.background import Background
from proxygen.store.checkpoints import Checkpoints
from proxygen.store.folder import Folder
from proxygen.store.locks import locked
from proxygen.store.receipts import Part
from proxygen.store.reuse import take_parts
from proxygen.training.batches import Batches
from proxygen.training.checkpoints import METRICS, snapshot, to_lines
from proxygen.training.cores import Cores
from proxygen.training.optimiser import Recipe
from proxygen.training.partition import Partition
from proxygen.training.step import Job, Step

_SECONDS_BETWEEN_CHECKPOINTS = 300


@dataclass(frozen=True)
class Trained:
    out: str
    first_step: int  # above 0 after a resume
    steps: int
    best: dict[str, Any] | None  # rows of the metrics log; accuracies are on validation images
    last: dict[str, Any] | None
    collapsed: bool
    failure: str | None = None  # if the model is at chance, or has lost a class

    def __str__(self) -> str:
        summary = f"{self.out}: {self.steps:,} steps"
        if self.best:
            scores = [
                f"{key[:-9]} {self.best[key]:.1%}" for key in self.best if key.endswith("_accuracy")
            ]
            summary += f", best at step {self.best['step']:,} ({', '.join(scores)} on validation)"
        elif self.last:
            summary += f", loss {self.last['loss']:.4f}"
        return f"{summary}\n{self.failure}" if self.failure else summary

    @classmethod
    def read(cls, folder: Folder, first_step: int | None = None) -> Self:
        """The result of a finished run. Without `first_step`, it was finished already."""
        (receipt,) = folder.require_finished()
        best, last = receipt.facts["best"], receipt.facts["last"]
        # A fall to under half of the best, by more than validation's noise.
        peak, end = ((row or {}).get("robust_accuracy", 0) for row in (best, last))
        collapsed = end < peak / 2 and peak - end > 0.1
        if collapsed:
            log.warning(
                f"Training collapsed: robust accuracy fell from {peak:.1%} to {end:.1%}. "
                f"The model is the one from step {best['step']:,}."
            )
        first_step = receipt.rows if first_step is None else first_step
        if failed := failure_in(best):
            advice = ", with a smaller --eps or a longer --eps-warmup" * (folder.stage == "train")
            log.warning(f"{failed} Train for more --steps{advice}.")
        return cls(str(folder.path), first_step, receipt.rows, best, last, collapsed, failed)


def already_trained(out: Path, stage: str, fingerprint: Mapping[str, Any]) -> Trained | None:
    """The result if `out` is finished. One that was started with other settings is refused."""
    folder = Folder.find(out)
    if folder:
        folder.refuse_other_settings(stage, fingerprint)
    finished = folder and folder.is_complete() and not ledger.damaged(folder)
    return Trained.read(folder) if folder and finished else None


@dataclass(frozen=True)
class Setup:
    """A training that is ready to run. Nothing has been written yet."""

    job: Job
    batches: Batches
    images: Partition
    settings: Training  # with its defaults filled in
    stage: str
    fingerprint: Mapping[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)

    def claim(self, ranks: Ranks) -> Folder:
        own = self.images.facts
        folder = Folder.claim(
            self.settings.out,
            self.stage,
            self.fingerprint,
            plan=["weights"],
            facts={**self.facts, **own},
            lasting=list(own),
        )
        if ranks.leads:
            self.images.ledger.write(folder)
        return folder


def run_training(setup: Setup | Trained) -> Trained:
    """Train from the last checkpoint to the end, and publish the result."""
    if isinstance(setup, Trained):
        return setup
    device = setup.job.backend.device
    with own_random_state(device), joined(device) as ranks, ExitStack() as held:
        setup.batches.check_all(ranks)  # first, so that a refusal leaves no folder
        folder = setup.claim(ranks)
        if ranks.leads:
            try:
                held.enter_context(locked(folder.path / ".training", wait=False))
            except BlockingIOError:
                raise Refused(
                    f"Another process is training in {folder.path}. Let it end."
                ) from None
        # It may have been finished meanwhile, here or in another run.
        if any(ranks.any_of(ranks.leads and not take_parts(folder, folder.missing()))):
            return Trained.read(folder)
        first_step = Loop(setup, folder, ranks).run()
    return Trained.read(folder, first_step)


class Loop:
    def __init__(self, setup: Setup, folder: Folder, ranks: Ranks) -> None:
        job, batches, settings = setup.job, setup.batches, setup.settings
        self.job, self.batches, self.folder, self.ranks = job, batches, folder, ranks
        self.recipe = settings.build(Recipe)
        self.step = Step(job, batches, self.recipe, ranks, cuda_graphs=settings.cuda_graphs)
        self.state, self.checkpoints = self.step.state, Checkpoints(folder.path)
        self.checkpoint_every = settings.checkpoint_every or max(10, self.recipe.steps // 20)
        self.disk = Background()
        self.log_every = max(10, self.recipe.steps // 1000)

        resumed = self.state.restore(self.checkpoints, job.steps_per_batch)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()
        self.logged_at, self.seconds_per_step = self.saved_at, 0.0
        self.started_at = self.saved_at - (resumed.seconds if resumed else 0)

    def run(self) -> int:
        """Returns the step at which it began."""
        job, state, first_step = self.job, self.state, self.state.step
        if any(self.ranks.any_of(self.ranks.leaders(first_step) != first_step)):
            raise Refused(
                f"The ranks see different checkpoints. Put {self.folder.path} on a shared disk."
            )
        if first_step:
            log.info(f"Resuming from step {first_step:,}.")
        numbers = itertools.count(state.batches) if first_step < self.recipe.steps else ()
        job.backend.announce()
        job.model.train()
        with (
            ExitStack() as signals,
            Cores(job.backend) as cores,
            self.disk,  # a signal takes effect only once the last checkpoint is written
            Progress(self.folder.stage, self.recipe.steps, "steps", done=first_step) as progress,
            closing(self.batches.stream(numbers, self.ranks)) as batches,
        ):
            for batch in batches:
                before = state.step
                with cores.for_step(compiles=before == first_step):
                    self.step(batch)
                if state.step == before:
                    raise Refused("The method yielded no loss for a batch. Yield at least one.")
                if before == first_step:
                    # Until now there was nothing to save, and compiling may have taken minutes.
                    signals.enter_context(stopping.deferred())
                progress.advance(state.step - before)
                if self._after_batch(before, progress) or state.step == self.recipe.steps:
                    break
        if self.ranks.leads:
            self.publish()
        # No rank goes on to read the result before it is there.
        self.ranks.any_of(True)
        return first_step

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
        total, count = self.step.losses.tolist()
        self.step.losses.zero_()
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
        """The latest within the margin. One answer to everything is robust, and never the best."""
        validated = [row for row in reversed(self.state.history) if self.job.score in row]
        rows = [row for row in validated if "at_chance" not in row] or validated
        score = self.job.score
        best = max((row[score] for row in rows), default=0)
        return next((row for row in rows if row[score] >= best - self.job.margin(best)), None)

    def _save(self) -> None:
        if not self.state.is_finite():
            raise self._diverged()
        if self.ranks.leads:
            self.disk.wait()  # first, so that only one copy of the state is held
            seconds = time.monotonic() - self.started_at
            self.disk.submit(self.state.copied().write, self.folder.path, self.saved_step, seconds)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()

    def _diverged(self) -> Refused:
        return Refused(
            f"The loss became NaN or infinite by step {self.state.step:,}; the last checkpoint is "
            f"from step {self.saved_step:,}. Try a lower --lr, in another --out."
        )

    def publish(self) -> None:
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
