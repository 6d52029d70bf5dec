"""Reading and writing on a second thread, so that the device never waits for the disk."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


def prefetched[Key, Loaded](
    load: Callable[[Key], Loaded], keys: Iterable[Key]
) -> Generator[Loaded, None, None]:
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


class Background:
    """Runs one task at a time while the caller goes on. Its error comes out of the next call."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        self.wait()

    def submit(self, task: Callable[..., None], *arguments: object) -> None:
        self.wait()
        self._pending = self._thread.submit(task, *arguments)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
