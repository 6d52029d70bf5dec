"""A discriminator's view of how real each image looks."""

import numpy as np

from proxygen.backend import Backend
from proxygen.classifiers.loading import classifier_digest, load_classifier
from proxygen.classifiers.panel import Panel
from proxygen.errors import Refused
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset
from proxygen.store.records import Bytes

DISCRIMINATED = Classes.named(["synthetic", "real"])


class Critic:
    def __init__(self, reference: str, images: Dataset, backend: Backend) -> None:
        model = load_classifier(reference)
        if model.inspect(images.shape, images.name) != DISCRIMINATED:
            raise Refused(f"{reference} is no discriminator. Give one from the folder of `assess`.")
        self.digest, self._panel = classifier_digest(model), Panel([model], backend, None, images)

    def realism(self, pixels: Bytes) -> np.ndarray:
        """The probability of "real"."""
        is_real, confidences = self._panel.score(pixels)
        return np.where(is_real, confidences, 1 - confidences)[:, 0]
