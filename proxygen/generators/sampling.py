"""From image numbers to 8-bit pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from proxygen.backend import Backend
from proxygen.errors import Refused
from proxygen.generators.generator import Generator, Level
from proxygen.generators.samplers import Sampler
from proxygen.noise import ImageNoise
from proxygen.store.records import Integers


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
        self._generator, self._classes = generator, generator.classes
        network = generator.network(training=False)
        backend.store_weights_halved(network)
        self._network = backend.prepare(network)

    def labels(self, numbers: Integers) -> Integers | None:
        """Classes take turns, so that any stretch of a pool is balanced."""
        return numbers % self._classes.count if self._classes else None

    @torch.inference_mode()
    def draw(self, numbers: Integers) -> Tensor:
        """N×H×W×C pixels, on the device."""
        channels, height, width = self._generator.noise_shape
        source = ImageNoise(self._seed, self._backend.tensor(numbers))

        def noise() -> Tensor:
            return source.normal(height, width, channels).permute(0, 3, 1, 2)

        labels = self.labels(numbers)
        on_device = None if labels is None else self._backend.tensor(labels)
        denoiser = self._generator.denoiser(self._network, on_device, len(self._levels))
        start = noise() * (1 + self._levels[0].sigma ** 2) ** 0.5
        images = self._sampler(denoiser, start, self._levels, noise)
        if not images.isfinite().all():
            raise Refused(
                f"The model gave NaN or infinity among images {numbers[0]} to {numbers[-1]}. "
                "Check its weights; in half precision, try --precision float32."
            )
        return ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
