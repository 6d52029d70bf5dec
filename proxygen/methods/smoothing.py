from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Smoothing(Method):
    """Cohen et al. 2019: cross-entropy under Gaussian noise, for `proxygen certify`."""

    name = "smoothing"
    adversarial = False
    sigma: float = setting("The noise's spread.", default=0.25, above=0)

    def start(self, learner: Learner) -> None:
        learner.model.noise_sigma = self.sigma

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        return batch.images + self.sigma * batch.normal(*learner.shape)
