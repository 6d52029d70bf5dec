import torch
from torch import Tensor

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class InnerInterval(Method):
    """Kim et al. 2021: train on the nearest misclassified point along `fast`'s step.

    This follows the authors' code, from which their paper's pseudocode differs.
    """

    name = "inner-interval"
    checks: int = setting("The parts into which the step is cut.", default=3, at_least=1)

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        frozen, threat, clean = learner.frozen(), learner.threat, batch.images
        start = threat.start(clean, batch)
        gradient, start_logits = input_gradient(frozen, start, wrong_class_odds(batch.labels))
        end = threat.project(start + 1.25 * threat.eps * threat.steepest(gradient), clean)

        # From the far end inwards, so that the nearest mistake is the one that stays.
        chosen = end
        for check in reversed(range(self.checks)):
            point = clean.lerp(end, check / self.checks)
            with torch.no_grad():
                logits = frozen(point) if check else start_logits
            chosen = point.where((logits.argmax(dim=1) != batch.labels).view(-1, 1, 1, 1), chosen)
        return chosen
