"""What sampling and training need from a generator of any family.

Levels are written as in Karras et al. 2022: a noisy image is x₀ + σ·noise, with x₀ in [-1, 1].
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from proxygen.backend import Backend, Network
from proxygen.batching import count_activations
from proxygen.store.classes import Classes
from proxygen.store.records import Shape

OTHER_WAYS = (
    "Any generator can be given as file.py:function, and `label` also takes images made elsewhere."
)


class Level(NamedTuple):
    timestep: int  # its place in `Diffusion.sigmas`
    sigma: float


class Denoiser(Protocol):
    def __call__(self, x: Tensor, level: Level) -> Tensor:
        """The expected clean image."""

    def with_variance(self, x: Tensor, level: Level) -> tuple[Tensor, Tensor | float]:
        """The same, and where a step's log-variance lies from its lower bound (0) to its upper."""


class Generator(ABC):
    """Its methods take the network as an argument, so that a backend's faster form can stand in."""

    # The level from which it can make an image in one step, and whether it knows no other way.
    one_step_sigma: float | None = None
    distilled = False
    passes = 1  # through its network, for each evaluation
    half = torch.float16  # on a GPU

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    @abstractmethod
    def classes(self) -> Classes | None:
        """What it is conditioned on, if anything."""

    @abstractmethod
    def digest(self) -> str:
        """Stands for its weights and its noise process."""

    @abstractmethod
    def config_digest(self) -> str:
        """Stands for everything else in it that decides an image."""

    @abstractmethod
    def activations(self) -> int:
        """The size of a pass for one image."""

    @abstractmethod
    def prepare(self, backend: Backend) -> Network:
        """Its network at its fastest, for `denoiser`. The weights can no longer be trained."""

    def runs_in(self, dtype: torch.dtype) -> bool:
        return True

    @abstractmethod
    def denoiser(self, network: Network, labels: Tensor | None, steps: int) -> Denoiser:
        """For images of these classes, and a sampler that visits `steps` levels."""


class Diffusion(Generator):
    """One that any sampler can take through its levels, and that can be trained."""

    module: nn.Module  # holds the weights that training changes
    spacing = "quadratic"  # that suits its levels

    @property
    @abstractmethod
    def sigmas(self) -> NDArray[np.float64]:
        """The noise levels that it knows, from the lowest up."""

    @abstractmethod
    def network(self) -> nn.Module:
        """`module` as `denoiser` and `loss` call it."""

    @abstractmethod
    def loss(
        self, network: Network, clean: Tensor, noise: Tensor, times: Tensor, labels: Tensor | None
    ) -> Tensor:
        """Each image's denoising loss. `times` are uniform in [0, 1), and choose its level."""

    @abstractmethod
    def conditioned(self, classes: Classes) -> "Diffusion":
        """With an embedding for each class. They start at zero, so its output is unchanged."""

    @abstractmethod
    def to_files(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        """A folder that holds it, with these weights in place of `module`'s."""

    def activations(self) -> int:
        """The weights must still be on the CPU."""
        labels = torch.zeros(1, dtype=torch.long) if self.classes else None
        denoise = self.denoiser(self.network().eval(), labels, steps=1)
        level = Level(0, float(self.sigmas[0]))
        return count_activations(lambda x: denoise(x, level), torch.zeros(1, *self.shape))

    def prepare(self, backend: Backend) -> Network:
        module = self.network().eval().requires_grad_(False)
        backend.store_weights_halved(module)
        return backend.prepare(module, constant=True)
