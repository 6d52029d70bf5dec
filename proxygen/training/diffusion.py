"""Training a generator: the denoising loss of Ho et al. 2020."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from proxygen.backend import Backend
from proxygen.generators.ddpm import Generator
from proxygen.generators.unet import PlainUNet
from proxygen.methods.batch import Batch
from proxygen.training.batches import Batches
from proxygen.training.loop import Job
from proxygen.training.optimiser import Recipe
from proxygen.training.state import Weights

_MAX_GRADIENT_NORM = 1.0


class DiffusionJob(Job):
    def __init__(
        self,
        generator: Generator,
        embedding_rows: list[int] | None,
        batches: Batches,
        recipe: Recipe,
        backend: Backend,
    ) -> None:
        """`embedding_rows` gives a conditional model's row for each of the data's classes."""
        self.model, self.batches, self.recipe, self.backend = (
            generator.unet,
            batches,
            recipe,
            backend,
        )
        self.state = {}
        self._generator = generator
        self._network = backend.prepare(PlainUNet(generator.unet))
        self._sigmas = backend.tensor(generator.sigmas.astype(np.float32))
        self._rows = backend.tensor(np.array(embedding_rows)) if embedding_rows else None

    def gradients(self, batch: Batch, step: int) -> Iterator[Tensor]:
        clean, count = 2 * batch.images - 1, len(self._sigmas)
        noise = batch.normal(*clean.shape[1:])
        timesteps = (batch.uniform() * count).long().clamp_max(count - 1)
        sigma = self._sigmas[timesteps].view(-1, 1, 1, 1)
        scale = (1 + sigma**2).rsqrt()
        target = {
            "epsilon": noise,
            "sample": clean,
            "v_prediction": scale * (noise - sigma * clean),
        }

        labels = None if self._rows is None else self._rows[batch.labels]
        output = self._network(scale * (clean + sigma * noise), timesteps, labels)
        # A learned variance, in the further channels, is left as it is.
        error = (
            output[:, : clean.shape[1]] - target[self._generator.scheduler.config.prediction_type]
        )
        yield batch.backward(error.square().mean(dim=(1, 2, 3)))

    def before_update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM, foreach=True)

    def to_files(self, best: Weights, last: Weights) -> dict[str, bytes]:
        return self._generator.to_files(last)
