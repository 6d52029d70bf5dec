"""One process for each of this machine's GPUs, sharing a stage as they would under torchrun."""

import os
import signal
import socket
import subprocess
import sys
import time

from proxygen import stopping
from proxygen.errors import REFUSED, STOPPED, Fault, Refused, Stopped
from proxygen.pipeline.steps import Step
from proxygen.settings.common import OnDevice, Sharded
from proxygen.settings.training import Training

# A job that trains on several nodes sets this to their number, and MASTER_ADDR and MASTER_PORT.
NODES_VARIABLE = "PROXYGEN_NODES"

_SECONDS_TO_STOP = 30


def process_count(step: Step, asked: int | None) -> int:
    """The processes that share a stage, on all of the job's nodes."""
    if "RANK" in os.environ or not isinstance(step.settings, Sharded | Training):
        return 1
    if isinstance(step.settings, Sharded) and step["worker"]:
        return 1  # all of them would do that one share
    return _node_count() * (asked or _gpu_count(step) or 1)


def _node_count() -> int:
    return int(os.environ.get(NODES_VARIABLE, 1))


def _gpu_count(step: Step) -> int:
    if not isinstance(step.settings, OnDevice) or step["device"] not in (None, "cuda"):
        return 0
    import torch  # the command line loads this module before it knows that torch is needed

    # torch also counts GPUs whose driver is too old for it.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def run_in_processes(arguments: list[str], count: int, *, in_array: bool) -> None:
    """Run this node's share of `count` processes.

    Unless this job is `in_array`, the processes share all the work and not just its part.
    """
    with stopping.deferred():
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "proxygen", *arguments],
                env=environment,
                stdout=subprocess.DEVNULL,
            )
            for environment in _environments(count, in_array)
        ]
        wait_for(children)
    failures = [child.returncode for child in children if child.returncode]
    if REFUSED in failures:
        raise Refused("A process of this stage failed. Its message is above.")
    # The others stop when one crashes, so the crash decides.
    if crashes := [status for status in failures if status != STOPPED]:
        endings = dict.fromkeys(map(_ending, crashes))
        raise Fault(f"A process of this stage ended with {' and another with '.join(endings)}")
    if failures:
        raise Stopped


def _environments(count: int, in_array: bool) -> list[dict[str, str]]:
    hidden = () if in_array else ("SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX")
    shared = {name: value for name, value in os.environ.items() if name not in hidden}
    here = count // _node_count()
    if here < count:
        node = int(os.environ.get("JOB_COMPLETION_INDEX") or os.environ["SLURM_PROCID"])
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            node, port = 0, probe.getsockname()[1]
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared["WORLD_SIZE"] = str(count)
    # A Slurm job has fewer cores than its machine.
    shared.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // here)))
    return [
        shared | {"RANK": str(node * here + rank), "LOCAL_RANK": str(rank)} for rank in range(here)
    ]


def _ending(status: int) -> str:
    return f"status {status}" if status > 0 else f"signal {-status} ({signal.strsignal(-status)})"


def wait_for(children: list[subprocess.Popen[bytes]]) -> None:
    """Until all have ended. A failure of one, or a signal, stops the rest."""
    try:
        statuses: list[int | None] = [None]
        while None in statuses and not any(statuses) and not stopping.requested():
            time.sleep(0.05)
            statuses = [child.poll() for child in children]
    finally:
        _stop(children)


def _stop(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
