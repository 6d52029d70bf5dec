"""How many images a pipeline will draw and keep, and the disk that their shards need."""

import math
from collections.abc import Mapping
from pathlib import Path

from proxygen.labelling.rule import Tally
from proxygen.pipeline.steps import Step
from proxygen.store.dataset import Dataset
from proxygen.store.files import require_space
from proxygen.store.folder import Folder
from proxygen.store.records import Layout, Shape

# Until a filter has run. It is low, so that a job which would fit is seldom refused.
_ASSUMED_KEEP_RATE = 0.5


def keep_rate(step: Step) -> float | None:
    folder = Folder.find(step["out"])
    tally = folder and tally_so_far(folder)
    return tally.kept / tally.total if tally and tally.total else None


def tally_so_far(folder: Folder) -> Tally:
    kept = Dataset.so_far(folder)
    return Tally.recorded(kept.shards, kept.require_classes().count)


def draws_needed(sample: Step, steps: Mapping[str, Step], keep_rates: Mapping[str, float]) -> int:
    """For every filter after `sample` to keep as many images as it asks for."""
    filters = [it for it in steps.values() if it.upstream(steps, "sample") is sample]
    return max((math.ceil(it.kept / keep_rates[it.name]) for it in filters if it.kept), default=0)


def planned_images(steps: dict[str, Step]) -> dict[str, int]:
    """The images that each `sample` will draw and each `filter` after it will keep."""
    rates = {name: keep_rate(step) for name, step in steps.items() if step.command == "filter"}
    at_best = {name: rate or 1 for name, rate in rates.items()}
    counts = {
        name: max(step["count"], draws_needed(step, steps, at_best))
        for name, step in steps.items()
        if step.command == "sample"
    }
    for name, rate in rates.items():
        if sample := steps[name].upstream(steps, "sample"):
            # A quota makes the rate so far no guide.
            share = 0 if steps[name]["per_class"] else rate or _ASSUMED_KEEP_RATE
            counts[name] = max(steps[name].kept or 0, round(counts[sample.name] * share))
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
