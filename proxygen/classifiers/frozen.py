"""A copy of a classifier that is fast to run and to attack, and that attacks cannot disturb.

It needs no weight gradients, its BatchNorm is folded into the convolutions, and its weights are
already in the precision in which they are used.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from proxygen.backend import Backend, Network
from proxygen.classifiers.architectures import ConvNorm
from proxygen.classifiers.classifier import Classifier
from proxygen.progress import log
from proxygen.store.records import Shape


class FrozenCopy:
    def __init__(
        self, model: nn.Module, backend: Backend, *, training: bool = False, constant: bool = False
    ) -> None:
        """With `training`, BatchNorm uses each batch's statistics and so cannot be folded.

        With `constant`, the copy is never refreshed.
        """
        twin = copy.deepcopy(model).train(training)
        if training:
            torch.func.replace_all_batch_norm_modules_(twin)  # by ones that keep no statistics
        self._folded: list[tuple[ConvNorm, nn.Conv2d]] = []
        for name, pair in model.named_modules():
            if isinstance(pair, ConvNorm) and not training:
                convolution = copy.deepcopy(pair.conv)
                convolution.bias = copy.deepcopy(pair.norm.bias)
                twin.set_submodule(name, convolution)
                self._folded.append((pair, convolution))
        twin.requires_grad_(False).zero_grad()
        backend.store_weights_halved(twin)
        self._network = backend.prepare(twin, constant=constant)

        originals, copies = model.state_dict(keep_vars=True), twin.state_dict(keep_vars=True)
        self._copied = [(copies[name], originals[name]) for name in copies if name in originals]
        self._take_weights = backend.compile(_take_weights)
        with torch.no_grad():
            _take_weights(self._copied, self._folded)

    @torch.no_grad()
    def refresh(self) -> None:
        """Take over the original's present weights."""
        self._take_weights(self._copied, self._folded)

    def __call__(self, images: Tensor) -> Tensor:
        return self._network(images)


def _take_weights(
    copied: list[tuple[Tensor, Tensor]], folded: list[tuple[ConvNorm, nn.Conv2d]]
) -> None:
    for target, source in copied:
        target.copy_(source)
    for pair, convolution in folded:
        norm = pair.norm
        assert norm.running_var is not None and norm.running_mean is not None
        assert convolution.bias is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        convolution.weight.copy_(pair.conv.weight * scale.view(-1, 1, 1, 1))
        convolution.bias.copy_(norm.bias - norm.running_mean * scale)


def for_inference(model: nn.Module, backend: Backend, *, gradients: bool = True) -> Network:
    """A finished classifier at its fastest. Outside networks are not copied: some cannot be."""
    if any(isinstance(module, ConvNorm) for module in model.modules()):
        return FrozenCopy(model, backend, constant=not gradients)
    return backend.prepare(model.eval().requires_grad_(False), constant=not gradients)


def backend_for(models: Sequence[Classifier], shape: Shape, backend: Backend) -> Backend:
    """`backend`, but in float32 if a classifier's code does not run in half precision."""
    for model in models:
        try:
            network = replace(backend, compiled=False).prepare(model)
            with torch.no_grad():
                network(torch.zeros(2, *shape, device=backend.device))
        except (RuntimeError, TypeError) as error:
            log.info(f"{model.name} fails in half precision ({error}), so it runs in float32.")
            return replace(backend, dtype=torch.float32)
    return backend
