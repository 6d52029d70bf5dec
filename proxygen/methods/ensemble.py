from torch import Tensor

from proxygen.attacks.pgd import against_prediction
from proxygen.methods.batch import Batch
from proxygen.methods.fgsm import FGSM
from proxygen.methods.method import Learner


class Ensemble(FGSM):
    """Tramèr et al. 2018: FGSM examples from the live model or a frozen one, chosen for each batch.

    It defends against transferred attacks only.
    """

    name = "ensemble"

    def phase(self, learner: Learner) -> None:
        return None

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        turn = batch.choose(len(learner.sources) + 1)
        source = learner.sources[turn - 1] if turn else learner.frozen()
        return learner.step_from(batch.images, batch, source, against_prediction)
