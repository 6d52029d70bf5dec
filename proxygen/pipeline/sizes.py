"""The disk that a pipeline's shards will take."""

from pathlib import Path

from proxygen.labelling.rule import Tally
from proxygen.pipeline.step import Step
from proxygen.store.dataset import Dataset
from proxygen.store.files import require_space
from proxygen.store.folder import Folder
from proxygen.store.records import Layout, Shape

# Until a filter has run. It is low, so that a job which would fit is seldom refused.
_ASSUMED_KEEP_RATE = 0.5


def keep_rate(step: Step) -> float | None:
    folder = Folder.find(step["out"])
    if folder is None:
        return None
    kept = Dataset.so_far(folder)
    tally = Tally.recorded(kept.shards, kept.require_classes().count)
    return tally.kept / tally.total if tally.total else None


def planned_images(steps: dict[str, Step]) -> dict[str, int]:
    """The images that each `sample` will draw and each `filter` after it will keep."""
    counts = {name: step["count"] for name, step in steps.items() if step.command == "sample"}
    for name, step in steps.items():
        if step.command == "filter" and (sample := step.upstream(steps, "sample")):
            rate = keep_rate(step)
            if step.kept:
                counts[sample.name] = max(counts[sample.name], round(step.kept / (rate or 1)))
            # A quota makes the rate so far no guide.
            share = 0 if step["per_class"] else rate or _ASSUMED_KEEP_RATE
            counts[name] = max(step.kept or 0, round(counts[sample.name] * share))
    return counts


def planned_bytes(steps: dict[str, Step]) -> dict[str, int]:
    """Nothing is known until some stage has recorded the images' shape."""
    folders = [
        Folder.find(step["out"] / split) for step in steps.values() for split in ("", "train")
    ]
    shapes = [
        Shape(*folder.facts["shape"]) for folder in folders if folder and "shape" in folder.facts
    ]
    if not shapes:
        return {}
    return {
        name: count * Layout(shapes[-1], labelled=steps[name].command == "filter").stride
        for name, count in planned_images(steps).items()
    }


def require_disk(steps: dict[str, Step], out: Path) -> None:
    require_space(out, sum(planned_bytes(steps).values()))
