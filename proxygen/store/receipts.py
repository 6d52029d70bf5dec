"""A part is one unit of a stage's work, usually a shard. Its receipt says that it is finished."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from proxygen.store import files


def part_name(index: int) -> str:
    return f"{index:06d}"


@dataclass(frozen=True)
class Part:
    """One unit of work, usually a shard, ready to be published."""

    contents: Mapping[str, files.Content]
    rows: int
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Receipt:
    index: int
    made_from: str  # a digest of the folder's fingerprint and of this part's entry in its plan
    rows: int
    files: dict[str, dict[str, Any]]  # name: bytes and sha256
    facts: dict[str, Any]
    seconds: float
    finished_at: float

    @property
    def digest(self) -> str:
        """Stands for the part's contents."""
        return files.digest(self.files)


def busy_seconds(receipts: Sequence[Receipt]) -> float:
    """The time in which some worker was at these parts: overlaps count once, and pauses not."""
    total, reached = 0.0, 0.0
    for start, end in sorted(
        (each.finished_at - each.seconds, each.finished_at) for each in receipts
    ):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total
