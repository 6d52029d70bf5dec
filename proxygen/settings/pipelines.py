"""Settings of the commands that take a whole pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from proxygen.settings.base import Settings, setting
from proxygen.settings.common import OnDevice, WritesFolder


class Pipelined(OnDevice, WritesFolder):
    pipeline: str = setting("A TOML file, or the name of a shipped one.", positional=True)
    set: Mapping[str, object] | None = setting(
        "STAGE.KEY=VALUE, or KEY=VALUE for the top level. STAGE is a table's name or a command. "
        "May be repeated.",
        default=None,
    )
    seed: int | None = setting("The seed of every stage.", default=None, at_least=0, below=2**63)


class Run(Pipelined):
    """Run a pipeline's stages in order, each into its own folder, on all of this machine's GPUs."""

    pilot: bool = setting("Run a small slice, and project the full job from it.", default=False)
    pilot_count: int = setting("The images in that slice.", default=512, at_least=2)
    only: str | None = setting("Run just the stage of this name.", default=None)
    processes: int | None = setting(
        "Processes that share each stage. Default: one for each GPU.", default=None, at_least=1
    )


class Submit(Pipelined):
    """Hand a pipeline to a cluster, as one job for each stage."""

    to: Literal["slurm", "kubernetes"] = setting("Submit to Slurm, or write Kubernetes Jobs.")
    dry_run: bool = setting("Write Slurm's scripts without submitting them.", default=False)
    image: str = setting("Kubernetes: the image built from docker/.", default="proxygen")
    volume: str = setting("Kubernetes: the claim of a ReadWriteMany volume.", default="proxygen")
    mount: Path | None = setting(
        "Kubernetes: where pods mount it. Default: above --out.", default=None
    )
    kubectl_image: str = setting(
        "Kubernetes: the image that starts each Job in turn.",
        default="registry.k8s.io/kubectl:v1.33.0",
    )


class Resources(Settings):
    """What a stage asks of a cluster."""

    workers: int = setting("Jobs that share a sharded stage.", default=1, at_least=1)
    gpus: int | None = setting(
        "GPUs a job. Default: one, if the stage can use it.", default=None, at_least=0
    )
    cpus: int = setting("Cores a job.", default=4, at_least=1)
    memory_gb: int = setting("Memory a job.", default=16, at_least=1)
    hours: float | None = setting(
        "Slurm: the time limit, at which it requeues.", default=None, at_least=0.1
    )
    partition: str | None = setting("Slurm: the partition.", default=None)
    account: str | None = setting("Slurm: the account.", default=None)
