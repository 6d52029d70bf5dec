"""What a training method is, and what it is given to work with."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from proxygen.attacks.pgd import Objective, ascend, projected_step, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, Network
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import FrozenCopy
from proxygen.methods.awp import backward_at_worst_weights
from proxygen.methods.batch import Batch
from proxygen.settings.base import Settings
from proxygen.store.records import Shape


@dataclass
class Learner:
    """The classifier in training. Call it for logits that carry gradients to its weights."""

    model: Classifier
    backend: Backend
    full_threat: Threat = field(default_factory=lambda: Threat("linf", 0.0))
    eps_warmup: float = 0.0
    full_attack_steps: int = 10
    attack_warmup: float | None = None
    awp: float | None = None
    attack_in_train_mode: bool = False
    label_smoothing: float = 0.0
    sources: list[Network] = field(default_factory=list)  # the --frozen models
    real_count: int = 0
    batch_size: int = 0
    progress: float = 0.0  # the share of the run that this step completes
    step: int = 0  # counting from 0
    # Saved in checkpoints. It must be equal on all ranks, and be updated in place.
    state: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._network = self.backend.prepare(self.model)
        self._step = self.backend.compile(projected_step)
        self._eps, self.progress_on_device = self.zeros(), self.zeros()
        self.set_progress(self.progress, self.step)

    def set_progress(self, progress: float, step: int) -> None:
        self.progress, self.step = progress, step
        self.progress_on_device.fill_(progress)
        self._eps.fill_(self.full_threat.eps * self._risen(self.eps_warmup))

    def _risen(self, warmup: float | None) -> float:
        return min(1, self.progress / warmup) if warmup else 1

    @property
    def attack_steps(self) -> int:
        """Those of a multi-step attack at this step."""
        return max(1, math.ceil(self.full_attack_steps * self._risen(self.attack_warmup)))

    def __call__(self, images: Tensor) -> Tensor:
        return self._network(images)

    @property
    def shape(self) -> Shape:
        assert self.model.shape
        return self.model.shape

    @property
    def classes(self) -> int:
        assert self.model.classes
        return self.model.classes.count

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.backend.device)

    @property
    def threat(self) -> Threat:
        """The threat model at this step. Under a warm-up ε is a tensor, so nothing recompiles."""
        if self.eps_warmup or self.attack_warmup:
            return replace(self.full_threat, eps=cast(float, self._eps))
        return self.full_threat

    @cached_property
    def _frozen(self) -> FrozenCopy:
        return FrozenCopy(self.model, self.backend, training=self.attack_in_train_mode)

    def frozen(self) -> Network:
        """The network to attack: the present weights, with no gradients for them. Once a step."""
        self._frozen.refresh()
        return self._frozen

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each image."""
        return functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.label_smoothing
        )

    def loss(self, images: Tensor, batch: Batch) -> Tensor:
        """Each image's cross-entropy against the batch's labels."""
        return self.cross_entropy(self(images), batch.labels)

    def loss_and_gradient(
        self, images: Tensor, batch: Batch, *, keep_graph: bool
    ) -> tuple[Tensor, Tensor]:
        """That loss and its gradient for the images, which `keep_graph` leaves differentiable."""
        loss = self.loss(images := images.detach().requires_grad_(), batch)
        return loss, torch.autograd.grad(loss.sum(), images, create_graph=keep_graph)[0]

    def pgd(self, batch: Batch) -> Tensor:
        """PGD examples from a uniform start."""
        start = self.threat.start(batch.images, batch)
        return self.ascend(start, batch, self.frozen(), wrong_class_odds(batch.labels))

    def ascend(
        self,
        start: Tensor,
        batch: Batch,
        network: Network,
        objective: Objective,
        threat: Threat | None = None,
    ) -> Tensor:
        """`attack_steps` projected steps, each compiled whole."""
        threat = threat or self.threat
        return ascend(
            network, batch.images, start, objective, threat, self.attack_steps, self._step
        )

    def step_from(
        self,
        start: Tensor,
        batch: Batch,
        network: Network,
        objective: Objective | None = None,
        *,
        length: float = 1.0,
    ) -> Tensor:
        """One step of `length` · ε, projected. From the clean images, that is FGSM."""
        objective, threat = objective or wrong_class_odds(batch.labels), self.threat
        # The live network updates its BatchNorm statistics, which a compiled gradient cannot.
        step = projected_step if network is self else self._step
        return step(network, batch.images, start, objective, threat, length * threat.eps)


class Method(Settings):
    """Subclass this with `setting` fields for its options, and write `attack`, `loss` or both.

    A method that does not fit those two writes `gradients` instead.
    """

    # The name that --method takes. A subclass that sets one can be chosen from Python by it.
    name: ClassVar[str] = ""
    # Whether the authors defined it for L2 as well as L∞.
    supports_l2: ClassVar[bool] = True
    # Whether validation attacks. If so, the best checkpoint is the most robust one.
    adversarial: ClassVar[bool] = True
    # Whether it can use compiled networks, which have one batch size and first derivatives only.
    compilable: ClassVar[bool] = True
    # The authors' choices for settings of the loop that the user leaves open.
    recipe: ClassVar[dict[str, Any]] = {}

    @property
    def steps_per_batch(self) -> int:
        """How many times `gradients` yields."""
        return 1

    def start(self, learner: Learner) -> None:
        """Put the method's own tensors in `learner.state`. A resumed run then overwrites them."""

    def phase(self, learner: Learner) -> Hashable | None:
        """Equal for steps in which Python decides alike, or None if it decides anew in each."""
        return 0

    def attack(self, learner: Learner, batch: Batch) -> Tensor:
        """The images to train on."""
        return batch.images

    def loss(self, learner: Learner, batch: Batch, attacked: Tensor) -> Tensor:
        """Each image's loss. It is compiled whole, so leave draws and `progress` to `attack`."""
        return learner.loss(attacked, batch)

    def gradients(self, learner: Learner, batch: Batch) -> Iterator[Tensor]:
        """Call `backward` as needed, and yield the loss once for each optimiser step."""
        yield self._backward(learner, batch, self.attack(learner, batch))

    def _backward(self, learner: Learner, batch: Batch, attacked: Tensor) -> Tensor:
        """Leave the gradient of `loss` on the weights, with any --awp, and return its mean."""
        losses = partial(learner.backend.compile(type(self).loss), self, learner, batch, attacked)
        if learner.awp:
            return backward_at_worst_weights(learner.model, losses, batch, learner.awp)
        return batch.backward(losses())

    def validated(self, learner: Learner, accuracy: float) -> None:
        """Called after each validation, with the accuracy that chooses the best checkpoint."""
