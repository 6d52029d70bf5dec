"""Uncertainty of measured figures."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

Z = 1.959964


def wilson(hits: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    centre = (hits + Z**2 / 2) / (count + Z**2)
    radius = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4) / (count + Z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def chance_of_at_least(hits: ArrayLike, trials: ArrayLike, share: float) -> Any:
    """The binomial's upper tail. `scipy.stats` has it too, but takes over a second to load."""
    return scipy.special.bdtrc(np.asarray(hits) - 1, trials, share)


def with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})"


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]  # 95%
    count: int  # the images behind it
    floor: float | None = None  # what real images score against other real ones

    @classmethod
    def of_share(cls, hits: int, count: int, floor: float | None = None) -> Self:
        return cls(hits / count, wilson(hits, count), count, floor)

    @classmethod
    def with_error(cls, value: float, error: float, count: int, floor: float | None = None) -> Self:
        """From a standard error."""
        value, radius = float(value), Z * float(error)
        return cls(value, (value - radius, value + radius), count, floor)

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> Self:
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
        return cls.with_error(statistics.fmean(values), error, len(values))

    def minus(self, other: Self) -> Self:
        """The difference from an independent estimate."""
        radii = [(each.interval[1] - each.interval[0]) / 2 for each in (self, other)]
        count = min(self.count, other.count)
        return self.with_error(self.value - other.value, math.hypot(*radii) / Z, count)
