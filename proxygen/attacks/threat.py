"""A threat model is a ball: how to start in it, step in it, and get back into it."""

import math
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from proxygen.settings.common import Norm


class RandomSource(Protocol):
    """Gives a tensor of `shape` for each image in a batch."""

    def uniform(self, *shape: int) -> Tensor: ...

    def normal(self, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class Threat:
    norm: Norm
    eps: float

    def __str__(self) -> str:
        return f"{'L∞' if self.norm == 'linf' else 'L2'} ε = {self.eps:.4g}"

    def stretched(self, factors: Tensor) -> "Threat":
        """A ball for each image. The methods below work on a tensor of radii as on one."""
        return Threat(self.norm, cast(float, self.eps * factors.view(-1, 1, 1, 1)))

    def size(self, change: Tensor) -> Tensor:
        """Each image's norm, as N×1×1×1."""
        order = math.inf if self.norm == "linf" else 2
        return torch.linalg.vector_norm(change, order, dim=(1, 2, 3), keepdim=True)

    def start(self, clean: Tensor, random: RandomSource) -> Tensor:
        """A point drawn uniformly from the ball, then clipped to [0, 1]."""
        shape = clean.shape[1:]
        if self.norm == "linf":
            offset = 2 * random.uniform(*shape) - 1
        else:
            radius = random.uniform(1, 1, 1) ** (1 / shape.numel())
            offset = radius * self.steepest(random.normal(*shape))
        return (clean + self.eps * offset).clamp(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along `gradient`."""
        if self.norm == "linf":
            # sign(NaN) is 0, which would make a broken attack look like robustness.
            return gradient.sign().where(gradient.isfinite(), torch.nan)
        return gradient / self.size(gradient).clamp_min(1e-20)

    def shrink(self, change: Tensor) -> Tensor:
        """The nearest change that is in the ball."""
        if self.norm == "linf":
            return change.clamp(-self.eps, self.eps)
        return change * (self.eps / self.size(change).clamp_min(1e-20)).clamp_max(1)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Into the ball around `clean`, and into [0, 1]."""
        return (clean + self.shrink(images - clean)).clamp(0, 1)

    def contains(self, images: Tensor, clean: Tensor) -> Tensor:
        """Which images are legal, up to float32 rounding."""
        in_ball = self.size(images - clean).flatten() <= self.eps * (1 + 1e-4) + 1e-6
        return in_ball & ((images >= 0) & (images <= 1)).flatten(1).all(dim=1)
