"""Several classifiers that score the same images, with their classes lined up."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from proxygen.backend import Backend, Batcher, Network
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import for_inference
from proxygen.errors import Refused
from proxygen.progress import Progress
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset
from proxygen.store.records import Bytes, Integers


def fit_to(models: Sequence[Classifier], datasets: Sequence[Dataset]) -> Classes:
    """Check that classifiers and datasets suit each other, and put all logits in one order.

    That order is the one of the first dataset with named classes, or else of the first classifier.
    """
    for dataset in datasets:
        for model in models:
            model.inspect(dataset.shape, dataset.name)
    everyone: list[Dataset | Classifier] = [*datasets, *models]
    owners = [(each.name, each.classes) for each in everyone if each.classes]
    owner, classes = next((pair for pair in owners if pair[1].names), owners[0])
    for name, others in owners:
        others.positions_in(classes, mine=name, theirs=owner)
    for model in models:
        model.reorder(classes, owner)
    return classes


class Panel:
    def __init__(
        self,
        models: Sequence[Classifier],
        backend: Backend,
        batch_size: int | None,
        dataset: Dataset,
    ) -> None:
        self._models, self._backend = models, backend
        self._batcher = Batcher(
            backend,
            batch_size,
            pixels=max(model.input_area(dataset.shape) for model in models),
            rows=max(shard.rows for shard in dataset.shards),
        )

    @cached_property
    def _networks(self) -> list[Network]:
        return [for_inference(model, self._backend) for model in self._models]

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
