"""From whatever a network returns to one logit a class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TINY = torch.finfo(torch.float32).tiny
_LARGEST_LOGIT = 87  # just under the logarithm of 1 / _TINY
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "ToCopy", "Clone")


@dataclass(frozen=True)
class Outputs:
    """How a network ends. Probabilities round to 0 and 1, and then have no gradient to attack."""

    squashed_by: Literal["softmax", "sigmoid"] | None = None
    # Whether what goes into that function can be had. Otherwise it is inverted.
    intercepted: bool = False

    @classmethod
    def of(cls, network: nn.Module, inputs: Tensor) -> tuple["Outputs", int]:
        """Found by trying it. Also gives the number of classes."""
        with torch.no_grad(), _LastSquash() as last:
            scores = _scores(network(inputs), len(inputs))
        if scores.ndim != 2 or len(scores) != len(inputs) or not scores.is_floating_point():
            raise TypeError(
                f"it must give one logit a class, not {scores.dtype} of shape {tuple(scores.shape)}"
            )
        count = max(2, scores.shape[1])
        if scores.min() < 0 or scores.max() > 1:
            return cls(), count
        if last.gave(scores):
            return cls(last.name, intercepted=True), count
        if _ends_in_sigmoid(network, inputs):
            return cls("sigmoid"), count
        sums_to_one = scores.shape[1] > 1 and (scores.sum(dim=1) - 1).abs().max() < 1e-3
        return cls("softmax" if sums_to_one else None), count

    def logits(self, network: nn.Module, inputs: Tensor) -> Tensor:
        if self.intercepted and (
            torch.compiler.is_exporting() or not torch.compiler.is_compiling()
        ):
            with _LastSquash() as last:
                network(inputs)
            logits = last.argument.reshape(inputs.shape[0], -1).float()
        else:
            logits = _scores(network(inputs), inputs.shape[0]).float()
            if self.squashed_by == "softmax":
                logits = logits.clamp_min(_TINY).log()
            elif self.squashed_by == "sigmoid":
                logits = logits.clamp_min(_TINY).log() - (1 - logits).clamp_min(_TINY).log()
        # One score is the log-odds of the second class.
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def count_rounded(self, logits: Tensor) -> int:
        """The images on which rounding has wiped out a gradient that an attack needs."""
        if self.intercepted or not self.squashed_by:
            return 0
        first, second = logits.topk(2, dim=1).values.unbind(dim=1)
        return int((torch.maximum(first, -second) > _LARGEST_LOGIT).sum())


def _scores(output: object, count: int) -> Tensor:
    if isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise TypeError(f"it returns {', '.join(map(str, output))}, and no `logits`")
        output = output["logits" if "logits" in output else next(iter(output))]
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"it returns {type(output).__name__}, and no tensor")
    # `squeeze` drops a batch of one, and pooling leaves sides of one.
    if output.ndim < 2 or (output.ndim > 2 and output.shape[2:].numel() == 1):
        return output.reshape(count, -1)
    return output


class _LastSquash(TorchFunctionMode):
    """Keeps the last call of a sigmoid or a softmax. It misses those in an exported graph."""

    name: Literal["softmax", "sigmoid"] | None = None
    argument: Tensor
    _result: Tensor

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if args and name in ("softmax", "sigmoid"):
            self.name = "softmax" if name == "softmax" else "sigmoid"
            self.argument, self._result = args[0], result
        return result

    def gave(self, scores: Tensor) -> bool:
        return bool(self.name) and torch.equal(
            self._result.flatten().float(), scores.flatten().float()
        )


@torch.enable_grad()
def _ends_in_sigmoid(network: nn.Module, inputs: Tensor) -> bool:
    """Logits too may happen to lie in [0, 1], so this asks autograd."""
    try:
        step = _scores(network(inputs.clone().requires_grad_()), len(inputs)).grad_fn
    except RuntimeError:
        return False
    while step and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    return bool(step and step.name().startswith("Sigmoid"))
