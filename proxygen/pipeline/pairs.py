"""On a CPU, a model and its baseline run side by side, and then so do their tests.

Small networks make poor use of more threads, so each stage gets a process and half of them.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch

from proxygen import stopping
from proxygen.commands import COMMANDS
from proxygen.errors import STOPPED, Stopped
from proxygen.methods.registry import is_callers_own
from proxygen.pipeline.processes import process_count, wait_for
from proxygen.pipeline.steps import Step
from proxygen.progress import log, log_to_stderr
from proxygen.settings.parsing import Given
from proxygen.settings.pipelines import Run
from proxygen.store.folder import Folder

Pair = tuple[Step, Step]


def pairs_among(steps: Mapping[str, Step], settings: Run) -> list[Pair]:
    """Stages that will take about as long as each other, so that no thread is left idle."""
    if settings.processes or settings.reuse or torch.get_num_threads() < 2:
        return []
    pairs: list[Pair] = []
    for first, second in pairwise(steps.values()):
        is_taken = any(first in pair for pair in pairs)
        if second.twin != first.name or first.name in second.needs or is_taken:
            continue
        tests_a_pair = first.command == "evaluate" and any(
            a.name in first.needs and b.name in second.needs for a, b in pairs
        )
        if (first.command == "train" or tests_a_pair) and _can_move(first) and _can_move(second):
            pairs.append((first, second))
    return [pair for pair in pairs if _are_level(pair)]


def _can_move(step: Step) -> bool:
    """To one other process on this CPU, which would not know the caller's own objects."""
    return (
        (step["device"] or ("cuda" if torch.cuda.is_available() else "cpu")) == "cpu"
        and process_count(step, None) == 1
        and not any(isinstance(each, Given) for each in _values(step))
        and not (step.command == "train" and is_callers_own(step["method"]))
    )


def _values(step: Step) -> Iterator[object]:
    for value in vars(step.settings).values():
        yield from value if isinstance(value, tuple) else [value]


def _are_level(pair: Pair) -> bool:
    """One that was begun keeps its threads even if the other is done, and so its exact result."""
    begun = [folder for step in pair if (folder := Folder.find(step["out"]))]
    return not (begun and all(folder.is_complete() for folder in begun))


@contextmanager
def half_the_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(threads // 2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def run_pair(pair: Iterable[Step]) -> None:
    """If either fails, both stop. The caller runs each again, and so meets the error itself."""
    threads = str(torch.get_num_threads() // 2)
    environment = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    with stopping.deferred(), ExitStack() as stack:
        children = []
        for step in pair:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
            )
            children.append(stack.enter_context(child))
            assert child.stdin and child.stdout
            pickle.dump((step.command, step.values), child.stdin)
            relay = threading.Thread(target=_relay, args=(step.name, child.stdout))
            relay.start()
            stack.callback(relay.join)
            stack.callback(child.stdin.close)
        wait_for(children)
    if any(child.returncode for child in children):
        log.info("They did not finish side by side, so they go on one at a time.")


def _relay(name: str, lines: Iterable[bytes]) -> None:
    for line in lines:
        text = line.decode(errors="replace").rstrip()
        level = logging.WARNING if text.startswith("warning: ") else logging.INFO
        log.log(level, f"{name}: {text.removeprefix('warning: ')}")


def _end_with_parent() -> None:
    """Even a parent that is killed closes the pipe. An orphan would keep its folder locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(STOPPED)


def _serve() -> None:
    log_to_stderr()
    command, values = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        stopping.stop_on_signals()
        COMMANDS[command].load()(**values)
    except Stopped:
        os._exit(STOPPED)
    except Exception as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve()
