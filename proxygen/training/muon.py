"""Muon (Jordan et al. 2024): each weight matrix moves along its momentum, made orthogonal."""

from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)
# Five rounds of this odd polynomial bring singular values near 1.
_ROUNDS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
# The root mean square of a typical AdamW update, so that one rate serves both (Liu et al. 2025).
_UPDATE_SIZE = 0.2
_THIN = 16


class Muon(torch.optim.AdamW):
    """AdamW takes the rest: vectors, embeddings, and thin matrices such as most first layers.

    torch's own has no convolutions, and works in bfloat16 on CPUs where that is very slow.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, model: nn.Module, dtype: torch.dtype
    ) -> None:
        on_gpu = next(model.parameters()).is_cuda
        super().__init__(groups, lr, _ADAM_BETAS, fused=True, capturable=on_gpu)
        tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        self._matrices = set(filter(_is_matrix, model.parameters())) - tables
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices and weight.grad is not None:
                    weight -= group["lr"] * self._update(weight, weight.grad, group["weight_decay"])
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _update(self, weight: Tensor, gradient: Tensor, decay: float) -> Tensor:
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        ahead = gradient.lerp(state["momentum"], _MOMENTUM).flatten(1)
        direction = orthogonalised(ahead.to(self._dtype)).reshape(weight.shape)
        return (decay * weight).add_(direction, alpha=_UPDATE_SIZE * max(ahead.shape) ** 0.5)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) > _THIN


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U·Vᵀ of its singular value decomposition, by Newton–Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    x = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
