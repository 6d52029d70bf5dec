from collections.abc import Iterator

from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method


class FGSM(Method):
    """Goodfellow et al. 2015: half the loss on clean images, and half on FGSM examples."""

    name = "fgsm"

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        attacked = learner.step_from(batch.images, batch, learner.frozen())
        yield batch.backward(
            (learner.loss(batch.images, batch) + learner.loss(attacked, batch)) / 2
        )
