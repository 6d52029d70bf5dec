"""How far each image is from one that a classifier gets wrong: PGD, bisecting each one's radius."""

import numpy as np
import torch
from torch import Tensor

from proxygen.attacks.pgd import ascend, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, Network, measuring
from proxygen.batching import WITH_GRADIENTS, Batcher, count_activations
from proxygen.noise import ImageNoise
from proxygen.settings.common import Norm
from proxygen.store.records import Images, Integers

_STEPS = 15
# Bisecting the logarithm this often, over this range, finds a radius to within 1%.
_ROUNDS, _RANGE = 10, 1e-4


def margins(network: Network, images: Images, norm: Norm, backend: Backend) -> np.ndarray:
    """Upper bounds: 0 for an image that is wrong already, and the largest if it never is."""
    pixels, labels = images
    assert labels is not None
    unit = Threat(norm, 1.0)

    @torch.no_grad()
    def on_batch(rows: Integers) -> Tensor:
        clean, truth = backend.images(pixels[rows]), backend.tensor(labels[rows])
        noise = ImageNoise(0, backend.tensor(rows))
        broken = unit.size(torch.maximum(clean, 1 - clean)).flatten()
        safe, found = broken * _RANGE, None
        for _ in range(_ROUNDS):
            radii = (safe * broken).sqrt()
            threat = unit.stretched(radii)
            start = threat.start(clean, noise) if found is None else threat.project(found, clean)
            found = ascend(network, clean, start, wrong_class_odds(truth), threat, _STEPS)
            wrong = network(found).argmax(dim=1) != truth
            safe, broken = safe.where(wrong, radii), radii.where(wrong, broken)
        return broken * (network(clean).argmax(dim=1) == truth)

    activations = WITH_GRADIENTS * count_activations(network, backend.images(pixels[:2]))
    batcher = Batcher(backend, None, activations=activations, rows=len(pixels))
    with measuring():
        return batcher.collect(on_batch, np.arange(len(pixels)))
