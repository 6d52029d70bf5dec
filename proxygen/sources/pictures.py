"""Splits made of encoded images, whether those lie in folders, tar files or Parquet."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.sources.pixels import Unreadable, decode, measure
from proxygen.sources.source import Piece, Sizing, Split
from proxygen.store.classes import Classes
from proxygen.store.records import Bytes, Images, Shape

Label = str | int

_PIECE_IMAGES = 128
_FAULTS_SHOWN = 10
# Below this, decoding is mostly Python and threads only contend.
_PIXELS_WORTH_THREADS = 128 * 128


class Picture(NamedTuple):
    name: str
    content: Path | bytes
    label: Label | None  # a class's name, or its number


Pictures = Callable[[], Iterable[Picture]]


@dataclass
class _Survey:
    shapes: Counter[Shape] = field(default_factory=Counter)
    labels: dict[Label | None, str] = field(default_factory=dict)  # each with an image that has it

    @property
    def labelled(self) -> bool:
        return None not in self.labels


def picture_splits(
    splits: Mapping[str, Pictures], sizing: Sizing, names: Sequence[str] | None = None
) -> dict[str, Split]:
    """Survey every header, so that all splits get one shape and one list of classes.

    `names` are those of numbered classes, where the source states them.
    """
    surveys = {split: _survey(pictures()) for split, pictures in splits.items()}
    shapes = sum((survey.shapes for survey in surveys.values()), Counter[Shape]())
    sizes = Counter[tuple[int, int]]()
    for each, count in shapes.items():
        sizes[each.height, each.width] += count
    shape = sizing.choose(max(each.channels for each in shapes), sizes)
    if not sizing.size and set(sizes) != {shape[1:]}:
        log.info(f"Resizing the images to {shape}. `proxygen import --size` chooses another size.")

    classes = _classes(surveys, names)
    large = max(height * width for height, width in sizes) > _PIXELS_WORTH_THREADS
    return {
        split: Split(
            survey.shapes.total(),
            shape,
            classes if survey.labelled else None,
            partial(_stream, splits[split], shape, classes, large),
        )
        for split, survey in surveys.items()
    }


def _survey(pictures: Iterable[Picture]) -> _Survey:
    survey, faults = _Survey(), []
    for picture in pictures:
        survey.labels.setdefault(picture.label, picture.name)
        try:
            survey.shapes[measure(picture.content)] += 1
        except Unreadable as fault:
            faults.append(f"{picture.name}: {fault}")
            if len(faults) == _FAULTS_SHOWN:
                break
    if faults:
        raise _unreadable(faults)
    if not survey.shapes:
        raise Refused("The source, or one of its splits, holds no images.")
    if None in survey.labels and len(survey.labels) > 1:
        raise Refused(f"{survey.labels[None]} has no class, unlike other images. Give it one.")
    return survey


def _unreadable(faults: list[str]) -> Refused:
    return Refused("\n  ".join(["Cannot read these images. Replace or remove them.", *faults]))


def _classes(surveys: dict[str, _Survey], names: Sequence[str] | None) -> Classes | None:
    examples = {
        label: example
        for survey in surveys.values()
        for label, example in survey.labels.items()
        if label is not None
    }
    if not examples:
        return None
    if all(isinstance(label, int) for label in examples):
        numbers = list(map(int, examples))
        return Classes.numbered(min(numbers), max(numbers), names, owner="The source")

    trained = surveys["train"].labels if "train" in surveys else examples
    for label, example in examples.items():
        if label not in trained:
            raise Refused(f"{example} is of class {label!r}, which the training split lacks.")
    titles = sorted(map(str, examples))
    return Classes.named(sorted(titles, key=int) if all(map(str.isdecimal, titles)) else titles)


def _stream(
    pictures: Pictures, shape: Shape, classes: Classes | None, threads: bool, start: int
) -> Iterator[Piece]:
    number_of = {name: number for number, name in enumerate(classes.titles if classes else [])}

    def pixels(picture: Picture) -> Bytes:
        try:
            return decode(picture.content, shape)
        except Unreadable as fault:
            raise _unreadable([f"{picture.name}: {fault}"]) from None

    remaining = islice(pictures(), start, None)
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        while piece := list(islice(remaining, _PIECE_IMAGES)):
            decoded = np.stack(list(pool.map(pixels, piece) if threads else map(pixels, piece)))
            labels = [
                number_of[label] if isinstance(label, str) else label for _, _, label in piece
            ]
            images = Images(decoded, None if None in labels else np.array(labels))
            yield Piece(images, [picture.name for picture in piece])
