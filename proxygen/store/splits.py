"""Fixed, stratified splits of real data, and the stateless shuffle behind them.

Splits depend on the data alone, never on a seed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from proxygen.errors import Refused
from proxygen.store import files
from proxygen.store.dataset import Dataset, default_shard_size
from proxygen.store.ledger import HELD_OUT, LEARNT, VALIDATED, Ledger
from proxygen.store.marks import marks_of
from proxygen.store.reader import Reader
from proxygen.store.records import Images, Integers

_TEST_SHARE, _MAX_TEST = 0.2, 10_000
_VALIDATION_SHARE, _MAX_VALIDATION = 0.1, 1_000
_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


class Subset:
    """A reader's images at `positions`, or with `others` at all the other positions."""

    def __init__(self, reader: Reader, positions: Integers, *, others: bool = False) -> None:
        self.reader, self._others = reader, others
        # For `others`: how many of them come before each position that is left out.
        self._positions = np.sort(positions) - np.arange(len(positions)) if others else positions

    @classmethod
    def whole(cls, reader: Reader) -> "Subset":
        return cls(reader, np.empty(0, np.int64), others=True)

    @classmethod
    def at_random(cls, reader: Reader, positions: Integers) -> "Subset":
        """In a fixed shuffled order, so that its first images stand for all."""
        return cls(reader, positions[shuffled(np.arange(len(positions)), len(positions), key=0)])

    def where(self, kept: NDArray[np.bool_]) -> "Subset":
        return Subset(self.reader, self.all_positions()[kept])

    def all_positions(self) -> Integers:
        return self.positions(np.arange(len(self)))

    def __len__(self) -> int:
        return len(self.reader) - len(self._positions) if self._others else len(self._positions)

    def positions(self, rows: Integers) -> Integers:
        if self._others:
            return rows + np.searchsorted(self._positions, rows, side="right")
        return self._positions[rows]

    def read(self, rows: Integers) -> Images:
        return self.reader.read(self.positions(rows))

    def labels(self) -> np.ndarray:
        """Every image's, in a byte or two each."""
        assert self.reader.classes
        small = np.min_scalar_type(self.reader.classes.count)
        every = np.concatenate([piece.astype(small) for piece in self.reader.labels()])
        if self._others:
            return np.delete(every, self._positions + np.arange(len(self._positions)))
        return every[self._positions]

    def first(self, count: int) -> Images:
        return self.read(np.arange(min(count, len(self))))

    def drawn(self, count: int, *, key: int) -> Images:
        """Up to `count` different images, chosen at random."""
        return self.read(shuffled(np.arange(min(count, len(self))), len(self), key=key))

    def pieces(self) -> Iterator[Images]:
        """Every image in order, a few megabytes at a time."""
        size = default_shard_size(self.reader.shape) // 4 + 1
        for start in range(0, len(self), size):
            yield self.read(np.arange(start, min(start + size, len(self))))


@dataclass(frozen=True)
class RealData:
    """Training, validation and test images. What the source does not set aside is held out here."""

    dataset: Dataset
    validation_dataset: Dataset | None = None
    test_dataset: Dataset | None = None  # `dataset` itself, for no test images at all

    @cached_property
    def _reader(self) -> Reader:
        return Reader([self.dataset])

    @cached_property
    def _held_out(self) -> tuple[Integers, Integers]:
        """The positions of validation and of test images in the training dataset."""
        total = len(self.dataset)
        if self.dataset.classes is None:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        test = 0 if self.test_dataset else min(_MAX_TEST, round(total * _TEST_SHARE))
        validation = min(_MAX_VALIDATION, max(1, round((total - test) * _VALIDATION_SHARE)))
        sizes = [test, 0 if self.validation_dataset else validation]
        chosen = stratified(self._reader.labels, self.dataset.classes.count, sizes)
        return chosen[1], chosen[0]

    @cached_property
    def train(self) -> Subset:
        return Subset(self._reader, np.concatenate(self._held_out), others=True)

    @cached_property
    def validation(self) -> Subset:
        """In shuffled order, so that its first images stand for all."""
        if not self.validation_dataset:
            return self._enough(Subset(self._reader, self._held_out[0]), "validation")
        total = len(self.validation_dataset)
        positions = shuffled(np.arange(min(total, _MAX_VALIDATION)), total, key=0)
        return Subset(Reader([self.validation_dataset], like=self.dataset), positions)

    @cached_property
    def test(self) -> Subset:
        if self.test_dataset:
            return Subset.whole(Reader([self.test_dataset], like=self.dataset))
        return self._enough(Subset(self._reader, self._held_out[1]), "testing")

    @property
    def has_test(self) -> bool:
        if self.test_dataset:
            return self.test_dataset is not self.dataset
        return len(self._held_out[1]) > 0

    def as_ledger(self) -> Ledger:
        """That of a model which trained on these splits as they are."""
        ledger = Ledger().adding(LEARNT, marks_of(self.train.pieces()))
        if self.dataset.classes:
            ledger = ledger.adding(VALIDATED, marks_of(self.validation.pieces()))
        return ledger.adding(HELD_OUT, marks_of(self.test.pieces() if self.has_test else []))

    @property
    def datasets(self) -> list[Dataset]:
        return list(filter(None, [self.dataset, self.validation_dataset, self.test_dataset]))

    @property
    def digest(self) -> str:
        """Stands for the training and validation images."""
        validation = self.validation_dataset and self.validation_dataset.digest
        return files.digest([self.dataset.digest, validation, bool(self.test_dataset)])

    def _enough(self, subset: Subset, purpose: str) -> Subset:
        self.dataset.require_classes()
        if not len(subset):
            raise Refused(f"{self.dataset.name} has too few images to hold any out for {purpose}.")
        return subset


def copies(wanted: Iterable[Images], among: Subset) -> list[int]:
    """The rows of the `wanted` images whose exact pixels are also in `among`."""

    def hashes(piece: Images) -> Integers:
        return np.array([hash(image.tobytes()) for image in piece.pixels])

    wanted_hashes = np.concatenate(list(map(hashes, wanted)))
    seen = np.zeros(len(wanted_hashes), bool)
    for piece in among.pieces():
        seen |= np.isin(wanted_hashes, hashes(piece))
    return np.flatnonzero(seen).tolist()


def stratified(
    labels: Callable[[], Iterable[Integers]], classes: int, sizes: list[int]
) -> list[Integers]:
    """Disjoint sets of positions, shuffled, each with the classes in proportion.

    `labels` gives all labels in pieces and is read twice. Every class keeps an image outside the
    sets, so they can come out smaller than `sizes`.
    """
    counts = np.zeros(classes, np.int64)
    for piece in labels():
        counts += np.bincount(piece, minlength=classes)

    # Number the images class by class, and choose among those numbers.
    class_starts = np.cumsum(counts) - counts
    taken = np.zeros(classes, np.int64)
    choices = []
    for size in sizes:
        shares = np.diff(np.cumsum(counts) * size // counts.sum(), prepend=0)
        quotas = np.minimum(shares, np.maximum(counts - taken - 1, 0))
        ranks = [
            start + shuffled(np.arange(first, first + quota), int(count), key=label)
            for label, (start, first, quota, count) in enumerate(
                zip(class_starts, taken, quotas, counts, strict=True)
            )
        ]
        choices.append(np.concatenate(ranks))
        taken += quotas

    found: list[list[Integers]] = [[] for _ in sizes]
    position, seen = 0, class_starts.copy()
    for piece in labels():
        order = np.argsort(piece, kind="stable")
        present = np.bincount(piece, minlength=classes)
        numbers = np.arange(len(piece)) + (seen - np.cumsum(present) + present)[piece[order]]
        for positions, choice in zip(found, choices, strict=True):
            positions.append(position + np.sort(order[np.isin(numbers, choice)]))
        position, seen = position + len(piece), seen + present
    chosen = [np.concatenate(positions) for positions in found]
    return [each[shuffled(np.arange(len(each)), len(each), key=0)] for each in chosen]


def shuffled(places: NDArray[np.int64], size: int, *, key: int) -> NDArray[np.int64]:
    """What stands at `places` when range(size) is shuffled by `key`.

    It is computed, not stored, so its size costs no memory.
    A Feistel network permutes the next power of two, and repeats on what lands out of range.
    """
    bits = max(2, int(size - 1).bit_length())
    round_keys = _mix(np.array([(key + _GOLDEN * (n + 1)) % 2**64 for n in range(_ROUNDS)], "u8"))
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], bits, round_keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], bits: int, round_keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> right_bits, values & (2**right_bits - 1)
    for round_key in round_keys:
        left, right = right, left ^ (_mix(right + round_key) >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return (left << right_bits) | right


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The multiply and shift steps of SplitMix64."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    return (values ^ (values >> 27)) * 0x94D049BB133111EB
