"""Progress with rate and time left: a bar on a terminal, plain lines in a log."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tqdm import tqdm

from proxygen.urls import as_typed

log = logging.getLogger("proxygen")


def _restore_urls(record: logging.LogRecord) -> bool:
    record.msg = as_typed(record.msg)
    return True


log.addFilter(_restore_urls)

SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, title: str, total: int, unit: str, *, done: int = 0) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = self.done_at_line = done
        self.first: tuple[float, int] | None = None  # the time and count of the first advance
        self.begin("")
        self.last_line = time.monotonic()
        self.bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            dynamic_ncols=True,
            delay=0.5,
            miniters=0,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar.disable and self.done > self.done_at_line:
            self._log_line()
        self.bar.close()

    def advance(self, amount: int) -> None:
        self.done += amount
        if amount and self.first is None:
            self.first = time.monotonic(), self.done
        if not self.bar.disable:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(amount)
        elif time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES:
            self._log_line()

    def begin(self, task: str) -> None:
        """Name what is being done for the units in hand."""
        self.note, self._task, self._passes = task, task, 0

    def count_passes(self, amount: int) -> None:
        """Show that task moving, while no unit is finished."""
        self._passes += amount
        self.note = f"{self._task}: {self._passes:,} passes".removeprefix(": ")
        self.advance(0)

    def _log_line(self) -> None:
        self.last_line, self.done_at_line = time.monotonic(), self.done
        parts = [f"{self.title}: {self.done:,}/{self.total:,} {self.unit}"]
        # The first batch may include minutes of compiling, which say nothing about the rest.
        if self.first and self.done > self.first[1]:
            rate = (self.done - self.first[1]) / (self.last_line - self.first[0])
            parts.append(f"{rate:,.2f}/s")
            if self.done < self.total:
                parts.append(f"{tqdm.format_interval((self.total - self.done) / rate)} left")
        log.info(", ".join([*parts, self.note] if self.note else parts))


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(level + record.getMessage(), file=sys.stderr)


@contextmanager
def silenced() -> Iterator[None]:
    """For a trial of a few steps, whose accuracies mean nothing, and nor do warnings about them."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def log_to_stderr() -> None:
    """Under torchrun only the first rank reports progress, and all report trouble."""
    # tqdm would make a lock between processes, which leaks when one is killed.
    tqdm.set_lock(threading.RLock())
    log.addHandler(_AboveBars())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    log.propagate = False
