from torch import Tensor

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class NoisyFGSM(Method):
    """de Jorge et al. 2022: FGSM from strong noise, and not projected back onto the ball."""

    name = "nfgsm"
    supports_l2 = False
    noise: float = setting("The noise's radius, in units of ε.", default=2.0, at_least=0)

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        threat, gradient_of = learner.threat, learner.backend.compile(input_gradient)
        start = Threat(threat.norm, self.noise * threat.eps).start(batch.images, batch)
        gradient, _ = gradient_of(learner.frozen(), start, wrong_class_odds(batch.labels))
        return (start + threat.eps * threat.steepest(gradient)).clamp(0, 1)
