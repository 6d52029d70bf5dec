"""A diffusers UNet made faster for sampling, by rewrites that leave its function unchanged."""

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn


class PlainUNet(nn.Module):
    """Takes and returns bare tensors."""

    def __init__(self, unet: UNet2DModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, x: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        output: Tensor = self.unet(x, timesteps, labels, return_dict=False)[0]
        return output


def for_sampling(unet: UNet2DModel) -> nn.Module:
    """Rewrite the layers that are known here, in place, and leave the others as they are."""
    for parent in list(unet.modules()):
        for name, layer in parent.named_children():
            if type(layer) is Upsample2D and _is_nearest_then_convolution(layer):
                setattr(parent, name, _transposed_convolution(layer.conv))
            elif type(layer) is Attention and _has_one_plain_head(layer):
                setattr(parent, name, _FoldedAttention(layer))
    return PlainUNet(unet).eval().requires_grad_(False)


def _is_nearest_then_convolution(layer: Upsample2D) -> bool:
    convolution = getattr(layer, "conv", None)
    return (
        layer.interpolate
        and layer.norm is None
        and type(convolution) is nn.Conv2d
        and (convolution.kernel_size, convolution.padding) == ((3, 3), (1, 1))
    )


@torch.no_grad()
def _transposed_convolution(convolution: nn.Conv2d) -> nn.Module:
    """Doubling an image and convolving it 3×3 is one 4×4 transposed convolution, at 4/9 the work.

    Taps that fall on copies of one pixel are added together.
    """
    fused = nn.utils.skip_init(
        nn.ConvTranspose2d,
        convolution.in_channels,
        convolution.out_channels,
        kernel_size=4,
        stride=2,
        padding=1,
        bias=False,
    )
    taps = convolution.weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    fused.weight.copy_(torch.einsum("ay,oiyx,bx->ioab", taps, convolution.weight, taps))
    fused.bias = convolution.bias
    return fused


def _has_one_plain_head(layer: Attention) -> bool:
    extras = [layer.spatial_norm, layer.norm_q, layer.norm_k]
    plain = layer.group_norm and layer.residual_connection and layer.use_bias and not any(extras)
    return layer.heads == 1 and bool(plain)


class _FoldedAttention(nn.Module):
    """With one head, the key projection folds into the query's, and the value into the output's.

    The key's bias adds the same to all of a query's scores, which the softmax undoes.
    """

    @torch.no_grad()
    def __init__(self, layer: Attention) -> None:
        super().__init__()
        query, key, value, output = layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]
        self.norm, self.divisor = layer.group_norm, layer.rescale_output_factor
        keys = key.weight.T * layer.scale
        self.query = _linear(keys @ query.weight, keys @ query.bias)
        self.output = _linear(output.weight @ value.weight, output(value.bias))

    def forward(self, x: Tensor, temb: Tensor | None = None) -> Tensor:
        tokens = self.norm(x).permute(0, 2, 3, 1).flatten(1, 2)
        # torch's fused attention takes four times as long on a CPU for so wide a head.
        weights = (self.query(tokens) @ tokens.mT).softmax(dim=2)
        attended = self.output(weights @ tokens).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return (x + attended) / self.divisor


def _linear(weight: Tensor, bias: Tensor) -> nn.Module:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer
