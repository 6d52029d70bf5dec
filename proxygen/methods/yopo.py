from collections.abc import Iterator

import torch
from torch import Tensor

from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting


class YOPO(Method):
    """Zhang et al. 2019: m full passes whose gradients add up, each followed by n cheap steps.

    A cheap step climbs ⟨∂L/∂f₀, f₀(x + δ)⟩ through the first layer f₀ alone. That layer is a
    convolution, as in the authors' code, so its gradient is ∇ₓL wherever δ is: n steps of ε/4 are
    one step of n·ε/4, and cost nothing.
    """

    name = "yopo"
    supports_l2 = False
    passes: int = setting("Full passes, m.", default=5, at_least=1)
    inner_steps: int = setting(
        "Steps through the first layer after each, n.", default=3, at_least=1
    )

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        threat, losses = learner.threat, []
        images = threat.start(batch.images, batch)
        for _ in range(self.passes):
            # The mean, where the authors take the sum and divide the learning rate.
            losses.append(
                batch.backward(learner.loss(images.requires_grad_(), batch) / self.passes)
            )
            assert images.grad is not None
            step = self.inner_steps * threat.eps / 4 * threat.steepest(images.grad)
            images = threat.project(images.detach() + step, batch.images)
        yield torch.stack(losses).sum()
