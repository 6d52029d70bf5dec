from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.backend import Network
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Hardest(Method):
    """Every image gets one step of attack. Only the hardest get the others, and are learnt from.

    Where most images are far from being broken, they cost much and teach little (Hua et al. 2021).
    """

    name = "hardest"
    among: int = setting("It learns from one image in so many.", default=4, at_least=1)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        frozen, threat = learner.frozen(), learner.threat
        attacked, odds = learner.backend.compile(_first_step)(
            frozen, batch.images, threat.start(batch.images, batch), batch.labels, threat
        )
        # Neighbours in the whole batch compete, so real and synthetic images keep their shares.
        odds = self._in_groups(batch.gather(odds), -torch.inf)
        winners = odds.argmax(dim=1) + self.among * torch.arange(len(odds), device=odds.device)
        weights = self._in_groups(batch.gather(batch.weights), 0).sum(dim=1)
        mine = batch.ranks.rows
        images, labels, real_rows, attacked = (
            batch.gather(each)[winners[mine]]
            for each in (batch.images, batch.labels, batch.real_rows, attacked)
        )
        hardest = Batch(
            images, labels, weights[mine], real_rows, len(winners), batch.generator, batch.ranks
        )
        for step in range(2, learner.attack_steps + 1):
            attacked = learner.step_from(attacked, hardest, frozen, length=2 / step)
        yield self._backward(learner, hardest, attacked)

    def _in_groups(self, values: Tensor, filler: float) -> Tensor:
        padded = functional.pad(values, [0, -len(values) % self.among], value=filler)
        return padded.view(-1, self.among)


def _first_step(
    network: Network, clean: Tensor, start: Tensor, labels: Tensor, threat: Threat
) -> tuple[Tensor, Tensor]:
    """A step across the ball, and the odds against each label there, to first order."""
    odds = wrong_class_odds(labels)
    gradient, logits = input_gradient(network, start, odds)
    attacked = threat.project(start + 2 * threat.eps * threat.steepest(gradient), clean)
    return attacked, odds(logits) + (gradient * (attacked - start)).flatten(1).sum(dim=1)
