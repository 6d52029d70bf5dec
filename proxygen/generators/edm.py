"""Generators with EDM's preconditioning (Karras et al. 2022).

They are its own DDPM++, SiD (Zhou et al. 2024), which distils that to one evaluation, and our
patch network.
"""

import json
import math
from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from proxygen.backend import Network, weights_digest
from proxygen.errors import Refused
from proxygen.generators.ddpmpp import Architecture, DDPMPlusPlus
from proxygen.generators.generator import Denoiser, Diffusion, Level
from proxygen.generators.patchnet import PatchArchitecture, PatchNet
from proxygen.store import files
from proxygen.store.classes import Classes
from proxygen.store.records import Shape

_WEIGHTS = "model.safetensors"
# Its noise is continuous. Samplers choose among this many levels, spaced as the authors' are.
_LEVELS, _RHO = 1001, 7
_OVERSHOOT = 0.1  # about 13 of 255 levels


def scalings[Sigma: (float, Tensor)](sigma_data: float, sigma: Sigma) -> tuple[Sigma, Sigma, Sigma]:
    """c_in, c_skip and c_out, such that the clean image is c_skip·x + c_out·network(c_in·x)."""
    c_in = (sigma**2 + sigma_data**2) ** -0.5
    return c_in, (sigma_data * c_in) ** 2, sigma * sigma_data * c_in


@dataclass(frozen=True)
class EDMDenoiser:
    network: Network
    sigma_data: float
    labels: Tensor | None = None

    def __call__(self, x: Tensor, level: Level) -> Tensor:
        c_in, c_skip, c_out = scalings(self.sigma_data, level.sigma)
        times = torch.full((len(x),), math.log(level.sigma) / 4, device=x.device)
        return c_skip * x + c_out * self.network(c_in * x, times, self.labels)

    def with_variance(self, x: Tensor, level: Level) -> tuple[Tensor, float]:
        return self(x, level), 0.0


@dataclass
class Preconditioned[Module: (DDPMPlusPlus, PatchNet)](Diffusion):
    module: Module
    sigma_data: float = 0.5
    distilled: bool = False
    class_names: list[str] | None = None

    spacing = "karras"
    description_file: ClassVar[str]
    sigma_range: ClassVar[tuple[float, float]]
    log_sigma: ClassVar[tuple[float, float]]  # its mean and spread in training

    @staticmethod
    @abstractmethod
    def build(architecture: dict[str, Any], dropout: float) -> Module: ...

    @classmethod
    def with_weights(
        cls, architecture: dict[str, Any], weights: dict[str, Tensor], dropout: float, **others: Any
    ) -> Self:
        """It takes no memory until the weights prove to be of its shapes."""
        with torch.device("meta"):
            module = cls.build(architecture, dropout)
        module.load_state_dict(weights, assign=True)
        module.eval()
        return cls(module, **others)

    @classmethod
    def load(cls, folder: Path, dropout: float = 0.0) -> Self:
        try:
            described = json.loads((folder / cls.description_file).read_bytes())
            weights = safetensors.torch.load_file(folder / _WEIGHTS)
            return cls.with_weights(weights=weights, dropout=dropout, **described)
        except (OSError, ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise Refused(f"Cannot load {folder}: {error}") from None

    @property
    def classes(self) -> Classes | None:
        return Classes.from_json(self.class_names or self.module.architecture.classes or None)

    @property
    def sigmas(self) -> NDArray[np.float64]:
        low, high = self.sigma_range
        return np.linspace(low ** (1 / _RHO), high ** (1 / _RHO), _LEVELS) ** _RHO

    def digest(self) -> str:
        return weights_digest(self.module)

    def config_digest(self) -> str:
        return files.digest(self._description())

    def _description(self) -> dict[str, object]:
        others = {name: value for name, value in vars(self).items() if name != "module"}
        return {"architecture": asdict(self.module.architecture), **others}

    def network(self) -> nn.Module:
        return self.module

    def denoiser(self, network: Network, labels: Tensor | None, steps: int) -> Denoiser:
        return EDMDenoiser(network, self.sigma_data, labels)

    def loss(
        self, network: Network, clean: Tensor, noise: Tensor, times: Tensor, labels: Tensor | None
    ) -> Tensor:
        normal = torch.special.ndtri(times.clamp(1e-6, 1 - 1e-6))
        log_sigma = self.log_sigma[0] + self.log_sigma[1] * normal
        sigma = log_sigma.exp().view(-1, 1, 1, 1)
        c_in, c_skip, c_out = scalings(self.sigma_data, sigma)
        x = clean + sigma * noise
        output = network(c_in * x, log_sigma / 4, labels)
        return (output - (clean - c_skip * x) / c_out).square().mean(dim=(1, 2, 3))

    def conditioned(self, classes: Classes) -> Self:
        module = self.module
        module.architecture = replace(module.architecture, classes=classes.count)
        module.labels = nn.Embedding(classes.count, module.label_width)
        nn.init.zeros_(module.labels.weight)
        return replace(
            self, class_names=classes.titles if classes != Classes(classes.count) else None
        )

    def to_files(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return {
            self.description_file: files.to_json(self._description()),
            _WEIGHTS: safetensors.torch.save(weights),
        }


class EDM(Preconditioned[DDPMPlusPlus]):
    description_file = "edm.json"
    sigma_range, log_sigma = (0.002, 80.0), (-1.2, 1.2)
    one_step_sigma = 2.5

    @staticmethod
    def build(architecture: dict[str, Any], dropout: float) -> DDPMPlusPlus:
        return DDPMPlusPlus(Architecture(**architecture), dropout)

    @property
    def shape(self) -> Shape:
        plan = self.module.architecture
        return Shape(plan.channels, plan.side, plan.side)


class PatchDiffusion(Preconditioned[PatchNet]):
    description_file = "patch.json"
    # A short training is best spent on the levels that decide shapes, and has no others to offer.
    sigma_range, log_sigma = (0.02, 40.0), (0.0, 1.2)

    @staticmethod
    def build(architecture: dict[str, Any], dropout: float) -> PatchNet:
        return PatchNet(PatchArchitecture(**architecture), dropout)

    @classmethod
    def new(cls, shape: Shape, width: int, dropout: float) -> Self:
        """Patches are as small as leaves at most 16 of them a side."""
        patch = math.ceil(max(shape[1:]) / 16)
        return cls(PatchNet(PatchArchitecture(*shape, 0, width, patch), dropout))

    @property
    def shape(self) -> Shape:
        plan = self.module.architecture
        return Shape(plan.channels, plan.height, plan.width)

    def loss(
        self, network: Network, clean: Tensor, noise: Tensor, times: Tensor, labels: Tensor | None
    ) -> Tensor:
        """Pure black and white are learnt as beyond the range, so that samples clip to them.

        Small errors would otherwise speckle a background, which a robust model is not made for.
        """
        return super().loss(network, clean + _OVERSHOOT * clean.trunc(), noise, times, labels)
