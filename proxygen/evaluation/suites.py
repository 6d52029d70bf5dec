"""The attacks that an evaluation runs in turn, each on the images that are still unbroken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import pyautoattack
import torch
from torch import Tensor

from proxygen.attacks.pgd import find_mistakes
from proxygen.attacks.threat import Threat
from proxygen.backend import Network, own_random_state
from proxygen.noise import ImageNoise, derive_seed

# From clean images, their labels and their numbers, to the images that it proposes instead.
Attack = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Suite:
    name: str
    attacks: Mapping[str, Attack]


def gradient_suite(
    kind: str, network: Network, threat: Threat, *, steps: int, restarts: int = 1, seed: int = 0
) -> Suite:
    """`kind` is fgsm, ifgsm or pgd."""

    def attack(restart: int, clean: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        noise = ImageNoise(derive_seed(seed, "attack", restart), numbers)
        start = threat.start(clean, noise) if kind == "pgd" else clean
        return find_mistakes(network, clean, start, labels, threat, 1 if kind == "fgsm" else steps)

    name = kind if kind == "fgsm" else f"{kind}-{steps}"
    if kind != "pgd" or restarts == 1:
        return Suite(name, {name: partial(attack, 0)})
    starts = {f"start {restart + 1}": partial(attack, restart) for restart in range(restarts)}
    return Suite(f"{name} × {restarts}", starts)


def autoattack_suite(network: Network, threat: Threat, classes: int, seed: int) -> Suite:
    """Standard AutoAttack (Croce and Hein 2020), or as much of it as this many classes allow."""
    authors = pyautoattack.AutoAttack(
        _with_contiguous_gradients(network),
        norm="Linf" if threat.norm == "linf" else "L2",
        eps=threat.eps,
        seed=seed,
        version="standard",
    )
    targets = min(9, classes - 1)
    authors.apgd_targeted.n_target_classes = authors.fab.n_target_classes = targets
    authors.fab.targeted = True
    members = {
        "apgd-ce": authors.apgd,
        "apgd-t": authors.apgd_targeted,
        "fab-t": authors.fab,
        "square": authors.square,
    }
    name = "autoattack (standard)"
    if classes < 4:
        # Its loss is scaled by the third and fourth largest logits.
        del members["apgd-t"]
        name = f"autoattack without apgd-t ({', '.join(members)})"

    def attack(member: str, clean: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        members[member].device = clean.device
        # The attacks reseed torch's global generator, and call `view` on their input.
        with own_random_state(clean.device), torch.no_grad():
            proposed: Tensor = members[member].perturb(clean.contiguous(), labels)
        return proposed.detach()

    return Suite(name, {member: partial(attack, member) for member in members})


def _with_contiguous_gradients(network: Network) -> Network:
    """A channels-last network gives channels-last gradients, on which the attacks' `view` fails."""
    return lambda images: network(images.flatten().view(images.shape))
