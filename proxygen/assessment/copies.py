"""Nearest real images, and which synthetic ones are so near as to be copies."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from proxygen.backend import Backend, measuring
from proxygen.errors import Refused
from proxygen.store.dataset import Dataset
from proxygen.store.reader import Reader
from proxygen.store.records import Bytes, Integers
from proxygen.store.splits import RealData, Subset

_CALIBRATION_IMAGES = 1000
# A copy is under half as far from a real image as all but 5% of real images are from each other.
_PERCENTILE, _SHARE = 5, 0.5
_QUERIES_AT_ONCE = 2048


def nearest(
    pixels: Bytes, among: Subset, backend: Backend, *, skip_equal: bool = False
) -> tuple[NDArray[np.float32], Integers]:
    """Each image's L2 distance to the nearest in `among`, mirrored or not, and that one's row."""

    def points(images: Bytes) -> Tensor:
        # Centred, so that float32 loses less in the squares.
        return backend.images(images) - 0.5

    best = torch.full([len(pixels)], torch.inf, device=backend.device)
    rows, start = torch.zeros_like(best, dtype=torch.long), 0
    with measuring():
        for piece, _ in among.pieces():
            candidates = points(piece).flatten(1)
            for first in range(0, len(pixels), _QUERIES_AT_ONCE):
                part = slice(first, first + _QUERIES_AT_ONCE)
                queries = points(pixels[part])
                distances = torch.minimum(
                    *(
                        torch.cdist(each.flatten(1), candidates)
                        for each in (queries, queries.flip(3))
                    )
                )
                if skip_equal:
                    # Rounding leaves equal images about this far apart.
                    distances[distances < 2e-3 * queries[0].numel() ** 0.5] = torch.inf
                distance, row = distances.min(dim=1)
                rows[part] = (start + row).where(distance < best[part], rows[part])
                best[part] = torch.minimum(best[part], distance)
            start += len(piece)
    return best.cpu().numpy(), rows.cpu().numpy()


class CopyDetector:
    def __init__(self, real: RealData, images: Dataset, backend: Backend) -> None:
        if images.shape != real.dataset.shape:
            raise Refused(
                f"{images.name} is {images.shape}, but {real.dataset.name} is {real.dataset.shape}."
            )
        self._real, self._backend = real, backend
        # Each training image against all that differ from it.
        pixels, _ = real.train.drawn(_CALIBRATION_IMAGES, key=0)
        spacings, _ = nearest(pixels, real.train, backend, skip_equal=True)
        spacings = spacings[np.isfinite(spacings)]
        one_level = pixels[0].size ** 0.5 / 255
        typical = float(np.percentile(spacings, _PERCENTILE)) if len(spacings) else 0
        self.threshold = max(one_level, _SHARE * typical)
        self.real_rate = float(np.sum(spacings < self.threshold) / len(pixels))

    def novelty_against(self, pixels: Bytes, among: Subset) -> NDArray[np.float32]:
        """Under 1 for a copy."""
        return nearest(pixels, among, self._backend)[0] / np.float32(self.threshold)

    def novelty(self, pixels: Bytes) -> NDArray[np.float32]:
        """Against every real image, since a copy of a held-out one would spoil its measurements."""
        splits = self._real.datasets
        return np.min(
            [self.novelty_against(pixels, Subset.whole(Reader([each]))) for each in splits], axis=0
        )
