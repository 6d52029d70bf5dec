"""From image numbers to 8-bit pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from proxygen.backend import Backend, Network
from proxygen.errors import Refused
from proxygen.generators.ddpm import Generator
from proxygen.generators.samplers import Level, Sampler
from proxygen.generators.unet import for_sampling
from proxygen.noise import ImageNoise
from proxygen.store.records import Integers


@dataclass(frozen=True)
class NetworkDenoiser:
    """A network's output read as the clean image, whichever quantity it was trained to predict."""

    network: Network
    prediction: str
    clip: float | None
    variance_share: float  # unless the network gives its own
    labels: Tensor | None = None

    def __call__(self, x: Tensor, level: Level) -> Tensor:
        return self.with_variance(x, level)[0]

    def with_variance(self, x: Tensor, level: Level) -> tuple[Tensor, Tensor | float]:
        sigma, channels = level.sigma, x.shape[1]
        scale = (1 + sigma**2) ** -0.5
        timesteps = torch.full((len(x),), level.timestep, device=x.device)
        output = self.network(x * scale, timesteps, self.labels)
        clean, variance = output[:, :channels], output[:, channels:]
        if self.prediction == "epsilon":
            clean = x - sigma * clean
        elif self.prediction == "v_prediction":
            clean = x * scale**2 - sigma * scale * clean
        if self.clip:
            # Clipping would turn an overflow into a plausible pixel.
            clean = clean.clamp(-self.clip, self.clip).where(clean.isfinite(), torch.nan)
        return clean, (variance + 1) / 2 if variance.shape[1] else self.variance_share


class Sampling:
    """Draws a generator's images. Each depends only on the seed and its own number."""

    def __init__(
        self,
        generator: Generator,
        backend: Backend,
        sampler: Sampler,
        levels: Sequence[Level],
        seed: int,
    ) -> None:
        self._backend, self._sampler, self._levels, self._seed = backend, sampler, levels, seed
        self._shape, self._classes = generator.shape, generator.classes
        network = for_sampling(generator.unet)
        backend.store_weights_halved(network)
        process = generator.scheduler.config
        # The upper bound is right only for single steps. Over longer ones it leaves static.
        large = "large" in process.variance_type and len(levels) == process.num_train_timesteps
        self._denoiser = NetworkDenoiser(
            backend.prepare(network),
            process.prediction_type,
            process.clip_sample_range if process.clip_sample else None,
            float(large),
        )

    def labels(self, numbers: Integers) -> Integers | None:
        """Classes take turns, so that any stretch of a pool is balanced."""
        return numbers % self._classes.count if self._classes else None

    @torch.inference_mode()
    def draw(self, numbers: Integers) -> Tensor:
        """N×H×W×C pixels, on the device."""
        channels, height, width = self._shape
        source = ImageNoise(self._seed, self._backend.tensor(numbers))

        def noise() -> Tensor:
            return source.normal(height, width, channels).permute(0, 3, 1, 2)

        labels = self.labels(numbers)
        denoiser = replace(
            self._denoiser, labels=None if labels is None else self._backend.tensor(labels)
        )
        start = noise() * (1 + self._levels[0].sigma ** 2) ** 0.5
        images = self._sampler(denoiser, start, self._levels, noise)
        if not images.isfinite().all():
            raise Refused(
                f"The model gave NaN or infinity among images {numbers[0]} to {numbers[-1]}. "
                "Check its weights; in half precision, try --precision float32."
            )
        return ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
