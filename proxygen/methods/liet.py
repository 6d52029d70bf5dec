from collections.abc import Iterator

import torch
from torch import Tensor
from torch._functorch import config as autograd_config

from proxygen.attacks.pgd import divergence, input_gradient
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner, Method
from proxygen.settings.base import setting

_REFRESH_EVERY = 20  # steps
_LEAST_NOISE, _MOST_NOISE = 0.1, 0.5  # as shares of the pixels
_LARGEST_PROJECTED_EPS = 8.5 / 255


class LIET(Method):
    """Pan et al. 2025: FGSM from plus or minus its class's pattern, so that it leaks no label."""

    name = "liet"
    supports_l2 = False
    weight: float = setting("The divergence's weight at the last step.", default=100.0, at_least=0)
    smoothing: float = setting(
        "The share of the target that is spread over other classes.",
        default=0.6,
        at_least=0,
        below=1,
    )

    def start(self, learner: Learner) -> None:
        learner.state["patterns"] = learner.zeros(learner.classes, *learner.shape)

    def phase(self, learner: Learner) -> str:
        return "plain" if learner.step % _REFRESH_EVERY else "refresh"

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        if self.phase(learner) == "refresh":
            self._refresh_patterns(learner, batch)
        # It goes back through one forward pass twice, so a compiled one must leave what it saved.
        with autograd_config.patch(donated_buffer=False):
            loss = batch.backward(self._losses(learner, batch))
        yield loss

    def _losses(self, learner: Learner, batch: Batch) -> Tensor:
        threat, clean = learner.threat, batch.images

        # The class's pattern, partly replaced by noise.
        projected = learner.full_threat.eps <= _LARGEST_PROJECTED_EPS
        noise = (2 * batch.uniform(*learner.shape) - 1) * (1 if projected else 2)
        share, coin = batch.common(2)
        noisy = batch.uniform(*learner.shape) < _LEAST_NOISE + share * (_MOST_NOISE - _LEAST_NOISE)
        offset = noise.where(noisy, learner.state["patterns"][batch.labels])
        start = (clean + threat.eps * offset.where(coin < 0.5, -offset)).clamp(0, 1)

        # One step from there.
        before = learner(start.requires_grad_())
        loss = self._cross_entropy(before, batch.labels, batch.uniform(learner.classes))
        (gradient,) = torch.autograd.grad(loss.sum(), start, retain_graph=True)
        attacked = start.detach() + threat.eps * threat.steepest(gradient)
        after = learner(threat.project(attacked, clean) if projected else attacked.clamp(0, 1))

        # Jensen–Shannon divergence keeps the two answers alike.
        middle = torch.logaddexp(before.log_softmax(dim=1), after.log_softmax(dim=1))
        apart = (divergence(before, middle) + divergence(after, middle)) / 2
        loss = self._cross_entropy(after, batch.labels, batch.uniform(learner.classes))
        return loss + self.weight * learner.progress_on_device * apart

    def _refresh_patterns(self, learner: Learner, batch: Batch) -> None:
        """For each class, the FGSM direction on a grey image."""
        patterns, draws = learner.state["patterns"], batch.common(learner.classes, learner.classes)
        labels, grey = torch.arange(len(patterns), device=draws.device), 0 * patterns + 0.5
        model = learner.model.eval()  # uncompiled, since this batch has another size
        gradient, _ = input_gradient(model, grey, lambda z: self._cross_entropy(z, labels, draws))
        model.train()
        patterns.copy_(learner.threat.steepest(gradient))

    def _cross_entropy(self, logits: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        """The other classes share `smoothing` in the proportions of `draws`."""
        others = (draws + 1e-9).scatter(1, labels[:, None], 0)
        others *= self.smoothing / others.sum(dim=1, keepdim=True)
        targets = others.scatter(1, labels[:, None], 1 - self.smoothing)
        return -(targets * logits.log_softmax(dim=1)).sum(dim=1)
