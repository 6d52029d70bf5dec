"""`run --pilot`: a slice of the real work, and the full job's hours and disk projected from it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from proxygen.backend import choose_device
from proxygen.classifiers.initial import with_init
from proxygen.commands import started_values
from proxygen.methods.registry import load_method
from proxygen.pipeline.pools import keep_rate, planned_bytes, planned_images
from proxygen.pipeline.processes import process_count
from proxygen.pipeline.steps import Step
from proxygen.progress import log, silenced
from proxygen.reports.charts import grid
from proxygen.settings.common import Sharded
from proxygen.settings.inference import Sample
from proxygen.settings.pipelines import Run
from proxygen.settings.training import Train
from proxygen.sources.loader import open_real
from proxygen.store import files
from proxygen.store.dataset import Dataset
from proxygen.store.files import gigabytes
from proxygen.store.folder import Folder
from proxygen.store.reader import Reader
from proxygen.store.receipts import busy_seconds
from proxygen.store.splits import Subset
from proxygen.tables import table
from proxygen.training.defaults import ROBUST_EPOCHS, with_classifier_defaults

_TRAINING_STEPS = 20
# Their cost depends on models that do not exist yet.
_MEASURING = ("evaluate", "certify", "assess")


@dataclass(frozen=True)
class StageProjection:
    hours: float
    disk_bytes: int


@dataclass(frozen=True)
class Projection:
    keep_rate: float | None
    grid: str | None  # a picture of some samples
    hours: float
    disk_bytes: int
    stages: dict[str, StageProjection]
    not_projected: list[str]

    def __str__(self) -> str:
        cells = [
            [name, f"{cost.hours:,.3f}", gigabytes(cost.disk_bytes) if cost.disk_bytes else ""]
            for name, cost in [
                *self.stages.items(),
                ("all", StageProjection(self.hours, self.disk_bytes)),
            ]
        ]
        lines = [table(["projected", "hours", "disk"], cells)]
        if self.not_projected:
            lines.append(f"Not projected without trained models: {', '.join(self.not_projected)}")
        if self.keep_rate is not None:
            lines.append(f"Keep rate: {self.keep_rate:.1%}")
        if self.grid:
            lines.append(f"Samples: {self.grid}")
        return "\n".join(
            [*lines, "Run again without --pilot for the full job, which reuses this work."]
        )


def pilot(steps: dict[str, Step], perform: Callable[[Step], Any], settings: Run) -> Projection:
    """Generators and labellers are fitted in full, since a slice of those would tell nothing."""
    done: dict[str, Step] = {}
    seconds: dict[str, float] = {}
    for name, step in steps.items():
        if step.command in _MEASURING or not set(step.needs) <= done.keys():
            continue
        if step.command == "train":
            seconds[name] = _training_seconds(step) / process_count(step, settings.processes)
            continue
        if step.command != "import" or step.needs:  # `run` has done the others
            part = _slice(step, settings.pilot_count) if step.command == "sample" else step
            # In one process: each of several would compile during the only shard that it times.
            perform(part.changed(worker="0/1") if isinstance(step.settings, Sharded) else part)
        done[name] = step

    images, sizes = planned_images(steps), planned_bytes(steps)
    for name, step in done.items():
        receipts = Folder.open(step["out"]).finished_parts()
        pool = step if step.command == "sample" else step.upstream(steps, "sample")
        if pool and isinstance(step.settings, Sharded):
            # The pool's rows, since a filter's are only those that it kept.
            shards = images[pool.name] / Folder.open(pool["out"]).finished_parts()[-1].rows
            seconds[name] = receipts[-1].seconds * shards / process_count(step, settings.processes)
        else:
            seconds[name] = busy_seconds(receipts)

    last = {step.command: step for step in done.values()}
    costs = {
        name: StageProjection(seconds[name] / 3600, sizes.get(name, 0))
        for name in steps
        if name in seconds
    }
    return Projection(
        keep_rate=keep_rate(last["filter"]) if "filter" in last else None,
        grid=_write_grid(last["sample"]["out"], settings.out) if "sample" in last else None,
        hours=sum(seconds.values()) / 3600,
        disk_bytes=sum(sizes.values()),
        stages=costs,
        not_projected=[name for name in steps if name not in costs],
    )


def _slice(sample: Step, count: int) -> Step:
    """At least two shards, so that the last is timed without the start-up of the first."""
    count = min(sample["count"], count)
    shard_size = min(sample["shard_size"] or count, (count + 1) // 2)
    assert isinstance(sample.settings, Sample)
    # The full job keeps the sampler that its pool starts with.
    started = started_values(sample.settings, ["sampler"])
    sampler = sample.settings.with_defaults(**started).with_sampler().sampler
    return _as_full_job(sample).changed(count=count, shard_size=shard_size, sampler=sampler)


def _as_full_job(step: Step) -> Step:
    """A slice would not be compiled. On a GPU the full job will be, at a very different speed."""
    on_gpu = choose_device(step["device"]).type == "cuda"
    return step.changed(compile=True) if on_gpu and step["compile"] is None else step


def _training_seconds(step: Step) -> float:
    """Timed in a scratch folder: the real run would keep the slice as its data."""
    assert isinstance(step.settings, Train)
    method = load_method(step["method"], step["option"] or {})
    data = open_real(step["real"])
    full, init = with_init(step.settings, data.dataset, None)
    full = with_classifier_defaults(full, data, method, epochs=ROBUST_EPOCHS, init=init.model)
    log.info(f"Timing {_TRAINING_STEPS} steps of {step.name}.")
    with TemporaryDirectory() as scratch, silenced():
        _as_full_job(step).changed(
            out=scratch,
            steps=_TRAINING_STEPS,
            validation_count=1,
            validate_every=10,
            checkpoint_every=_TRAINING_STEPS,
        ).run()
        (receipt,) = Folder.open(Path(scratch)).require_finished()
    return float(receipt.facts["seconds_per_step"] * full.steps)


def _write_grid(pool: Path, out: Path) -> str:
    path = out / "pilot.png"
    sheet = grid(Subset.whole(Reader([Dataset.open(pool)])).first(128).pixels, 16)
    scale = max(1, 1100 // sheet.width)
    sheet = sheet.resize((sheet.width * scale, sheet.height * scale), Image.Resampling.NEAREST)
    with files.replacing(path) as partial:
        sheet.save(partial, "PNG")
    return str(path)
