import torch
from torch import Tensor
from torch.nn import functional

from proxygen.attacks.pgd import divergence, wrong_class_odds
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner
from proxygen.methods.pgd import PGD
from proxygen.settings.base import setting


class MART(PGD):
    """Wang et al. 2020: a margin on x′, and a divergence weighted by the doubt about x."""

    name = "mart"
    beta: float = setting("The weight of the divergence.", default=5.0, at_least=0)

    def loss(self, learner: Learner, batch: Batch, attacked: Tensor) -> Tensor:
        labels = batch.labels[:, None]
        clean_logits, logits = learner(batch.images), learner(attacked)
        # -log(1 - p) of the likeliest wrong class is the softplus of that class's log-odds.
        rival = logits.scatter(1, labels, -torch.inf).argmax(dim=1)
        margin = functional.softplus(-wrong_class_odds(rival)(logits))
        doubt = 1 - clean_logits.softmax(dim=1).gather(1, labels)[:, 0]
        return (
            learner.cross_entropy(logits, batch.labels)
            + margin
            + self.beta * doubt * divergence(clean_logits, logits)
        )
