"""How far each image is from one that a classifier gets wrong, by FAB (Croce and Hein 2020)."""

import numpy as np
import torch
from pyautoattack.fab_pt import FABAttack_PT
from torch import Tensor

from proxygen.attacks.suites import AUTHORS_NORMS, with_contiguous_gradients
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, Batcher, Network, measuring
from proxygen.settings.common import Norm
from proxygen.store.records import Images, Integers

_STEPS, _TARGETS = 30, 4


def margins(
    network: Network, images: Images, classes: int, norm: Norm, backend: Backend
) -> np.ndarray:
    """An upper bound for each image: 0 if it is wrong already, and the largest possible distance
    if the attack finds nothing."""
    pixels, labels = images
    assert labels is not None
    size = Threat(norm, 0).size
    attack = FABAttack_PT(
        with_contiguous_gradients(network),
        AUTHORS_NORMS[norm],
        n_iter=_STEPS,
        device=backend.device,
    )

    @torch.no_grad()
    def on_batch(rows: Integers) -> Tensor:
        clean, truth = backend.images(pixels[rows]).contiguous(), backend.tensor(labels[rows])
        best = size(torch.maximum(clean, 1 - clean)).flatten()
        for rank in range(2, min(classes, _TARGETS + 1) + 1):
            attack.target_class = rank
            found = attack.attack_single_run(clean, truth, is_targeted=True)
            # A point on the boundary itself may fall either way, so go a hair further.
            found = clean.lerp(found, 1.001).clamp(0, 1)
            wrong = network(found).argmax(dim=1) != truth
            best = torch.minimum(best, size(found - clean).flatten().where(wrong, torch.inf))
        return best

    batcher = Batcher(backend, None, pixels=pixels[0, ..., 0].size, rows=len(pixels), cost=2)
    with measuring():
        return batcher.collect(on_batch, np.arange(len(pixels)))
