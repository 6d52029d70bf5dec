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
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from proxygen.commands import COMMANDS
from proxygen.settings.base import flag

H100_FLOPS = 798e12


@dataclass(frozen=True)
class Case:
    title: str
    amount: int
    unit: str
    contenders: dict[str, Callable[[Path], object]]  # each does the whole job into a new folder
    check: Callable[[dict[str, Path]], None]  # given each one's folder, raises if they disagree
    flops: float = 0  # for each unit


@dataclass(frozen=True)
class Timing:
    first: float  # with compilation and cold caches
    repeats: list[float]
    peak_bytes: int

    @property
    def median(self):
        return statistics.median(self.repeats)


def in_python(command, settings, out):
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


def _time(job, out, repeats):
    seconds, peak = [], 0
    for _ in range(1 + repeats):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        start = time.perf_counter()
        peak = job(out)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()
    return Timing(seconds[0], seconds[1:], peak or peak_memory(os.getpid()))


def run_case(case, root, repeats):
    """Print a table row for each contender."""
    timings, folders = {}, {name: root / str(number) for number, name in enumerate(case.contenders)}
    for name, job in case.contenders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timings[name] = process.submit(_time, job, folders[name], repeats).result()
    case.check(folders)
    on_h100 = torch.cuda.is_available() and "H100" in torch.cuda.get_device_name()
    for name, timing in timings.items():
        rate = case.amount / timing.median
        cells = [
            case.title if name == next(iter(timings)) else "",
            name,
            f"{rate:,.{0 if rate > 100 else 1}f} {case.unit}/s",
            f"{np.ptp(timing.repeats) / timing.median:.0%}" if repeats > 1 else "",
            *(
                f"{timings[peer].median / timing.median:.2f}" if peer in timings else ""
                for peer in ("stock", "tuned")
            ),
            f"{timing.first:.1f} s",
            f"{timing.peak_bytes / 1e6:,.0f} MB",
            f"{rate * case.flops / H100_FLOPS:.0%}" if on_h100 and case.flops else "",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*titles):
    print("| " + " | ".join(titles) + " |\n|" + " --- |" * len(titles), flush=True)
