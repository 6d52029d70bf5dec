"""The attacks that an evaluation runs in turn, each on the images that are still unbroken."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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

# They are four fifths of AutoAttack's work, and seldom break an image that APGD did not.
COSTLY = ("fab-t", "square")
_TARGETS = 9


@dataclass(frozen=True)
class Suite:
    name: str
    attacks: Mapping[str, Attack]
    # Each attack's forward passes for an image that it cannot break.
    passes: Mapping[str, int] = field(default_factory=dict)

    def without(self, names: Sequence[str]) -> "Suite":
        kept = {name: attack for name, attack in self.attacks.items() if name not in names}
        return replace(self, attacks=kept)


def gradient_suite(
    kind: str, network: Network, threat: Threat, *, steps: int, restarts: int = 1, seed: int = 0
) -> Suite:
    """`kind` is fgsm, ifgsm or pgd."""
    passes = 1 if kind == "fgsm" else steps

    def attack(restart: int, clean: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        noise = ImageNoise(derive_seed(seed, "attack", restart), numbers)
        start = threat.start(clean, noise) if kind == "pgd" else clean
        return find_mistakes(network, clean, start, labels, threat, passes)

    name = kind if kind == "fgsm" else f"{kind}-{steps}"
    if kind != "pgd" or restarts == 1:
        return Suite(name, {name: partial(attack, 0)}, {name: passes})
    starts = {f"start {restart + 1}": partial(attack, restart) for restart in range(restarts)}
    return Suite(f"{name} × {restarts}", starts, dict.fromkeys(starts, passes))


def autoattack_suite(network: Network, threat: Threat, classes: int, seed: int) -> Suite:
    """Standard AutoAttack (Croce and Hein 2020), or as much of it as this many classes allow."""
    attacks = _authors_attacks(network, threat, classes, seed)
    name = "(standard)" if "apgd-t" in attacks else f"without apgd-t ({', '.join(attacks)})"
    return Suite(f"autoattack {name}", attacks, _authors_passes(classes))


def quick_suite(
    network: Network, half: Network | None, threat: Threat, classes: int, seed: int
) -> Suite:
    """The same attacks, with APGD searching on a `half`-precision network if there is one.

    FAB and Square follow changes in the logits that half precision would round away.
    """
    exact = _authors_attacks(network, threat, classes, seed)
    searches = _authors_attacks(half, threat, classes, seed) if half else {}

    def attack(name: str, clean: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        assert half
        proposed = searches[name](clean, labels, numbers)
        # APGD stops at what it takes for a mistake. If float32 sees none, it searches again there.
        gave_up = (proposed != clean).flatten(1).any(dim=1) | (half(clean).argmax(dim=1) != labels)
        rows = gave_up & (network(proposed).argmax(dim=1) == labels)
        if rows.any():
            proposed[rows] = exact[name](clean[rows], labels[rows], numbers[rows])
        return proposed

    attacks = exact | {name: partial(attack, name) for name in searches if name not in COSTLY}
    name = "quick" if "apgd-t" in attacks else "quick without apgd-t"
    return Suite(name, attacks, _authors_passes(classes))


def _target_count(classes: int) -> int:
    return min(_TARGETS, classes - 1)


def _authors_passes(classes: int) -> dict[str, int]:
    targets = _target_count(classes)
    return {"apgd-ce": 100, "apgd-t": 100 * targets, "fab-t": 200 * targets, "square": 5000}


def _authors_attacks(
    network: Network, threat: Threat, classes: int, seed: int
) -> dict[str, Attack]:
    authors = pyautoattack.AutoAttack(
        # A channels-last network gives channels-last gradients, on which their `view` fails.
        lambda images: network(images.flatten().view(images.shape)),
        norm="Linf" if threat.norm == "linf" else "L2",
        eps=threat.eps,
        seed=seed,
        version="standard",
    )
    authors.apgd_targeted.n_target_classes = authors.fab.n_target_classes = _target_count(classes)
    authors.fab.targeted = True
    members = {
        "apgd-ce": authors.apgd,
        "apgd-t": authors.apgd_targeted,
        "fab-t": authors.fab,
        "square": authors.square,
    }
    if classes < 4:
        del members["apgd-t"]  # its loss is scaled by the third and fourth largest logits

    def attack(member: str, clean: Tensor, labels: Tensor, numbers: Tensor) -> Tensor:
        members[member].device = clean.device
        # The attacks reseed torch's global generator, and call `view` on their input.
        with own_random_state(clean.device), torch.no_grad():
            proposed: Tensor = members[member].perturb(clean.contiguous(), labels)
        return proposed.detach()

    return {member: partial(attack, member) for member in members}
