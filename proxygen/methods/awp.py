"""Adversarial weight perturbation (Wu et al. 2020), around any method's loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from proxygen.methods.batch import Batch


def backward_at_worst_weights(
    model: nn.Module, losses: Callable[[], Tensor], batch: Batch, size: float
) -> Tensor:
    """Take the gradient where each weight matrix has moved uphill by `size` times its norm."""
    weights: list[Tensor] = [it for it in model.parameters() if it.ndim > 1 and it.requires_grad]
    statistics = list(model.buffers())
    before = [each.detach().clone() for each in weights + statistics]

    uphill = torch.autograd.grad(batch.mean(losses()), weights, materialize_grads=True)
    batch.ranks.add_up(list(uphill))
    with torch.no_grad():
        # BatchNorm counts each batch once.
        _restore(statistics, before[len(weights) :])
        for weight, direction in zip(weights, uphill, strict=True):
            weight += direction * (size * weight.norm() / direction.norm().clamp_min(1e-20))

    loss = batch.backward(losses())
    with torch.no_grad():
        _restore(weights, before[: len(weights)])
    return loss


def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
