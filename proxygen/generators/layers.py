"""Layers that every UNet here has, with less arithmetic than their textbook form."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Float32GroupNorm(nn.GroupNorm):
    """As autocast does on a GPU. A CPU's bfloat16 kernel is five times slower on narrow groups."""

    def forward(self, x: Tensor) -> Tensor:
        normalise = self._by_channel if torch.compiler.is_compiling() else super().forward
        return normalise(x.float()).to(x.dtype)

    def _by_channel(self, x: Tensor) -> Tensor:
        """With channels last, a group's numbers lie far apart. Sums by channel read them in order.

        The compiler makes one pass of both sums, and one of the scaling and whatever follows it.
        """
        places = list(range(2, x.ndim))

        def group_mean(values: Tensor) -> Tensor:
            groups = values.mean(places).unflatten(1, (self.num_groups, -1))
            return groups.mean(2, keepdim=True).expand_as(groups).flatten(1)

        mean = group_mean(x)
        scale = torch.rsqrt((group_mean(x * x) - mean * mean).clamp_min(0) + self.eps)
        scale = scale * self.weight if self.affine else scale
        shift = self.bias - mean * scale if self.affine else -mean * scale

        def spread(values: Tensor) -> Tensor:
            # After `view`, the compiler would work these out again for every pixel.
            ones = [1] * len(places)
            return values.as_strided([*values.shape, *ones], [*values.stride(), *ones])

        return x * spread(scale) + spread(shift)


def doubled_then_convolved(x: Tensor, convolution: nn.Conv2d) -> Tensor:
    """Doubling and then convolving 3×3 is one 4×4 transposed convolution, at 4/9 the work."""
    # Taps that fall on copies of one pixel are added together.
    taps = functional.pad(convolution.weight.float().transpose(0, 1).flip(2, 3), [1] * 4)
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = taps[..., 1:] + taps[..., :-1]
    return functional.conv_transpose2d(x, taps, convolution.bias, stride=2, padding=1)


def one_headed_attention(
    x: Tensor, query: nn.Linear, key: nn.Linear, value: nn.Linear, output: nn.Linear, scale: float
) -> Tensor:
    """With one head, the key projection folds into the query's, and the value into the output's.

    The key's bias adds the same to all of a query's scores, which the softmax undoes.
    """
    keys, tokens = key.weight.T * scale, x.permute(0, 2, 3, 1).flatten(1, 2)
    queries = functional.linear(tokens, keys @ query.weight, functional.linear(query.bias, keys))
    # torch's fused attention takes four times as long on a CPU for so wide a head.
    mixed = torch.softmax(queries @ tokens.mT, dim=2) @ tokens
    change = functional.linear(mixed, output.weight @ value.weight, output(value.bias))
    return change.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
