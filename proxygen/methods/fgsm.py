from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method


class FGSM(Method):
    """Goodfellow et al. 2015: half the loss on clean images, and half on FGSM examples."""

    name = "fgsm"

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        return learner.step_from(batch.images, batch, learner.frozen())

    def loss(self, learner: Learner, batch: Batch, attacked: Tensor) -> Tensor:
        return (learner.loss(batch.images, batch) + learner.loss(attacked, batch)) / 2
