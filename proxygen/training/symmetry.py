"""Whether mirroring or shifting a set's images changes what they show.

A kernel classifier is fitted on some of them, and tried on each that it has not seen, as it is and
moved. Where the move is harmless it does about as well. Where a class depends on side or place,
as with digits, arrows and marks at the edge, it loses that class.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from proxygen.backend import to_images
from proxygen.evaluation.intervals import chance_of_at_least
from proxygen.store.splits import Subset
from proxygen.training.batches import Augmentation

_IMAGES, _SIDE = 2000, 32
_RIDGE = 0.1
_SIGNIFICANCE = 1e-3
# Any shift costs a classifier of pixels a little, but not this share of what it gets right.
_MIRROR_LOSS, _SHIFT_LOSS = 0.1, 0.35


class Probe:
    def __init__(self, images: Subset) -> None:
        self._subset = images

    def accuracy(self) -> float:
        """On images that it has not seen: a rough measure of how hard the set is."""
        return float(self._correct(self._sample[0]).float().mean())

    def survives_mirror(self) -> bool:
        images, _ = self._sample
        return self._survives(images.flip(3), _MIRROR_LOSS)

    def survives_shift(self, share: float) -> bool:
        """By up to this share of the shorter side."""
        images, _ = self._sample
        draws = torch.rand(len(images), 3, 1, generator=torch.Generator().manual_seed(0))
        crop = round(share * min(images.shape[2:]))
        return self._survives(Augmentation(crop).apply(images, draws, draws), _SHIFT_LOSS)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        area = self._subset.reader.shape.area
        pixels, labels = self._subset.drawn(min(_IMAGES, max(200, 2**25 // area)), key=0)
        images = to_images(torch.from_numpy(pixels))
        if max(images.shape[2:]) > _SIDE:
            size = [max(1, side * _SIDE // max(images.shape[2:])) for side in images.shape[2:]]
            images = functional.adaptive_avg_pool2d(images, (size[0], size[1]))
        if labels is None:
            # With no classes, the question is whether a mirrored image can be told at all.
            labels = np.arange(len(images)) % 2
            images[1::2] = images[1::2].flip(3)
        return images, torch.from_numpy(np.unique(labels, return_inverse=True)[1])

    def _kernel(self, images: Tensor) -> Tensor:
        points = self._sample[0].flatten(1)
        width = 2 * points.var(dim=0, correction=0).sum() + 1e-6
        return torch.exp(-torch.cdist(images.flatten(1), points).square() / width * 2)

    @cached_property
    def _fit(self) -> tuple[Tensor, Tensor]:
        """The inverse of the kernel matrix, and the weights of kernel ridge regression."""
        images, labels = self._sample
        inverse = torch.linalg.inv(self._kernel(images) + _RIDGE * torch.eye(len(images)))
        targets = functional.one_hot(labels).float()
        return inverse, inverse @ (targets / targets.sum(dim=0).sqrt())

    def _correct(self, images: Tensor) -> Tensor:
        """Row n is judged by the regression that leaves image n out, which has a closed form."""
        (inverse, weights), kernel = self._fit, self._kernel(images)
        own_share = (kernel * inverse).sum(dim=1) / inverse.diagonal()
        return (kernel @ weights - own_share[:, None] * weights).argmax(dim=1) == self._sample[1]

    def _survives(self, moved: Tensor, tolerated: float) -> bool:
        images, labels = self._sample
        plain, after = self._correct(images), self._correct(moved)

        def by_class_and_all(mask: Tensor) -> np.ndarray:
            counts = torch.bincount(labels[mask], minlength=int(labels.max()) + 1).numpy()
            return np.append(counts, counts.sum())

        right, lost, won = map(by_class_and_all, (plain, plain & ~after, after & ~plain))
        # A sign test, of whether the move loses more than the tolerated share.
        chance = chance_of_at_least(lost - np.floor(tolerated * right / 2), lost + won, 0.5)
        harmed = (lost - won > tolerated * right) & (chance < _SIGNIFICANCE / len(right))
        # A class that the probe only guesses at is lost to any change.
        total = by_class_and_all(torch.ones_like(plain))
        return not (harmed & (right > np.append(total[:-1] * 0.55, 0))).any()
