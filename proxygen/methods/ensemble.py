from collections.abc import Iterator

from torch import Tensor

from proxygen.attacks.pgd import against_prediction
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method


class Ensemble(Method):
    """Tramèr et al. 2018: FGSM examples from the live model or a frozen one, chosen for each batch.

    It defends against transferred attacks only.
    """

    name = "ensemble"

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        turn = batch.choose(len(learner.sources) + 1)
        source = learner.sources[turn - 1] if turn else learner.frozen()
        attacked = learner.step_from(batch.images, batch, source, against_prediction)
        yield batch.backward(
            (learner.loss(batch.images, batch) + learner.loss(attacked, batch)) / 2
        )
