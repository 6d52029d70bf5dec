"""What one rank sees of a training step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from proxygen.ranks import Ranks


@dataclass(frozen=True)
class Batch:
    images: Tensor  # float32 in [0, 1], augmented
    labels: Tensor
    weights: Tensor  # each image's share of the objective; over all ranks they sum to 1
    real_rows: Tensor  # each image's row in the real training split, or -1 if it is synthetic
    size: int  # over all ranks
    generator: torch.Generator
    ranks: Ranks

    def mean(self, losses: Tensor) -> Tensor:
        """This rank's part of γ · (mean on real) + (1 − γ) · (mean on synthetic)."""
        return (losses * self.weights).sum()

    def backward(self, losses: Tensor) -> Tensor:
        """Add the gradient of the losses' mean to the weights, and return that mean."""
        loss = self.mean(losses)
        loss.backward()
        return loss.detach()

    # Each rank draws for the whole batch, so an image's noise is the same at any world size.
    def uniform(self, *shape: int) -> Tensor:
        return self._whole(shape).uniform_(generator=self.generator)[self.ranks.rows]

    def normal(self, *shape: int) -> Tensor:
        return self._whole(shape).normal_(generator=self.generator)[self.ranks.rows]

    def common(self, *shape: int) -> Tensor:
        """Uniform draws that belong to no image, the same on every rank."""
        return torch.rand(shape, generator=self.generator, device=self.images.device)

    def choose(self, count: int) -> int:
        """A number below `count`, the same on every rank, without waiting for the device."""
        return self.generator.initial_seed() % count

    def _whole(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(self.size, *shape, device=self.images.device)

    @property
    def slots(self) -> Tensor:
        """Each image's place in the whole batch."""
        return torch.arange(self.size, device=self.images.device)[self.ranks.rows]

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's rows of `values`. Gradients flow back through this rank's own."""
        whole = values.new_zeros(self.size, *values.shape[1:])
        whole[self.ranks.rows] = values.detach()
        self.ranks.add_up([whole])
        whole[self.ranks.rows] = values
        return whole
