"""Reading and writing on a second thread, so that the device never waits for the disk."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from proxygen.store.folder import Folder
from proxygen.store.receipts import Part

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


def prefetched(load: Callable[[Key], Loaded], keys: Iterable[Key]) -> Iterator[Loaded]:
    """Like `map`, but one item ahead."""
    with ThreadPoolExecutor(1) as thread:
        previous = None
        for key in keys:
            following = thread.submit(load, key)
            if previous:
                yield previous.result()
            previous = following
        if previous:
            yield previous.result()


class Publisher:
    """Encodes and publishes one part while the caller computes the next."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._clock = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        self._wait()

    def submit(self, index: int, part: Part | Callable[[], Part]) -> None:
        """Give a function in place of the part to have it encoded in the background too."""
        self._wait()
        started, self._clock = self._clock, time.monotonic()
        seconds = self._clock - started
        self._pending = self._thread.submit(
            lambda: self._folder.publish(index, part() if callable(part) else part, seconds)
        )

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
