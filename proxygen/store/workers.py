"""Which parts of a folder fall to this process. Workers share a disk and nothing else."""

import os
import re
from dataclasses import dataclass
from typing import Self

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.store.folder import Folder


@dataclass(frozen=True)
class Worker:
    index: int = 0
    count: int = 1

    @classmethod
    def choose(cls, given: str | None) -> Self:
        """The worker given as I/N, or else the one that the launcher's environment describes."""
        if given is None:
            return cls._from_environment()
        match = re.fullmatch(r"(\d+)/(\d+)", given.strip())
        if not match or int(match[1]) >= int(match[2]):
            raise Refused(f"--worker must be I/N with I from 0 to N - 1, as in 0/4, not {given!r}.")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def _from_environment(cls) -> Self:
        def variable(name: str, default: int) -> int:
            return int(os.environ.get(name, default))

        job, jobs = 0, 1
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            first, stride = (
                variable("SLURM_ARRAY_TASK_MIN", 0),
                variable("SLURM_ARRAY_TASK_STEP", 1),
            )
            job = (variable("SLURM_ARRAY_TASK_ID", 0) - first) // stride
            jobs = variable("SLURM_ARRAY_TASK_COUNT", 1)
        elif "JOB_COMPLETION_INDEX" in os.environ:
            # Kubernetes tells a pod its index, but not how many there are.
            job, jobs = variable("JOB_COMPLETION_INDEX", 0), variable("JOB_COMPLETIONS", 0)
        if job >= jobs:
            raise Refused(
                "This job's share is unclear: a Slurm array must be one range, and an Indexed Job "
                "must set JOB_COMPLETIONS. Or give --worker I/N."
            )
        ranks = variable("WORLD_SIZE", 1)
        return cls(job * ranks + variable("RANK", 0), jobs * ranks)

    def todo(self, folder: Folder) -> list[int]:
        """This worker's unfinished parts."""
        share = range(self.index, len(folder.plan), self.count)
        if self.count > 1:
            log.info(f"worker {self.index}/{self.count}: {len(share)} of {len(folder.plan)} shards")
        return [index for index in share if not folder.finished(index)]
