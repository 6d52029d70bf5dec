"""Stopping on a signal: at once, unless a stage has asked to reach a checkpoint first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from proxygen.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_requested = threading.Event()
_deferred = threading.Event()


def stop_on_signals() -> None:
    """Take over this process's signals. The command line does; the Python API leaves them alone."""
    for number in SIGNALS:
        signal.signal(number, _handle)


def _handle(number: int, frame: object) -> None:
    # Launchers repeat a signal, and the second must not cut short the work of the first.
    first = not _requested.is_set()
    _requested.set()
    if first and not _deferred.is_set():
        raise Stopped


def request() -> None:
    """Stop as if this process had been signalled too."""
    _requested.set()


def requested() -> bool:
    return _requested.is_set()


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block a signal only makes `requested` true."""
    _deferred.set()
    try:
        yield
    finally:
        _deferred.clear()
    if requested():
        raise Stopped
