import numpy as np
import torch
from torch import Tensor

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class Curriculum(Method):
    """Cai et al. 2018: batches mix attacks of 0 to k steps, and k rises as validation stalls."""

    name = "curriculum"
    compilable = False  # its attack has many batch sizes
    max_strength: int = setting("The largest k.", default=7, at_least=1)
    patience: int = setting("Validations without a gain before k rises.", default=1, at_least=1)

    def start(self, learner: Learner) -> None:
        # On the CPU, since they steer the step.
        learner.state |= {
            "strength": torch.tensor(0),
            "stalls": torch.tensor(0),
            "best": torch.tensor(-1.0),
        }

    def phase(self, learner: Learner) -> None:
        return None

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        strength, threat, clean = int(learner.state["strength"]), learner.threat, batch.images
        frozen, images = learner.frozen(), clean.clone()
        # Taking turns gives real and synthetic images the same mixture.
        parts = [slot % (strength + 1) for slot in range(batch.size)[batch.ranks.rows]]
        for done in range(max(parts)):
            rows = learner.backend.tensor(np.flatnonzero(np.array(parts) > done))
            gradient, _ = input_gradient(frozen, images[rows], wrong_class_odds(batch.labels[rows]))
            stepped = images[rows] + threat.eps / 4 * threat.steepest(gradient)
            images[rows] = threat.project(stepped, clean[rows])
        return images

    def validated(self, learner: Learner, accuracy: float) -> None:
        strength, stalls, best = (learner.state[key] for key in ("strength", "stalls", "best"))
        stalls.fill_(0 if accuracy > best else int(stalls) + 1)
        best.clamp_(min=accuracy)
        if stalls >= self.patience and strength < self.max_strength:
            strength += 1
            stalls.zero_()
