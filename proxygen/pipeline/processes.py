"""One process for each of this machine's GPUs, sharing a stage as they would under torchrun."""

import os
import signal
import socket
import subprocess
import sys
import time

from proxygen import stopping
from proxygen.errors import STOPPED, Refused, Stopped
from proxygen.pipeline.steps import Step
from proxygen.settings.common import OnDevice, Sharded
from proxygen.settings.training import Training

_SECONDS_TO_STOP = 30


def process_count(step: Step, asked: int | None) -> int:
    if "RANK" in os.environ or not isinstance(step.settings, Sharded | Training):
        return 1
    if asked or not isinstance(step.settings, OnDevice) or step["device"] not in (None, "cuda"):
        return asked or 1
    import torch  # the command line loads this module before it knows that torch is needed

    return max(1, torch.cuda.device_count())


def run_in_processes(arguments: list[str], count: int, *, in_array: bool) -> None:
    """Unless this job is `in_array`, the processes share all the work and not just its part."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hidden = () if in_array else ("SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // count)))

    with stopping.deferred():
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "proxygen", *arguments],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.DEVNULL,
            )
            for rank in range(count)
        ]
        try:
            statuses: list[int | None] = [None]
            while None in statuses and not any(statuses) and not stopping.requested():
                time.sleep(0.05)
                statuses = [child.poll() for child in children]
        finally:
            _stop(children)
    failures = [child.returncode for child in children if child.returncode]
    # One that was signalled or killed is worth another try; one that refused or crashed is not.
    if any(0 < status != STOPPED for status in failures):
        raise Refused("A process of this stage failed. Its message is above.")
    if failures:
        raise Stopped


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
