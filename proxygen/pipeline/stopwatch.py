"""How long a piece of work takes for each image, from a fraction of a second of it."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from proxygen.attacks.pgd import input_gradient, wrong_class_odds
from proxygen.backend import Backend, Network
from proxygen.evaluation.suites import Attack
from proxygen.store.records import Bytes

_ENOUGH_SECONDS = 0.3


def seconds_each(work: Callable[[int], object], most: int) -> float:
    """`work` does as many images as it is asked to, and waits for their result."""
    count = min(2, most)
    work(count)  # a first call sets things up
    while True:
        start = time.perf_counter()
        work(count)
        seconds = time.perf_counter() - start
        if seconds > _ENOUGH_SECONDS or count == most:
            return seconds / count
        count = min(4 * count, most)


def gradient_seconds(network: Network, backend: Backend, pixels: Bytes) -> float:
    def work(count: int) -> object:
        images = backend.images(pixels[:count])
        labels = torch.zeros(count, dtype=torch.long, device=backend.device)
        return input_gradient(network, images, wrong_class_odds(labels))[0].cpu()

    return seconds_each(work, len(pixels))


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
