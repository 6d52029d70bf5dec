"""A model's noise levels, and which of them a sampler visits.

Levels are written as in Karras et al. 2022: a noisy image is x₀ + σ·noise, with x₀ in [-1, 1].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KARRAS_RHO = 7
# A cosine schedule reaches σ = 20,000, though nothing of the image is left above this.
_KARRAS_MAX_SIGMA = 80


class Level(NamedTuple):
    timestep: int
    sigma: float


def choose_levels(sigmas: NDArray[np.float64], steps: int, spacing: str) -> list[Level]:
    """`steps` distinct levels that the model was trained on, from the noisiest down."""
    last = len(sigmas) - 1
    ramp = np.linspace(1, 0, steps)
    if spacing == "karras":
        low, high = np.array([sigmas[0], min(sigmas[-1], _KARRAS_MAX_SIGMA)]) ** (1 / _KARRAS_RHO)
        wanted = np.interp((low + ramp * (high - low)) ** _KARRAS_RHO, sigmas, range(len(sigmas)))
        wanted[0] = last
    elif spacing == "quadratic":
        # Stop short of 0: a step from the last level but one would gain next to nothing.
        wanted = last * np.linspace(1, 0, steps + 1)[:-1] ** 2
    else:
        wanted = last * ramp

    # Rounding makes neighbours equal where they are dense, so push them apart.
    timesteps = np.rint(wanted).astype(int)[::-1]
    order = np.arange(steps)
    timesteps = np.minimum(np.maximum.accumulate(timesteps - order), last + 1 - steps) + order
    return [Level(int(timestep), float(sigmas[timestep])) for timestep in timesteps[::-1]]
