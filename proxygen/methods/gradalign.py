from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class GradAlign(Method):
    """Andriushchenko and Flammarion 2020: FGSM training with gradients aligned in the ball."""

    name = "gradalign"
    compilable = False  # it differentiates a gradient
    weight: float = setting("The penalty's weight, λ.", default=0.2, at_least=0)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        threat, clean = learner.threat, batch.images
        _, at_centre = learner.loss_and_gradient(clean, batch, keep_graph=False)
        _, nearby = learner.loss_and_gradient(threat.start(clean, batch), batch, keep_graph=True)
        attacked = threat.project(clean + threat.eps * threat.steepest(at_centre), clean)
        alignment = functional.cosine_similarity(at_centre.flatten(1), nearby.flatten(1))
        yield batch.backward(learner.loss(attacked, batch) + self.weight * (1 - alignment))
