"""Networks made for small images, by name."""

import math
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from proxygen.store.records import Shape

Activation = Callable[[], nn.Module]

# At full size and at half size. All later convolutions have 64 channels.
_PLAIN_WIDTHS = {"tiny": [8, 32], "small": [32, 64]}
# In normalised pixels. The ramp runs from 0.33 to 0.57 of white, so an ε of 0.3 cannot lift black.
_RAMP_CENTRE, _RAMP_REACH, _RAMP_LEAK = -0.2, 0.48, 0.002


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm, as one module so that a frozen copy can fold them."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = _convolution(inputs, outputs, size, stride)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block(nn.Module):
    """He et al. 2015."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            ConvNorm(inputs, outputs, stride=stride), activation(), ConvNorm(outputs, outputs)
        )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if reshapes else nn.Identity()
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.shortcut(x))


class PreActBlock(nn.Module):
    """He et al. 2016. Published weights need the variants that were made of it.

    With `same`, a stride pads as TensorFlow does. A `raw` shortcut skips the first activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        activation: Activation,
        *,
        same: bool = False,
        raw: bool = False,
    ) -> None:
        super().__init__()
        self.same, self.raw = same and stride > 1, raw
        self.before = nn.Sequential(nn.BatchNorm2d(inputs), activation())
        self.branch = nn.Sequential(
            ConvNorm(inputs, outputs, stride=stride), activation(), _convolution(outputs, outputs)
        )
        reshapes = stride > 1 or inputs != outputs
        size = 3 if same and raw else 1
        self.shortcut = _convolution(inputs, outputs, size, stride) if reshapes else None
        for layer in self.modules() if self.same else ():
            if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1):
                layer.padding = (0, 0)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.before(x)
        if self.shortcut:
            x = self.shortcut(self._padded(x) if self.raw else activated)
        return self.branch(self._padded(activated)) + x

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, [x.shape[3] % 2, 1, x.shape[2] % 2, 1]) if self.same else x


class Patches(nn.Module):
    """2×2 patches as channels. A CPU convolves three channels at a fraction of its speed."""

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, [0, x.shape[3] % 2, 0, x.shape[2] % 2])
        return functional.pixel_unshuffle(x, 2)


class RampedPatches(Patches):
    """Dark pixels as −1 and light ones as 1, with a ramp between.

    Adversarial training at a large ε spends most of its time learning such a threshold.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = (x - _RAMP_CENTRE) / _RAMP_REACH
        # A flat end would hide its pixels from every gradient attack.
        return super().forward(x.clamp(-1, 1).lerp(x, _RAMP_LEAK))


# The first layer, and each convolution's width and stride.
_ON_PATCHES = {
    "patches": (Patches, [(24, 1), (48, 2), (48, 1), (64, 2)]),
    "strokes": (RampedPatches, [(24, 1), (24, 1), (48, 2), (48, 1), (64, 2)]),
}


def build(name: str, shape: Shape, classes: int) -> nn.Module | None:
    """The network of that name, or None if it is not one of these."""
    base = name.removesuffix("-silu")
    activation: Activation = (lambda: nn.ReLU(inplace=True)) if base == name else nn.SiLU
    if base in _PLAIN_WIDTHS:
        return _plain(_PLAIN_WIDTHS[base], shape, classes, activation)
    if base in _ON_PATCHES:
        return _on_patches(base, shape, classes, activation)
    if base == "resnet9":
        return _resnet9(shape, classes, activation)
    if base == "resnet18":
        stem = [ConvNorm(shape.channels, 64), activation()]
        stages = _stages(Block, [64, 64, 128, 256, 512], 2, activation)
        return nn.Sequential(*stem, *stages, *_head(512, classes))
    if preact := re.fullmatch("preact-resnet18(-deepmind|-wong)?", base):
        block = partial(PreActBlock, same=preact[1] == "-deepmind", raw=bool(preact[1]))
        network = _preactivated(block, shape, classes, [64, 64, 128, 256, 512], 2, activation)
        if preact[1] == "-wong":
            del network[-5:-3]  # the last BatchNorm and its activation
        return network
    wide = re.fullmatch(r"wrn-([1-9]\d{1,2})-([1-9]\d?)(-deepmind)?", base)
    if wide and int(wide[1]) % 6 == 4:
        widths = [16, *(width * int(wide[2]) for width in (16, 32, 64))]
        block = partial(PreActBlock, same=bool(wide[3]))
        return _preactivated(block, shape, classes, widths, int(wide[1]) // 6, activation)
    return None


def _plain(first: list[int], shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """Convolutions down to 4×4 and two dense layers, with no BatchNorm. Two convolutions at 8×8."""
    halvings = max(1, math.ceil(math.log2(max(shape[1:]) / 4)))
    widths = first + [64] * (halvings - 1)
    layers = [nn.Conv2d(shape.channels, widths[0], 3, padding=1), activation()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), activation()]
    return nn.Sequential(*layers, *_dense_head(widths[-1], shape, halvings, classes, activation))


def _on_patches(name: str, shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """Convolutions down to an eighth of the size and two dense layers, with no BatchNorm."""
    first, convolutions = _ON_PATCHES[name]
    layers: list[nn.Module] = [first()]
    inputs = 4 * shape.channels
    for outputs, stride in convolutions:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1), activation()]
        inputs = outputs
    return nn.Sequential(*layers, *_dense_head(inputs, shape, 3, classes, activation))


def _dense_head(
    channels: int, shape: Shape, halvings: int, classes: int, activation: Activation
) -> list[nn.Module]:
    features = channels * math.prod(math.ceil(side / 2**halvings) for side in shape[1:])
    return [nn.Flatten(), nn.Linear(features, 128), activation(), nn.Linear(128, classes)]


def _resnet9(shape: Shape, classes: int, activation: Activation) -> nn.Module:
    """Shallow and quick to train: a labeller."""

    def widen(inputs: int, outputs: int) -> list[nn.Module]:
        return [ConvNorm(inputs, outputs), nn.MaxPool2d(2, ceil_mode=True), activation()]

    return nn.Sequential(
        ConvNorm(shape.channels, 32),
        activation(),
        *widen(32, 64),
        Block(64, 64, 1, activation),
        *widen(64, 128),
        *widen(128, 256),
        Block(256, 256, 1, activation),
        *_head(256, classes),
    )


def _preactivated(
    block: Callable[..., nn.Module],
    shape: Shape,
    classes: int,
    widths: list[int],
    depth: int,
    activation: Activation,
) -> nn.Sequential:
    """PreAct ResNets, and the WideResNets of Zagoruyko and Komodakis 2016."""
    return nn.Sequential(
        _convolution(shape.channels, widths[0]),
        *_stages(block, widths, depth, activation),
        nn.BatchNorm2d(widths[-1]),
        activation(),
        *_head(widths[-1], classes),
    )


def _stages(
    block: Callable[..., nn.Module], widths: list[int], depth: int, activation: Activation
) -> list[nn.Module]:
    """`depth` blocks at each width after the stem's. All stages but the first halve the image."""
    blocks: list[nn.Module] = []
    for stage, (inputs, outputs) in enumerate(pairwise(widths)):
        blocks.append(block(inputs, outputs, 2 if stage else 1, activation))
        blocks += [block(outputs, outputs, 1, activation) for _ in range(depth - 1)]
    return blocks


def _head(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
