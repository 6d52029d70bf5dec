"""Timing whole jobs, each contender in a process of its own."""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from proxygen.commands import COMMANDS
from proxygen.progress import Progress
from proxygen.settings.base import flag

H100_FLOPS = 798e12
COLUMNS = ("Work", "By", "Rate", "Spread", "× stock", "× tuned", "Start-up", "Memory", "Of floor")


# The first batches compile, fill caches and record CUDA graphs, so the steady rate follows them.
WARM_BATCHES = 4 if torch.cuda.is_available() else 2
_ticks = []


@dataclass(frozen=True)
class Case:
    title: str
    amount: int
    unit: str
    contenders: dict[str, Callable[[Path], object]]  # each does the whole job into a new folder
    # Given each one's folder, raises if they disagree. It may return a line to print.
    check: Callable[[dict[str, Path]], str | None]
    flops: float = 0  # for each unit
    # Whether to take the rate between the batches of one long job, or that of whole short ones.
    steady: bool = False


@dataclass(frozen=True)
class Timing:
    seconds: float  # for the case's amount
    spread: float  # between repeats, or between the thirds of a steady job
    start_up: float  # what the first job took beyond `seconds`
    peak_bytes: int


def tick(amount):
    """A contender has finished a batch, or queued it on a GPU, which then tells the time."""
    if torch.cuda.is_initialized():
        (moment := torch.cuda.Event(enable_timing=True)).record()
    else:
        moment = time.perf_counter()
    _ticks.append((moment, amount))


def _seconds_between(first, second):
    return second - first if isinstance(first, float) else first.elapsed_time(second) / 1000


def in_python(command, settings, out):
    advance = Progress.advance

    def ticking(progress, amount):
        if progress.title == command:
            tick(amount)
        advance(progress, amount)

    with mock.patch.object(Progress, "advance", ticking):
        COMMANDS[command].load()(**settings, out=out)


def command_line(command, settings, out=None):
    """Run a command as a user does. Returns its peak resident memory in bytes."""
    declared = COMMANDS[command].settings.__dataclass_fields__
    arguments = [sys.executable, "-m", "proxygen", *command.split()]
    for name, value in (settings | ({"out": out} if out else {})).items():
        for each in value if isinstance(value, list) else [value]:
            option = flag(name) if each is True else f"{flag(name)}={each}"
            arguments.append(str(each) if declared[name].metadata["positional"] else option)
    # The kernel's own count for a child would start from this process's memory.
    process = subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    peak = 0
    while True:
        peak = max(peak, peak_memory(process.pid))
        try:
            _, errors = process.communicate(timeout=0.02)
            break
        except subprocess.TimeoutExpired:
            continue
    if process.returncode:
        raise RuntimeError(errors)
    return peak


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def both_interfaces(command, **settings):
    return {
        "proxygen, Python": partial(in_python, command, settings),
        "proxygen, command": partial(command_line, command, settings),
    }


def _time(job, out, repeats, steady):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{out}.compiled"  # each compiles from nothing
    seconds, peak = [], 0
    for _ in range(1 if steady else 1 + repeats):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        start = time.perf_counter()
        peak = job(out)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()

    stretches = seconds[1:] or seconds
    typical = statistics.median(stretches)
    if steady:
        times, amounts = np.array([(_seconds_between(_ticks[0][0], at), n) for at, n in _ticks]).T
        done = amounts.cumsum()
        marks = np.linspace(WARM_BATCHES - 1, len(times) - 1, 4).astype(int)
        stretches = np.diff(times[marks]) / np.diff(done[marks]) * done[-1]
        typical = np.ptp(times[marks]) / np.ptp(done[marks]) * done[-1]
    spread = np.ptp(stretches) / typical
    return Timing(typical, spread, seconds[0] - typical, peak or peak_memory(os.getpid()))


def run_case(case, root, repeats):
    """Print a table row for each contender."""
    timings, folders = {}, {name: root / str(number) for number, name in enumerate(case.contenders)}
    for name, job in case.contenders.items():
        spin = nullcontext() if name.startswith("proxygen") else _default_spinning()
        with spin, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timings[name] = process.submit(_time, job, folders[name], repeats, case.steady).result()
    on_h100 = torch.cuda.is_available() and "H100" in torch.cuda.get_device_name()
    for name, timing in timings.items():
        rate = case.amount / timing.seconds
        cells = [
            case.title if name == next(iter(timings)) else "",
            name,
            f"{rate:,.{0 if rate > 100 else 1 if rate > 10 else 2}f} {case.unit}/s",
            f"{timing.spread:.0%}" if timing.spread else "",
            *(
                f"{timings[peer].seconds / timing.seconds:.2f}" if peer in timings else ""
                for peer in ("stock", "tuned")
            ),
            f"{timing.start_up:.1f} s",
            f"{timing.peak_bytes / 1e6:,.0f} MB",
            f"{rate * case.flops / H100_FLOPS:.0%}" if on_h100 and case.flops else "",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    if remark := case.check(folders):
        print(remark, flush=True)


def _default_spinning():
    """Importing proxygen shortens the spinning of idle threads. The baselines keep OpenMP's own."""
    return mock.patch.dict(os.environ, GOMP_SPINCOUNT="300000")


def print_header(*titles):
    print("| " + " | ".join(titles) + " |\n|" + " --- |" * len(titles), flush=True)
