"""How weights are updated: the optimiser, its schedule, and the moving average."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from proxygen.backend import Backend
from proxygen.training.muon import Muon

_MOMENTUM = 0.9
# At a rate that suits trained weights, a new last layer would never reach 90% confidence.
_NEW_HEAD_BOOST = 10


@dataclass(frozen=True)
class Recipe:
    steps: int
    optimizer: str
    lr: float
    weight_decay: float
    decay_norms: bool
    schedule: str
    warmup: float
    average: float
    seed: int

    def learning_rate(self, step: int) -> float:
        warmup = round(self.warmup * self.steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / (self.steps - warmup)
        shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * shapes[self.schedule]

    def average_weight(self, step: int) -> float:
        """The share of the moving average that this step's weights get."""
        # It starts with a short memory, or a short run would keep its random first weights.
        return 1 - min(self.average, step / (step + 9))

    def new_optimizer(self, model: nn.Module, backend: Backend) -> torch.optim.Optimizer:
        """A group's `boost` multiplies its learning rate."""
        boosted = getattr(model, "new_weights", ())
        groups: list[dict[str, Any]] = []
        for new in (False, True) if boosted else (False,):
            weights = [each for name, each in model.named_parameters() if (name in boosted) == new]
            decayed = [each for each in weights if self.decay_norms or each.ndim > 1]
            spared = [each for each in weights if not self.decay_norms and each.ndim <= 1]
            boost = _NEW_HEAD_BOOST if new else 1
            groups.append({"params": decayed, "weight_decay": self.weight_decay, "boost": boost})
            groups.append({"params": spared, "weight_decay": 0.0, "boost": boost})
        if self.optimizer == "muon":
            return Muon(groups, self.lr, model, backend.dtype)
        if self.optimizer == "adamw":
            return torch.optim.AdamW(groups, self.lr, fused=True, capturable=weights[0].is_cuda)
        nesterov = self.optimizer == "nesterov"
        return torch.optim.SGD(groups, self.lr, _MOMENTUM, nesterov=nesterov, fused=True)


class Average:
    """An exponential moving average of a model's weights and BatchNorm statistics."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._pairs = list(zip(_real_valued(self.model), _real_valued(model), strict=True))
        self._blend = backend.compile(_blend)

    @torch.no_grad()
    def update(self, weight: Tensor) -> None:
        self._blend(self._pairs, weight)


def _blend(pairs: list[tuple[Tensor, Tensor]], weight: Tensor) -> None:
    for average, present in pairs:
        average.lerp_(present, weight)


def _real_valued(model: nn.Module) -> list[Tensor]:
    # The parameters themselves, which stay the same objects if their memory is laid out anew.
    return [each for each in model.state_dict(keep_vars=True).values() if each.is_floating_point()]
