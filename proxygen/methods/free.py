from collections.abc import Iterator

from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Free(Method):
    """Shafahi et al. 2019: replay each batch, with one backward pass for both weights and δ."""

    name = "free"
    replays: int = setting("Optimiser steps on each batch.", default=8, at_least=1)

    @property
    def steps_per_batch(self) -> int:
        return self.replays

    def start(self, learner: Learner) -> None:
        learner.state["delta"] = learner.zeros(learner.batch_size, *learner.shape)

    def phase(self, learner: Learner) -> None:
        return None

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        threat, carried = learner.threat, learner.state["delta"]
        delta = carried[batch.ranks.rows]
        for replay in range(self.replays):
            images = (batch.images + delta).clamp(0, 1).requires_grad_()
            loss = batch.backward(learner.loss(images, batch))
            assert images.grad is not None
            delta = threat.shrink(delta + threat.eps * threat.steepest(images.grad))
            if replay == self.replays - 1:
                carried.copy_(batch.gather(delta))
            yield loss
