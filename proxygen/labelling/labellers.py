"""Networks that score images: the labellers' classes, and a discriminator's realism."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from proxygen.backend import Backend, Network
from proxygen.batching import Batcher
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.loading import classifier_digest, load_classifier
from proxygen.errors import Refused
from proxygen.progress import Progress
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset
from proxygen.store.records import Bytes, Integers


class Labellers:
    def __init__(
        self,
        models: Sequence[Classifier],
        backend: Backend,
        batch_size: int | None,
        dataset: Dataset,
        rows: int | None = None,
    ) -> None:
        """`rows` is the most images that are scored at once, if not a shard's."""
        self._models, self._backend = models, backend
        self._batcher = Batcher(
            backend,
            batch_size,
            activations=max(model.activations(dataset.shape) for model in models),
            rows=rows or max(shard.rows for shard in dataset.shards),
        )

    @cached_property
    def _networks(self) -> list[Network]:
        return [for_inference(each, self._backend, gradients=False) for each in self._models]

    def score(self, pixels: Bytes, progress: Progress | None = None) -> tuple[Integers, np.ndarray]:
        """Predictions and float32 confidences, with a column for each classifier."""
        if not len(pixels):
            shape = (0, len(self._models))
            return np.empty(shape, np.int64), np.empty(shape, np.float32)
        scores = self._batcher.collect(self._score_batch, pixels, progress)
        for model, finite in zip(self._models, np.isfinite(scores).all(axis=(0, 2)), strict=True):
            if not finite:
                raise Refused(
                    f"{model.name} gave NaN or infinity. "
                    "Check its weights; in half precision, try --precision float32."
                )
        return scores[..., 0].astype(np.int64), scores[..., 1].copy()

    @torch.no_grad()
    def _score_batch(self, pixels: Bytes) -> Tensor:
        images = self._backend.images(pixels)
        logits = torch.stack([network(images) for network in self._networks], dim=1)
        confidences, predictions = logits.softmax(dim=2).max(dim=2)
        return torch.stack([predictions.float(), confidences], dim=2)


DISCRIMINATED = Classes.named(["synthetic", "real"])


class Discriminator:
    def __init__(self, reference: str, images: Dataset, backend: Backend) -> None:
        model = load_classifier(reference)
        if model.inspect(images.shape, images.name) != DISCRIMINATED:
            raise Refused(f"{reference} is no discriminator. Give one from the folder of `assess`.")
        self.model, self.digest = model, classifier_digest(model)
        self._labellers = Labellers([model], backend, None, images)

    def realism(self, pixels: Bytes) -> np.ndarray:
        """The probability of "real"."""
        is_real, confidences = self._labellers.score(pixels)
        return np.where(is_real, confidences, 1 - confidences)[:, 0]
