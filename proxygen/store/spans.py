"""Plans in which each part covers a span of image numbers."""

from itertools import pairwise

import numpy as np

from proxygen.store.folder import Folder
from proxygen.store.records import Integers


def plan_spans(count: int, shard_size: int, earlier: Folder | None = None) -> list[str]:
    """Cut the numbers below `count` into shards, without changing any that `earlier` finished."""
    finished = earlier.finished_parts() if earlier else []
    keep = earlier.plan[: finished[-1].index + 1] if earlier and finished else []
    # A folder of another stage has no spans, and is refused when it is claimed.
    start = _bounds(keep[-1])[1] if keep and ":" in keep[-1] else 0
    if start >= count:
        return keep
    cuts = range((start // shard_size + 1) * shard_size, count, shard_size)
    return [*keep, *(f"{first}:{stop}" for first, stop in pairwise([start, *cuts, count]))]


def span(folder: Folder, index: int) -> Integers:
    return np.arange(*_bounds(folder.plan[index]))


def span_size(folder: Folder, index: int) -> int:
    return len(range(*_bounds(folder.plan[index])))


def _bounds(entry: str) -> tuple[int, int]:
    first, stop = entry.split(":")
    return int(first), int(stop)
