"""Uncertainty of measured shares."""

import math

_Z = 1.959964


def wilson(hits: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})"
