from typing import Any, ClassVar

from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Fast(Method):
    """Wong et al. 2020: one long step from a uniform start, under a triangular learning rate."""

    name = "fast"
    recipe: ClassVar[dict[str, Any]] = {"schedule": "linear", "warmup": 0.5}
    step: float = setting("The step's length, in units of ε.", default=1.25, above=0)

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        start = learner.threat.start(batch.images, batch)
        return learner.step_from(start, batch, learner.frozen(), length=self.step)
