"""Plans in which each part covers a span of image numbers."""

from itertools import pairwise

import numpy as np

from proxygen.store.folder import Folder
from proxygen.store.records import Integers


def plan_spans(count: int, shard_size: int, earlier: Folder | None = None) -> list[str]:
    """Cut the numbers below `count` into shards, without changing any that `earlier` wrote."""
    keep = []
    # Damaged shards count too, so that each is replaced by its like.
    if earlier and all(":" in entry for entry in earlier.plan):
        begun = [
            int(path.stem)
            for path in earlier.path.glob("[0-9]" * 6 + ".*")
            if path.stem.isdecimal()
        ]
        keep = earlier.plan[: max(begun, default=-1) + 1]
    start = planned_count(keep)
    if start >= count:
        return keep
    cuts = range((start // shard_size + 1) * shard_size, count, shard_size)
    return [*keep, *(f"{first}:{stop}" for first, stop in pairwise([start, *cuts, count]))]


def planned_count(plan: list[str]) -> int:
    return _bounds(plan[-1])[1] if plan else 0


def span(folder: Folder, index: int) -> Integers:
    return np.arange(*_bounds(folder.plan[index]))


def span_size(folder: Folder, index: int) -> int:
    return len(range(*_bounds(folder.plan[index])))


def _bounds(entry: str) -> tuple[int, int]:
    first, stop = entry.split(":")
    return int(first), int(stop)
