"""A copy of a classifier that is fast to run and to attack, and that attacks cannot disturb.

It needs no weight gradients, its BatchNorm is folded into the convolutions, and its weights are
already in the precision in which they are used.
"""

import copy

import torch
from torch import Tensor, nn

from proxygen.backend import Backend, Network
from proxygen.classifiers.architectures import ConvNorm


class FrozenCopy:
    def __init__(self, model: nn.Module, backend: Backend, *, training: bool = False) -> None:
        """With `training`, BatchNorm uses each batch's statistics and so cannot be folded."""
        twin = copy.deepcopy(model).train(training)
        self._folded: list[tuple[ConvNorm, nn.Conv2d]] = []
        for name, pair in model.named_modules():
            if isinstance(pair, ConvNorm) and not training:
                convolution = copy.deepcopy(pair.conv)
                convolution.bias = copy.deepcopy(pair.norm.bias)
                twin.set_submodule(name, convolution)
                self._folded.append((pair, convolution))
        twin.requires_grad_(False).zero_grad()
        backend.store_weights_halved(twin)
        self._network = backend.prepare(twin)

        originals, copies = model.state_dict(keep_vars=True), twin.state_dict(keep_vars=True)
        # A batched copy takes tensors of one type.
        self._copied: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for name in copies.keys() & originals.keys():
            targets, sources = self._copied.setdefault(copies[name].dtype, ([], []))
            targets.append(copies[name])
            sources.append(originals[name])
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Take over the original's present weights."""
        for targets, sources in self._copied.values():
            torch._foreach_copy_(targets, sources)
        for pair, convolution in self._folded:
            norm = pair.norm
            assert norm.running_var is not None and norm.running_mean is not None
            assert convolution.bias is not None
            scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
            convolution.weight.copy_(pair.conv.weight * scale.view(-1, 1, 1, 1))
            convolution.bias.copy_(norm.bias - norm.running_mean * scale)

    def __call__(self, images: Tensor) -> Tensor:
        return self._network(images)


def for_inference(model: nn.Module, backend: Backend) -> Network:
    """A finished classifier at its fastest. Outside networks are not copied: some cannot be."""
    if any(isinstance(module, ConvNorm) for module in model.modules()):
        return FrozenCopy(model, backend)
    return backend.prepare(model.eval().requires_grad_(False))
