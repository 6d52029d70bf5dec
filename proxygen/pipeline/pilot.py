"""`proxygen run --pilot`: a slice of the job, and what the whole will cost on this machine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from proxygen.backend import choose_device
from proxygen.methods.choosing import choose_method
from proxygen.page.charts import grid
from proxygen.pipeline.processes import process_count
from proxygen.pipeline.sizes import keep_rate, planned_bytes, planned_images
from proxygen.pipeline.step import Step
from proxygen.settings.pipelines import Run
from proxygen.settings.training import Train
from proxygen.sources.opening import open_real
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder, busy_seconds
from proxygen.store.reader import Reader
from proxygen.store.space import gigabytes
from proxygen.store.splits import Subset
from proxygen.tables import table
from proxygen.training.planning import ROBUST_EPOCHS, with_classifier_defaults

_TRAINING_STEPS = 20


@dataclass(frozen=True)
class Projection:
    keep_rate: float | None
    grid: str | None  # a picture of some samples
    hours: float
    disk_bytes: int
    stages: dict[str, dict[str, float]]  # the projected hours and disk_bytes of each
    not_projected: list[str]

    def __str__(self) -> str:
        rows = [*self.stages.items(), ("all", {"hours": self.hours, "disk_bytes": self.disk_bytes})]
        cells = [
            [
                name,
                f"{row['hours']:,.3f}",
                gigabytes(row["disk_bytes"]) if row["disk_bytes"] else "",
            ]
            for name, row in rows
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
    rates, seconds, skipped = dict[str, float](), dict[str, float](), list[str]()
    for name, step in steps.items():
        if step.command in ("evaluate", "certify", "assess") or set(step.needs) & {
            *skipped,
            *rates,
        }:
            skipped.append(name)
        elif step.command == "train":
            rates[name] = _training_seconds(step)
        elif step.command == "sample":
            # Two shards, so that the second is timed without the start-up of the first.
            count = min(step["count"], settings.pilot_count)
            size = min(step["shard_size"] or count, (count + 1) // 2)
            perform(_as_full_job(step).changed(count=count, shard_size=size))
        elif step.command != "import" or step.needs:
            perform(step)

    images = planned_images(steps)
    for name, step in steps.items():
        if name not in skipped and name not in rates:
            receipts = Folder.open(step["out"]).finished_parts()
            sample = step if step.command == "sample" else step.upstream(steps, "sample")
            seconds[name] = busy_seconds(receipts)
            if sample and step.command in ("sample", "label", "filter"):
                # A filter's rows are those it kept, so count the pool's.
                rows = Folder.open(sample["out"]).finished_parts()[-1].rows
                rates[name] = receipts[-1].seconds / rows * images[sample.name]
    seconds |= {
        name: each / process_count(steps[name], settings.processes) for name, each in rates.items()
    }

    sizes = planned_bytes(steps)
    filters = [
        step for step in steps.values() if step.command == "filter" and step.name not in skipped
    ]
    pools = [
        step for step in steps.values() if step.command == "sample" and step.name not in skipped
    ]
    return Projection(
        keep_rate(filters[0]) if filters else None,
        _write_grid(pools[0]["out"], settings.out / "pilot.png") if pools else None,
        sum(seconds.values()) / 3600,
        sum(sizes.values()),
        {
            name: {"hours": seconds[name] / 3600, "disk_bytes": sizes.get(name, 0)}
            for name in steps
            if name in seconds
        },
        skipped,
    )


def _as_full_job(step: Step) -> Step:
    """A slice would not be compiled, and the full job on a GPU will be."""
    on_gpu = choose_device(step["device"]).type == "cuda"
    return step.changed(compile=True) if on_gpu and step["compile"] is None else step


def _training_seconds(step: Step) -> float:
    """Timed in a scratch folder: the real run would keep the slice as its data."""
    assert isinstance(step.settings, Train)
    method = choose_method(step["method"], step["option"] or {})
    full = with_classifier_defaults(
        step.settings, open_real(step["real"]), method, epochs=ROBUST_EPOCHS
    )
    with TemporaryDirectory() as scratch:
        _as_full_job(step).changed(
            out=scratch,
            steps=_TRAINING_STEPS,
            validation_count=1,
            validate_every=10,
            checkpoint_every=_TRAINING_STEPS,
        ).run()
        (receipt,) = Folder.open(Path(scratch)).require_finished()
    return float(receipt.facts["seconds_per_step"] * full.steps)


def _write_grid(pool: Path, path: Path) -> str:
    sheet = grid(Subset.whole(Reader([Dataset.open(pool)])).first(128).pixels, 16)
    scale = max(1, 1100 // sheet.width)
    sheet.resize((sheet.width * scale, sheet.height * scale), Image.Resampling.NEAREST).save(path)
    return str(path)
