"""Certified L2 radii by randomised smoothing (Cohen et al. 2019)."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from proxygen.backend import Network
from proxygen.batching import Batcher
from proxygen.noise import derive_seed

ABSTAINED = -1
_DRAWS_TO_CHOOSE = 100


@dataclass(frozen=True)
class Smoothed:
    """The classifier that gives the network's likeliest class under Gaussian noise."""

    network: Network
    batcher: Batcher
    classes: int
    sigma: float

    def certify(self, image: Tensor, *, seed: int, draws: int, alpha: float) -> tuple[int, float]:
        """The class and the radius within which it holds, except with probability `alpha`."""
        generator = torch.Generator(image.device).manual_seed(derive_seed(seed, "certify"))
        chosen = int(self._votes(image, _DRAWS_TO_CHOOSE, generator).argmax())
        # Fresh draws: those that chose the class would bias the bound upwards.
        hits = int(self._votes(image, draws, generator)[chosen])
        lower_bound = (
            stats.beta.ppf(alpha, hits, draws - hits + 1) if hits else 0
        )  # Clopper–Pearson
        if lower_bound < 0.5:
            return ABSTAINED, 0.0
        return chosen, self.sigma * float(stats.norm.ppf(lower_bound))

    @torch.no_grad()
    def _votes(self, image: Tensor, draws: int, generator: torch.Generator) -> np.ndarray:
        predictions = self.batcher.collect(
            partial(self._predict, image, generator), np.arange(draws)
        )
        return np.bincount(predictions, minlength=self.classes)

    def _predict(self, image: Tensor, generator: torch.Generator, batch: np.ndarray) -> Tensor:
        noise = torch.randn(len(batch), *image.shape, generator=generator, device=image.device)
        return self.network(image + self.sigma * noise).argmax(dim=1)
