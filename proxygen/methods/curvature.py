from collections.abc import Iterator

from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Curvature(Method):
    """Huang et al. 2020: FGSM training plus λ·‖∇ₓL(x′) − ∇ₓL(x)‖₂, the curvature along the step."""

    name = "curvature"
    compilable = False  # it differentiates a gradient
    weight: float = setting("The penalty's weight, λ.", default=0.2, at_least=0)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        threat, clean = learner.threat, batch.images
        _, at_centre = learner.loss_and_gradient(clean, batch, keep_graph=True)
        attacked = threat.project(clean + threat.eps * threat.steepest(at_centre.detach()), clean)
        loss, at_edge = learner.loss_and_gradient(attacked, batch, keep_graph=True)
        yield batch.backward(loss + self.weight * (at_edge - at_centre).flatten(1).norm(dim=1))
