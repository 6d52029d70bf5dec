"""What every reader gives, and the conventions for naming splits and ordering files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from proxygen.errors import Refused
from proxygen.store.classes import Classes
from proxygen.store.records import Images, Shape

# The only split of a source that has none.
WHOLE = ""

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
_SIDE_FOR_MIXED_SIZES = 64


class Piece(NamedTuple):
    images: Images
    origins: Sequence[str] | None = None  # each image's file name or key, if it has one


@dataclass(frozen=True)
class Split:
    count: int
    shape: Shape
    classes: Classes | None
    stream: Callable[[int], Iterator[Piece]]  # the images from a position on


@dataclass(frozen=True)
class Sizing:
    size: int | None = None
    max_size: int = 256

    def choose(self, channels: int, sizes: dict[tuple[int, int], int]) -> Shape:
        """The stored shape, given how many images have each height and width."""
        if self.size:
            return Shape(channels, self.size, self.size)
        if len(sizes) == 1 and max(only := next(iter(sizes))) <= self.max_size:
            return Shape(channels, *only)
        typical = round(sum(min(size) * n for size, n in sizes.items()) / sum(sizes.values()))
        # A multiple of 8 can be halved as often as the networks do.
        side = min(max(8, typical // 8 * 8), _SIDE_FOR_MIXED_SIZES, self.max_size)
        return Shape(channels, side, side)


@dataclass(frozen=True)
class Source:
    """`files` is cheap and identifies the data; `splits` may read all of it."""

    root: Path
    files: Callable[[], Iterable[Path]]
    splits: Callable[[Sizing], dict[str, Split]]
    identity: str = ""  # for data that is known by a name or a digest, not by its files


def split_named(word: str) -> str | None:
    return _SPLIT_WORDS.get(word.strip().lower())


def group_by_split(root: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Sort data files by the split in their path, as in `train-0001.tar` or `test/0.parquet`."""
    groups: dict[str, list[Path]] = {}
    for path in sorted(paths, key=_natural_order):
        words = re.findall("[a-z]+", str(path.relative_to(root)).lower())
        groups.setdefault(next(filter(None, map(split_named, words)), WHOLE), []).append(path)
    if len(groups) == 1:
        return {WHOLE: groups.popitem()[1]}
    if WHOLE in groups:
        raise Refused(
            f"{groups[WHOLE][0]} is not named for a split, unlike other files in {root}. "
            "Put train, validation or test in its name, or move it away."
        )
    return groups


def _natural_order(path: Path) -> list[str]:
    """Puts part2 before part10."""
    return [run.zfill(20) if run.isdigit() else run for run in re.split(r"(\d+)", str(path))]


def is_litter(name: str) -> bool:
    """Whether a file or folder was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def walk(root: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file under `root` but litter, through links too, in no particular order."""
    if root.resolve() in ancestors:
        raise Refused(f"{root} links to a folder that contains it. Remove the link.")
    with os.scandir(root) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                yield from walk(root / entry.name, (*ancestors, root.resolve()))
            else:
                yield root / entry.name
