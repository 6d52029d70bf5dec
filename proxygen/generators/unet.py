"""A diffusers UNet that does less arithmetic for the same function of the same weights."""

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional


class FastUNet(nn.Module):
    """Takes and returns bare tensors. The layers that are known here are rewritten in place."""

    def __init__(self, unet: UNet2DModel) -> None:
        super().__init__()
        self.unet = unet
        for layer in unet.modules():
            if type(layer) is Upsample2D and _is_nearest_then_convolution(layer):
                layer.__class__ = _TransposedUpsample
            elif type(layer) is Attention and _has_one_plain_head(layer):
                layer.set_processor(_FoldedAttention())
            elif type(layer) is nn.GroupNorm:
                layer.__class__ = _Float32GroupNorm

    def forward(self, x: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        output: Tensor = self.unet(x, timesteps, labels, return_dict=False)[0]
        return output


class _Float32GroupNorm(nn.GroupNorm):
    """As autocast does on a GPU. A CPU's bfloat16 kernel is five times slower on narrow groups."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)


def _is_nearest_then_convolution(layer: Upsample2D) -> bool:
    convolution = getattr(layer, "conv", None)
    return (
        layer.interpolate
        and layer.norm is None
        and type(convolution) is nn.Conv2d
        and (convolution.kernel_size, convolution.padding) == ((3, 3), (1, 1))
    )


class _TransposedUpsample(Upsample2D):
    """Doubling and then convolving 3×3 is one 4×4 transposed convolution, at 4/9 the work."""

    def forward(self, x: Tensor, output_size: None = None) -> Tensor:
        # Taps that fall on copies of one pixel are added together.
        taps = functional.pad(self.conv.weight.float().transpose(0, 1).flip(2, 3), [1] * 4)
        taps = taps[:, :, 1:] + taps[:, :, :-1]
        taps = taps[..., 1:] + taps[..., :-1]
        return functional.conv_transpose2d(x, taps, self.conv.bias, stride=2, padding=1)


def _has_one_plain_head(layer: Attention) -> bool:
    extras = [layer.spatial_norm, layer.norm_q, layer.norm_k]
    plain = layer.group_norm and layer.residual_connection and layer.use_bias and not any(extras)
    return layer.heads == 1 and bool(plain)


class _FoldedAttention:
    """With one head, the key projection folds into the query's, and the value into the output's.

    The key's bias adds the same to all of a query's scores, which the softmax undoes.
    """

    def __call__(
        self, layer: Attention, x: Tensor, temb: Tensor | None = None, **unused: None
    ) -> Tensor:
        query, value, (output, dropout) = layer.to_q, layer.to_v, layer.to_out
        keys = layer.to_k.weight.T * layer.scale
        tokens = layer.group_norm(x).permute(0, 2, 3, 1).flatten(1, 2)
        queries = functional.linear(
            tokens, keys @ query.weight, functional.linear(query.bias, keys)
        )
        # torch's fused attention takes four times as long on a CPU for so wide a head.
        mixed = torch.softmax(queries @ tokens.mT, dim=2) @ tokens
        change = dropout(functional.linear(mixed, output.weight @ value.weight, output(value.bias)))
        return (
            x + change.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        ) / layer.rescale_output_factor
