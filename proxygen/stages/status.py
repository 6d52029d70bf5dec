"""`proxygen status`"""

from dataclasses import dataclass, field
from datetime import timedelta

from proxygen.commands import stage
from proxygen.settings.data import Status
from proxygen.store.checkpoints import Checkpoints
from proxygen.store.folder import Folder
from proxygen.store.receipts import Receipt, busy_seconds
from proxygen.tables import table

_RECENT_SHARDS = 100


@dataclass(frozen=True)
class FolderStatus:
    name: str
    stage: str | None = None  # None until it has started
    complete: bool = False
    count: int = 0  # images, or steps saved
    unit: str = "images"
    missing: int = 0  # shards, or steps
    rate: float | None = None  # units a second
    seconds_left: float | None = None
    stages: list["FolderStatus"] = field(default_factory=list)

    def __str__(self) -> str:
        header = ["folder", "stage", "state", "done", "missing", "rate", "time left"]
        return table(header, [each._row() for each in self.stages or [self]])

    def _row(self) -> list[str]:
        if self.stage is None:
            return [self.name, "", "not started", "", "", "", ""]
        lacking = "steps" if self.unit == "steps" else "shards"
        return [
            self.name,
            self.stage,
            "complete" if self.complete else "unfinished",
            f"{self.count:,} {self.unit}",
            f"{self.missing:,} {lacking}" if self.missing else "",
            f"{self.rate:,.1f}/s" if self.rate else "",
            str(timedelta(seconds=round(self.seconds_left))) if self.seconds_left else "",
        ]


@stage(Status)
def status(settings: Status) -> FolderStatus:
    return _status(Folder.open(settings.dir), str(settings.dir))


def _status(folder: Folder | None, name: str) -> FolderStatus:
    if folder is None:
        return FolderStatus(name)
    if folder.children and not folder.plan:
        stages = [_status(Folder.find(folder.file(child)), child) for child in folder.children]
        complete = all(each.complete for each in stages)
        # A run's stages count different things, so it counts those that are complete.
        if folder.stage == "run":
            done = sum(each.complete for each in stages)
            return FolderStatus(
                name, "run", complete, done, "stages", len(stages) - done, stages=stages
            )
        count, missing = sum(each.count for each in stages), sum(each.missing for each in stages)
        return FolderStatus(name, folder.stage, complete, count, missing=missing, stages=stages)
    receipts = folder.finished_parts()
    if folder.plan == ["weights"]:
        return _training(folder, name, receipts)

    missing, count = len(folder.plan) - len(receipts), sum(receipt.rows for receipt in receipts)
    recent = sorted(receipts, key=lambda receipt: receipt.finished_at)[-_RECENT_SHARDS:]
    seconds = busy_seconds(recent)
    if not seconds:
        return FolderStatus(name, folder.stage, not missing, count, missing=missing)
    rate, left = sum(receipt.rows for receipt in recent) / seconds, missing * seconds / len(recent)
    return FolderStatus(name, folder.stage, not missing, count, "images", missing, rate, left)


def _training(folder: Folder, name: str, receipts: list[Receipt]) -> FolderStatus:
    if receipts:
        step, seconds = receipts[0].rows, receipts[0].seconds
    else:
        newest = next(Checkpoints(folder.path).newest_first(), None)
        step, seconds = (newest.step, newest.seconds) if newest else (0, 0)
    missing, rate = folder.fingerprint["steps"] - step, step / seconds if step else None
    return FolderStatus(
        name, folder.stage, bool(receipts), step, "steps", missing, rate, rate and missing / rate
    )
