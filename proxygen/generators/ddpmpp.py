"""DDPM++ (Song et al. 2021), the UNet of EDM's and SiD's models of up to 64 pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from proxygen.generators.layers import (
    Float32GroupNorm,
    doubled_then_convolved,
    one_headed_attention,
)

# Each sum of two branches is scaled by this, to keep its variance.
BALANCE = math.sqrt(0.5)


@dataclass(frozen=True)
class Architecture:
    side: int
    channels: int
    classes: int  # 0 if it is unconditional
    stem: int
    embedding: int
    widths: Sequence[int]  # of each level
    blocks: int  # in each level on the way down. The way up has one more
    attention_sides: Sequence[int]


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.query, self.key, self.value, self.output
        return BALANCE * (x + one_headed_attention(self.norm(x), *projections, x.shape[1] ** -0.5))


class Block(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        embedding: int,
        dropout: float,
        *,
        resample: Literal["down", "up"] | None = None,
        attends: bool = False,
    ) -> None:
        super().__init__()
        self.resample = resample
        self.first_norm, self.first = _norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.shift = nn.Linear(embedding, outputs)
        self.second_norm, self.second = _norm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        reshapes = resample or inputs != outputs
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if reshapes else nn.Identity()
        self.attention = Attention(outputs) if attends else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        branch = functional.silu(self.first_norm(x))
        if self.resample == "down":
            branch, x = functional.avg_pool2d(branch, 2), functional.avg_pool2d(x, 2)
        if self.resample == "up":
            branch = doubled_then_convolved(branch, self.first)
            x = functional.interpolate(self.shortcut(x), scale_factor=2.0)
        else:
            branch, x = self.first(branch), self.shortcut(x)
        branch = functional.silu(self.second_norm(branch + self.shift(embedding)[:, :, None, None]))
        return self.attention(BALANCE * (x + self.second(self.dropout(branch))))


class DDPMPlusPlus(nn.Module):
    def __init__(self, architecture: Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.architecture = plan = architecture
        self.label_width = plan.stem
        self.labels = nn.Embedding(plan.classes, plan.stem) if plan.classes else None
        self.embed = nn.Sequential(
            nn.Linear(plan.stem, plan.embedding),
            nn.SiLU(),
            nn.Linear(plan.embedding, plan.embedding),
            nn.SiLU(),
        )
        self.stem = nn.Conv2d(plan.channels, plan.stem, 3, padding=1)
        width, skipped = plan.stem, [plan.stem]
        attends = [plan.side >> level in plan.attention_sides for level in range(len(plan.widths))]

        self.encoder = nn.ModuleList()
        for level, wanted in enumerate(plan.widths):
            if level:
                self.encoder.append(Block(width, width, plan.embedding, dropout, resample="down"))
                skipped.append(width)
            for _ in range(plan.blocks):
                block = Block(width, wanted, plan.embedding, dropout, attends=attends[level])
                self.encoder.append(block)
                skipped.append(width := wanted)

        self.middle = nn.ModuleList(
            Block(width, width, plan.embedding, dropout, attends=first) for first in (True, False)
        )

        self.decoder = nn.ModuleList()
        for level, wanted in reversed(list(enumerate(plan.widths))):
            for number in range(plan.blocks + 1):
                inputs, last = width + skipped.pop(), attends[level] and number == plan.blocks
                self.decoder.append(Block(inputs, wanted, plan.embedding, dropout, attends=last))
                width = wanted
            if level:
                self.decoder.append(Block(width, width, plan.embedding, dropout, resample="up"))
        self.head = nn.Sequential(
            _norm(width), nn.SiLU(), nn.Conv2d(width, plan.channels, 3, padding=1)
        )

    def forward(self, x: Tensor, times: Tensor, labels: Tensor | None) -> Tensor:
        powers = torch.linspace(0, 1, self.architecture.stem // 2, device=x.device)
        angles = times[:, None] * 10_000**-powers
        embedding = torch.cat([angles.sin(), angles.cos()], dim=1)
        embedding = self.embed(embedding + self.labels(labels) if self.labels else embedding)

        skips = [self.stem(x)]
        for block in self.encoder:
            skips.append(block(skips[-1], embedding))
        x = skips[-1]
        for block in self.middle:
            x = block(x, embedding)
        for block in self.decoder:
            x = block(x if block.resample else torch.cat([x, skips.pop()], dim=1), embedding)
        return self.head(x)


def _norm(width: int) -> nn.GroupNorm:
    return Float32GroupNorm(min(32, width // 4), width, eps=1e-6)
