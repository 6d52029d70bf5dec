from collections.abc import Iterator

from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method


class Natural(Method):
    """Cross-entropy on clean images."""

    name = "natural"
    adversarial = False

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        yield batch.backward(learner.loss(batch.images, batch))
