"""`proxygen submit`"""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from proxygen.cluster import kubernetes, slurm
from proxygen.cluster.jobs import plan_jobs
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.pipeline.document import pipeline_text, run_arguments
from proxygen.pipeline.sweep import Sweep, read_sweep
from proxygen.settings.cluster import Submit
from proxygen.store import files
from proxygen.tables import table
from proxygen.urls import is_remote

# The dot keeps its name apart from any stage's.
_JOBS_FOLDER = "jobs.d"


@dataclass(frozen=True)
class Submitted:
    files: list[str]
    job_ids: dict[str, str]  # empty unless Slurm took them

    def __str__(self) -> str:
        if self.job_ids:
            return table(["stage", "job"], self.job_ids.items())
        if self.files[0].endswith(".yaml"):
            return shlex.join(["kubectl", "apply", "-f", self.files[0]])
        return "\n".join(self.files)


@stage(Submit)
def submit(settings: Submit) -> Submitted:
    reused = [str(_absolute(Path(each))) for each in settings.reuse]
    settings = replace(settings, out=_absolute(settings.out), reuse=reused)
    sweep, text = read_sweep(settings), pipeline_text(settings.pipeline)
    steps, in_bucket = sweep.steps, is_remote(settings.out)
    # kubectl and sbatch read local files, and Slurm's logs go beside them.
    own_name = f"{settings.out.name}-{files.digest(str(settings.out))[:6]}"
    directory = (
        Path(_JOBS_FOLDER, own_name).absolute() if in_bucket else settings.out / _JOBS_FOLDER
    )

    if settings.to == "kubernetes":
        mount = _mount(settings)
        jobs = plan_jobs(steps, run_arguments(settings, kubernetes.PIPELINE_FILE), settings.out)
        path, is_new = directory / "kubernetes.yaml", not in_bucket and not settings.out.exists()
        user = kubernetes.pod_user(settings, mount)
        _write(sweep, {path: kubernetes.manifest(jobs, text, settings, mount, user)})
        if is_new and os.geteuid() == 0:
            _hand_over(settings.out, user)
        return Submitted([str(path)], {})

    if not settings.dry_run:
        slurm.require_sbatch()
    # Named by its contents, so that a later submission cannot change jobs that are still queued.
    copy = directory / f"pipeline-{files.digest(text)[:8]}.toml"
    jobs = plan_jobs(steps, run_arguments(settings, str(copy)), settings.out)
    scripts = {job.name: directory / f"{job.name}.sh" for job in jobs}
    _write(sweep, {copy: text} | {scripts[job.name]: slurm.script(job) for job in jobs})
    ids = {} if settings.dry_run else slurm.submit_scripts(jobs, scripts)
    return Submitted(list(map(str, scripts.values())), ids)


def _absolute(path: Path) -> Path:
    return path if is_remote(path) else path.absolute()


def _mount(settings: Submit) -> Path | None:
    """A run in a bucket needs a volume only for inputs that are on one."""
    mount = settings.mount or (None if is_remote(settings.out) else settings.out.parent)
    mount = mount and mount.absolute()
    for name, path in [("--out", settings.out), *(("--reuse", Path(it)) for it in settings.reuse)]:
        seen = mount and mount != Path("/") and path.is_relative_to(mount)
        if not (seen or is_remote(path)):
            raise Refused(f"{name} must lie in the folder at which pods mount the volume, --mount.")
    return mount


def _write(sweep: Sweep, contents: dict[Path, str]) -> None:
    with sweep.claim().lock():
        for path, content in contents.items():
            files.write_if_changed(path, content.encode(errors="surrogateescape"))


def _hand_over(out: Path, user: kubernetes.User) -> None:
    """Pods that do not run as root could not write a folder that root has just made."""
    try:
        for path in [*out.rglob("*"), out]:
            os.chown(path, *user, follow_symlinks=False)
    except PermissionError:  # NFS takes root for nobody
        raise Refused(
            f"Cannot give {out} to the pods' user, {user.uid}. Submit as that user, or run this "
            "again without --user for pods that run as the folder's owner."
        ) from None
