"""The filter's rule: which images are kept, under which label, and why the others are not."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from proxygen.labelling.scores import Scores
from proxygen.store.receipts import Receipt
from proxygen.store.records import Integers

# An image gets the first of these that applies to it.
REASONS = ("disagreement", "low_confidence", "copy", "low_realism", "over_quota")
KEPT = -1

_NUMBER_BITS = 32
_DIGIT_BITS = 8


class Verdicts(NamedTuple):
    labels: Integers
    reasons: Integers  # an index into REASONS, or KEPT
    ranks: NDArray[np.uint64]  # higher is better, and no two images share one


@dataclass(frozen=True)
class FilterRule:
    min_confidence: float
    confident: str
    agreement: bool
    drop_copies: bool = False
    min_realism: float = 0.0
    rank: str = "confidence"
    cutoffs: tuple[int, ...] | None = None  # for each class, the lowest rank that is kept
    floors: tuple[int, ...] | None = None  # and the lowest that the classifiers cannot drop

    def judge(self, scores: Scores) -> Verdicts:
        surest = scores.confidences.argmax(axis=1)[:, None]
        voted = np.take_along_axis(scores.predictions, surest, axis=1)[:, 0]
        labels = voted if scores.given is None else scores.given
        agreed = (scores.predictions == labels[:, None]).all(axis=1) | (not self.agreement)
        reduce = np.max if self.confident == "any" else np.min
        # Confidence in another class is none in this one.
        confidences = scores.confidences * (scores.predictions == labels[:, None])
        sure = reduce(confidences, axis=1) >= np.float32(self.min_confidence)

        copied = scores.novelty < 1 if self.drop_copies and scores.novelty is not None else False
        unrealistic = False if scores.realism is None else scores.realism < self.min_realism

        merit = confidences.mean(axis=1)
        if self.rank == "realism" and scores.realism is not None:
            merit = scores.realism
        # Positive floats sort as their bits do. Of equals, the lower number wins.
        ranks = merit.view(np.uint32).astype(np.uint64) << _NUMBER_BITS
        ranks |= (2**_NUMBER_BITS - 1 - scores.numbers).astype(np.uint64)
        cutoffs = np.array(self.cutoffs, np.uint64)[labels] if self.cutoffs else 0
        if self.floors:
            spared = ranks >= np.array(self.floors, np.uint64)[labels]
            agreed, sure = agreed | spared, sure | spared
        faults = np.broadcast_arrays(~agreed, ~sure, copied, unrealistic, ranks < cutoffs)
        reasons = np.select(faults, range(len(REASONS)), KEPT)
        return Verdicts(labels, reasons, ranks)

    def with_floor(
        self, share: float, classes: int, shards: Callable[[], Iterable[Scores]]
    ) -> "FilterRule":
        """The rule that also keeps the best `share` of each class, whatever the votes."""
        lenient = replace(self, agreement=False, min_confidence=0)
        candidates = Tally.of(map(lenient.judge, shards()), classes).kept_by_class
        quotas = np.ceil(share * candidates).astype(np.int64)
        return replace(self, floors=lenient.with_quota(quotas, classes, shards).cutoffs)

    def with_quota(
        self, quota: int | Integers, classes: int, shards: Callable[[], Iterable[Scores]]
    ) -> "FilterRule":
        """The rule that keeps only each class's `quota` best images.

        Each pass over the shards fixes one more digit of the cutoffs, so memory stays flat.
        """
        cutoffs, wanted = np.zeros(classes, np.uint64), np.full(classes, quota)
        base, each = 2**_DIGIT_BITS, np.arange(classes)
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            counts = np.zeros(classes * base, np.int64)
            for scores in shards():
                labels, reasons, ranks = self.judge(scores)
                digits = (ranks >> shift) - (cutoffs[labels] >> shift)
                tied = (reasons == KEPT) & (digits < base)
                cells = labels[tied] * base + digits[tied].astype(np.int64)
                counts += np.bincount(cells, minlength=len(counts))
            at_least = counts.reshape(classes, base)[:, ::-1].cumsum(axis=1)[:, ::-1]
            digit = np.maximum((at_least >= wanted[:, None]).sum(axis=1) - 1, 0)
            wanted -= at_least[each, digit] - counts[each * base + digit]
            cutoffs |= digit.astype(np.uint64) << shift
        return replace(self, cutoffs=tuple(cutoffs.tolist()))


@dataclass(frozen=True)
class Tally:
    """How many images of each class are kept, and how many are dropped for each reason."""

    counts: Integers  # a column for each class; a row for the kept, then one for each reason

    @classmethod
    def of(cls, shards: Iterable[Verdicts], classes: int) -> Self:
        counts = np.zeros((1 + len(REASONS)) * classes, np.int64)
        for labels, reasons, _ in shards:
            counts += np.bincount((reasons - KEPT) * classes + labels, minlength=len(counts))
        return cls(counts.reshape(-1, classes))

    @classmethod
    def recorded(cls, receipts: Iterable[Receipt], classes: int) -> Self:
        """The sum of what a filter's shards recorded with `to_facts`."""
        return cls(sum((each.facts["counts"] for each in receipts), cls.of([], classes).counts))

    def to_facts(self) -> dict[str, Any]:
        return {"counts": self.counts.tolist()}

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def kept_by_class(self) -> Integers:
        return np.asarray(self.counts[0])

    @property
    def kept(self) -> int:
        return int(self.kept_by_class.sum())

    @property
    def dropped(self) -> dict[str, int]:
        return dict(zip(REASONS, self.counts[1:].sum(axis=1).tolist(), strict=True))
