"""A denoiser for small sets, which spends no arithmetic at full resolution."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from proxygen.generators.layers import Float32GroupNorm

_FREQUENCIES, _EMBEDDING = 8, 64
_MIDDLE_BLOCKS = 3


@dataclass(frozen=True)
class PatchArchitecture:
    channels: int
    height: int
    width: int
    classes: int  # 0 if it is unconditional
    stem: int  # channels for each patch
    patch: int  # its side


class Block(nn.Module):
    """A 3×3 convolution, scaled and shifted by the level and class, and then a 1×1."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = Float32GroupNorm(width // 8, width, affine=False)
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = nn.Linear(_EMBEDDING, 2 * width)
        self.dropout = nn.Dropout2d(dropout)
        self.second = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        branch = torch.addcmul(shift, self.first(self.norm(x)), 1 + scale)
        return x + self.second(self.dropout(functional.silu(branch)))


class PatchNet(nn.Module):
    """A block on overlapping patches, three at half that size and twice the width, and one more."""

    def __init__(self, architecture: PatchArchitecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.architecture = plan = architecture
        patch, width = plan.patch, plan.stem
        self.label_width = _EMBEDDING
        self.labels = nn.Embedding(plan.classes, _EMBEDDING) if plan.classes else None
        self.level = nn.Linear(2 * _FREQUENCIES, _EMBEDDING)
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(_EMBEDDING, _EMBEDDING), nn.SiLU())

        # The image is padded to whole patches at both sizes.
        grid = [2 * -(-side // (2 * patch)) for side in (plan.height, plan.width)]
        self._padding = [0, grid[1] * patch - plan.width, 0, grid[0] * patch - plan.height]
        overlap = -(-patch // 2)
        self.stem = nn.Conv2d(plan.channels, width, patch + 2 * overlap, patch, overlap)
        self.places = nn.Parameter(torch.zeros(1, width, *grid))
        self.first = Block(width, dropout)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.middle = nn.ModuleList(Block(2 * width, dropout) for _ in range(_MIDDLE_BLOCKS))
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.last = Block(width, dropout)
        self.head = nn.Conv2d(width, plan.channels * patch**2, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, times: Tensor, labels: Tensor | None) -> Tensor:
        angles = 4 * times[:, None] * torch.logspace(-1, 0.5, _FREQUENCIES, device=x.device)
        embedding = self.level(torch.cat([angles.sin(), angles.cos()], dim=1))
        embedding = self.embed(embedding + self.labels(labels) if self.labels else embedding)

        patches = self.stem(functional.pad(x, self._padding))
        patches = patches.contiguous(memory_format=torch.channels_last) + self.places
        patches = self.first(patches, embedding)
        coarse = self.down(patches)
        for block in self.middle:
            coarse = block(coarse, embedding)
        patches = self.last(patches + self.up(coarse), embedding)
        pixels = functional.pixel_shuffle(self.head(patches), self.architecture.patch)
        return pixels[:, :, : x.shape[2], : x.shape[3]]
