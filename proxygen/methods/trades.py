import torch
from torch import Tensor

from proxygen.attacks.pgd import divergence
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class TRADES(Method):
    """Zhang et al. 2019: CE(x) + β·KL(p(x) ‖ p(x′)), where x′ maximises that divergence."""

    name = "trades"
    beta: float = setting("The weight of the divergence.", default=6.0, at_least=0)
    uniform_start: bool | None = setting(
        "Start anywhere in the ball, as Wang et al. 2023 do, and not next to x.", default=None
    )
    pgd_attack: bool | None = setting(
        "Find x′ as `pgd` does, against the label (Gowal et al. 2020).", default=None
    )

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        if self.pgd_attack:
            return learner.pgd(batch)
        frozen, clean = learner.frozen(), batch.images
        with torch.no_grad():
            reference = frozen(clean)
        # The divergence has no gradient at x itself. Half precision can round this step away from
        # it to nothing, so there the logits are shaken as well.
        if learner.backend.dtype != torch.float32:
            reference = reference + 0.001 * batch.normal(learner.classes)
        if self.uniform_start:
            start = learner.threat.start(clean, batch)
        else:
            start = clean + 0.001 * batch.normal(*clean.shape[1:])
        return learner.ascend(start, batch, frozen, lambda logits: divergence(reference, logits))

    def loss(self, learner: Learner, batch: Batch, attacked: Tensor) -> Tensor:
        logits = learner(batch.images)
        robustness = divergence(logits, learner(attacked))
        return learner.cross_entropy(logits, batch.labels) + self.beta * robustness
