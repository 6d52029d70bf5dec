from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method


class PGD(Method):
    """Madry et al. 2018: cross-entropy on PGD examples."""

    name = "pgd"

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        return learner.pgd(batch)
