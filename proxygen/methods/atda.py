from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from proxygen.attacks.pgd import against_prediction
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class ATDA(Method):
    """Song et al. 2019: adapt the logits of FGSM examples to those of clean images."""

    name = "atda"
    weight: float = setting("The weight of the three adaptation terms.", default=1 / 3, at_least=0)
    centre_rate: float = setting("How fast the class centres move.", default=0.1, at_least=0)

    def start(self, learner: Learner) -> None:
        learner.state["centres"] = learner.zeros(learner.classes, learner.classes)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        attacked = learner.step_from(batch.images, batch, learner.frozen(), against_prediction)
        domains, centres = [learner(batch.images), learner(attacked)], learner.state["centres"]
        labels, both = batch.labels.repeat(2), torch.cat(domains)
        each = (
            learner.cross_entropy(both, labels) + self.weight * _margin(both, labels, centres) / 2
        )
        supervised = each.view(2, -1).sum(dim=0)
        # CORAL and MMD belong to the whole batch. Each rank sends gradients through its own rows.
        clean, adversarial = map(batch.gather, domains)
        coral = (_scatter(clean) - _scatter(adversarial)).abs().mean()
        mmd = (clean.mean(dim=0) - adversarial.mean(dim=0)).abs().mean()
        own, shared = batch.mean(supervised), self.weight * (coral + mmd)
        (own + shared).backward()

        classes = torch.arange(len(centres), device=centres.device)
        members = (classes[:, None] == batch.gather(batch.labels).repeat(2)).float()
        counts = members.sum(dim=1, keepdim=True)
        pull = counts * centres - members @ torch.cat([clean, adversarial]).detach()
        centres -= self.centre_rate * pull / (1 + counts)
        yield (own + shared / batch.ranks.count).detach()


def _scatter(logits: Tensor) -> Tensor:
    centred = logits - logits.mean(dim=0)
    return centred.T @ centred


def _margin(logits: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    """The mean over wrong classes of softplus(distance to the own centre − distance to theirs)."""
    distances = torch.cdist(logits, centres, p=1)
    terms = functional.softplus(distances.gather(1, labels[:, None]) - distances)
    return terms.scatter(1, labels[:, None], 0).sum(dim=1) / (len(centres) - 1)
