from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from proxygen.attacks.pgd import ascend, wrong_class_odds
from proxygen.backend import Network
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class SAT(Method):
    """Vivek and Babu 2020: FGSM training plus a penalty on one sign of masked gradients."""

    name = "sat"
    supports_l2 = False
    compilable = False  # r1 attacks a batch of one
    regulariser: Literal["r1", "r2", "r3"] = setting("The penalty.", default="r1")
    scale: float = setting("A factor on the authors' weight for it.", default=1.0, at_least=0)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        frozen = learner.frozen()
        attacked = learner.step_from(batch.images, batch, frozen)
        regulariser = {"r1": _r1, "r2": _r2, "r3": _r3}[self.regulariser]
        logits, penalty = regulariser(learner, batch, frozen, attacked)
        loss = batch.mean(learner.cross_entropy(logits, batch.labels)) + self.scale * penalty
        loss.backward()
        yield loss.detach()


# Each gives the logits of the FGSM examples, and this rank's part of the penalty.


def _r1(learner: Learner, batch: Batch, frozen: Network, attacked: Tensor) -> tuple[Tensor, Tensor]:
    """FGSM and I-FGSM should give the same logits. The batch's first image stands for all."""
    first, objective = batch.images[:1], wrong_class_odds(batch.labels[:1])
    iterated = ascend(frozen, first, first, objective, learner.threat, steps=3)
    # In one pass with the others, since BatchNorm needs a batch.
    logits = learner(torch.cat([attacked, iterated]))
    return logits[:-1], 0.2 * (logits[0] - logits[-1]).square().sum() * batch.ranks.leads


def _r2(learner: Learner, batch: Batch, frozen: Network, attacked: Tensor) -> tuple[Tensor, Tensor]:
    """So should FGSM with and without a random first step."""
    noisy = batch.images + learner.threat.eps / 4 * batch.normal(*learner.shape).sign()
    logits = learner(attacked)
    others = learner(learner.step_from(noisy.clamp(0, 1), batch, frozen))
    return logits, 25 * batch.mean((logits - others).square().sum(dim=1))


def _r3(learner: Learner, batch: Batch, frozen: Network, attacked: Tensor) -> tuple[Tensor, Tensor]:
    """The loss should rise with the length of the step."""
    nearer = replace(learner.threat, eps=learner.threat.eps / 4).project(attacked, batch.images)
    logits = learner(attacked)
    excess = learner.loss(nearer, batch) - 0.6 * learner.cross_entropy(logits, batch.labels)
    return logits, batch.mean(excess.relu())
