"""Finishing a training folder, and what a training command reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from proxygen.backend import own_random_state
from proxygen.progress import log
from proxygen.settings.training import Training
from proxygen.store.folder import Folder
from proxygen.training import loop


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
