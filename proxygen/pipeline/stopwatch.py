"""How long a step, a pass or an attack takes, from a second or so of it."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import torch
from torch import Tensor

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.backend import Backend, Network, measuring, own_random_state
from proxygen.evaluation.suites import Attack
from proxygen.ranks import Ranks
from proxygen.settings.training import ClassifierTraining
from proxygen.store.records import Bytes, Shape
from proxygen.training.classifier import VALIDATION_ATTACK_STEPS, ClassifierJob
from proxygen.training.loop import Loop, Setup

_ENOUGH_SECONDS, _TRAINING_SECONDS = 0.3, 1.5
# Its multiples fill [0, 1) evenly, however few are taken.
_GOLDEN = (math.sqrt(5) - 1) / 2


def seconds_each(work: Callable[[int], object], most: int) -> float:
    """For each image of a call with `most`. `work` does as many as it is asked to, and waits."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        work(count)
        return time.perf_counter() - start

    work(1)  # a first call sets things up
    count, seconds = 1, (least := timed(1))
    # A call may have a large cost of its own. Neither that nor its noise is each image's.
    while count < most and seconds - least <= max(_ENOUGH_SECONDS, least / 2):
        seconds = timed(count := min(4 * count, most))
    if count < most:
        seconds = least + (seconds - least) * (most - 1) / (count - 1)
    return seconds / most


@torch.no_grad()
def forward_seconds(network: Network, backend: Backend, shape: Shape, most: int) -> float:
    def work(count: int) -> object:
        return network(torch.rand(count, *shape, device=backend.device)).cpu()

    with own_random_state(backend.device), measuring():
        return seconds_each(work, most)


def _gradient_seconds(network: Network, backend: Backend, pixels: Bytes) -> float:
    def work(count: int) -> object:
        images = backend.images(pixels[:count])
        labels = torch.zeros(count, dtype=torch.long, device=backend.device)
        return input_gradient(network, images, wrong_class_odds(labels))[0].cpu()

    return seconds_each(work, len(pixels))


def step_seconds(loop: Loop) -> float:
    """The mean over steps from all through the run, since a warm-up makes the first ones cheap."""
    state, seconds, taken = loop.state, 0.0, 0
    loop.job.model.train()
    with (
        own_random_state(loop.job.backend.device),
        closing(loop.batches.stream(itertools.count(), Ranks())) as batches,
    ):
        while loop.recipe.steps and seconds <= _TRAINING_SECONDS:
            start, tried = time.perf_counter(), state.batches
            before = state.step = int(tried * _GOLDEN % 1 * loop.recipe.steps)
            loop.step(next(batches))
            loop.step.losses.tolist()  # waits for the device
            if tried and not loop.step.prepared_graph:  # the first step sets things up too
                seconds, taken = seconds + time.perf_counter() - start, taken + state.step - before
    return seconds / taken if taken else 0.0


def validation_seconds(setup: Setup, full: object) -> float:
    job, images = setup.job, setup.images.validation
    if not (isinstance(job, ClassifierJob) and isinstance(full, ClassifierTraining) and images):
        return 0.0
    assert full.steps and full.validate_every
    backend = Backend(job.backend.device)
    each = _gradient_seconds(job.learner.frozen(), backend, images.first(64).pixels)
    gradients = 1 + VALIDATION_ATTACK_STEPS * (job.score == "robust_accuracy")
    count = min(len(images), full.validation_count)
    return math.ceil(full.steps / full.validate_every) * count * gradients * each


class _Enough(Exception):
    pass


class AttackTimer:
    """Times the real attacks on networks that they never break, and cuts them short."""

    def __init__(self) -> None:
        self._calls: list[tuple[float, int]] = []  # when, and with how many images

    def unbreakable(self, network: Network) -> Network:
        """The same arithmetic, with the first class always ahead."""
        return partial(self._forward, network)

    def seconds_a_pass(self, attack: Attack, images: Tensor) -> float:
        """For each image, with all that the attack does between passes."""
        self._calls.clear()
        numbers = torch.arange(len(images), device=images.device)
        start = time.perf_counter()
        with suppress(_Enough), torch.no_grad():
            attack(images, 0 * numbers, numbers)
        # The first calls set things up, if there are others.
        timed = self._calls[2:] or [(start, len(images))]
        return (time.perf_counter() - timed[0][0]) / sum(count for _, count in timed)

    def _forward(self, network: Network, images: Tensor) -> Tensor:
        now, timed = time.perf_counter(), self._calls[2:]
        # After an even number, since FAB's passes take turns with and without a gradient.
        if timed and len(timed) % 2 == 0 and now - timed[0][0] > _ENOUGH_SECONDS:
            raise _Enough
        self._calls.append((now, len(images)))
        logits = network(images)
        bounded = logits / (1 + logits.abs())
        return torch.cat([bounded[:, :1] + 3, bounded[:, 1:]], dim=1)
