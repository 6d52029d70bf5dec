"""Jobs as Slurm batch scripts, submitted with dependencies on each other."""

import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from proxygen.cluster.jobs import Job
from proxygen.errors import STOPPED, Refused

# Slurm requeues a pre-empted job itself. At the time limit it only warns, with SIGUSR1.
_BODY = """\
{command} &
stage=$!
trap 'out_of_time=1; kill -USR1 $stage' USR1
trap 'kill -TERM $stage' TERM
# A trapped signal ends `wait` early, so wait until the stage has really gone.
while kill -0 $stage 2>/dev/null; do wait $stage; done
wait $stage
status=$?
if [ $status = {stopped} ] && [ -n "$out_of_time" ]; then
    task=${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
    scontrol requeue "${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}$task"
fi
exit $status
"""


def script(job: Job) -> str:
    resources = job.resources
    options = {
        "job-name": f"proxygen-{job.name}",
        "array": f"0-{resources.workers - 1}" if resources.workers > 1 else None,
        "gpus-per-node": resources.gpus,
        "cpus-per-task": resources.cpus,
        "mem": f"{resources.memory_gb}G",
        "time": resources.hours and math.ceil(60 * resources.hours),
        "partition": resources.partition,
        "account": resources.account,
        "signal": "B:USR1@120",
        "open-mode": "append",
        "kill-on-invalid-dep": "yes",
    }
    lines = ["#!/bin/bash", "#SBATCH --requeue"]
    for name, value in options.items():
        if value and not re.fullmatch(r"[\w.,:@+-]+", str(value)):
            raise Refused(
                f"Slurm's {name} cannot be {value!r}. Use letters, digits and - _ . only."
            )
        lines += [f"#SBATCH --{name}={value}"] if value else []
    command = shlex.join([sys.executable, "-m", "proxygen", *job.arguments])
    return "\n".join([*lines, "", _BODY.format(command=command, stopped=STOPPED)])


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise Refused("There is no sbatch here. Submit from a login node, or give --dry-run.")


def submit_scripts(jobs: list[Job], scripts: dict[str, Path]) -> dict[str, str]:
    """Each job's id. If Slurm refuses one, those before it are withdrawn."""
    ids: dict[str, str] = {}
    for job in jobs:
        # In a log's path, % is Slurm's own syntax.
        log = str(scripts[job.name].absolute().with_suffix("")).replace("%", "%%")
        options = [f"--output={log}-%a.log" if job.resources.workers > 1 else f"--output={log}.log"]
        if job.needs:
            options.append("--dependency=afterok:" + ":".join(ids[name] for name in job.needs))
        result = subprocess.run(
            ["sbatch", "--parsable", *options, scripts[job.name].absolute()],
            capture_output=True,
            text=True,
        )
        if result.returncode:
            if ids:
                subprocess.run(["scancel", *ids.values()])
            raise Refused(
                f"Slurm refused [{job.name}]: {result.stderr.strip()}. Check its `resources`."
            )
        ids[job.name] = result.stdout.strip().split(";")[0]
    return ids
