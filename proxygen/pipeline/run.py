"""`proxygen run`"""

import math
import os
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from proxygen.commands import COMMANDS, stage
from proxygen.errors import Refused
from proxygen.evaluation.intervals import with_interval
from proxygen.pipeline.document import run_arguments
from proxygen.pipeline.processes import process_count, run_in_processes
from proxygen.pipeline.steps import BUDGET, Step
from proxygen.pipeline.sweep import Sweep, read_sweep
from proxygen.progress import log
from proxygen.settings.base import suggest
from proxygen.settings.common import Sharded
from proxygen.settings.pipelines import Run
from proxygen.store.files import require_space
from proxygen.store.folder import Folder
from proxygen.store.parts import Worker, planned_count
from proxygen.store.reuse import offering
from proxygen.tables import table

if TYPE_CHECKING:
    from proxygen.evaluation.sweep import SweepRow
    from proxygen.pipeline.pilot import Projection
    from proxygen.pipeline.plan import Plan

# Sampling a little more than the keep rate suggests usually saves another round.
_SPARE = 1.02
# Before a key of --set, for the processes that share one stage: its name may be a sweep's.
_THIS_STAGE = "."


@dataclass(frozen=True)
class Ran:
    out: str
    stages: dict[str, Any]  # each stage's own result
    comparison: list[dict[str, Any]]  # a row for each evaluation
    report: str | None = None
    # Robust accuracy with the proxy less without it, paired by image, and its 95% interval.
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    # Of a model and its baseline, the stage that is more robust on validation images.
    better_model: str | None = None
    findings: list[str] = field(default_factory=list)  # that in words, and any warnings
    sweep: list["SweepRow"] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.comparison:
            return f"{self.out}: done" + (f"; see {self.report}" if self.report else "")
        rows = [
            [
                row["trained_on"],
                with_interval(row["clean_accuracy"], row["clean_interval"]),
                with_interval(row["robust_accuracy"], row["robust_interval"]),
                f"{row['suite']}, {row['norm']} ε = {row['eps']:.4g}",
                row["count"],
                row["stage"],
            ]
            for row in self.comparison
        ]
        header = ["trained on", "clean (95%)", "robust (95%)", "attack", "images", "stage"]
        scored = dict.fromkeys(f"Scored on {row['scored_on']}." for row in self.comparison)
        if self.sweep:
            attacks = dict.fromkeys(f"Under {row[3]}." for row in rows)
            header, rows = self.sweep[0].header(), [row.cells() for row in self.sweep]
            scored = {"± is the standard deviation over seeds.": None} | attacks | scored
        return "\n".join([table(header, rows), *scored, *self.findings])


@stage(Run)
def run(settings: Run) -> "Ran | Projection | Plan":
    overrides = settings.set or {}
    changes = {key[1:]: overrides[key] for key in overrides if key.startswith(_THIS_STAGE)}
    others = {key: overrides[key] for key in overrides if not key.startswith(_THIS_STAGE)}
    sweep = read_sweep(replace(settings, set=others) if settings.only else settings)
    steps = sweep.steps
    if settings.only and settings.only not in steps:
        raise Refused(f"--only names no stage. {suggest(settings.only, list(steps))}")
    if not settings.only and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise Refused(
            "`run` starts a process for each GPU itself. Leave out torchrun, or give --only."
        )
    deadline = _deadline(settings)
    if settings.plan:
        return _plan(settings, sweep, deadline)
    if deadline:
        sweep = _within_budget(settings, sweep, deadline)
        steps = sweep.steps
    folder, runner = sweep.claim(), Runner(settings, sweep)
    if settings.only:
        step = steps[settings.only]
        if step.kept and Worker.choose(step["worker"]).count == 1:
            # It goes on as a whole run would, which may have been stopped while topping up.
            runner = Runner(replace(settings, only=None), sweep)
            for each in (step.upstream(steps, "sample"), step.upstream(steps, "label"), step):
                assert each
                runner.perform(runner.as_planned(each))
            runner.top_up(step)
        else:
            runner.perform(runner.as_planned(step).changed(**changes))
        return Ran(str(settings.out), runner.results, [])

    # These load libraries that the command line starts without.
    from proxygen.evaluation.gain import gain_among
    from proxygen.evaluation.sweep import sweep_rows
    from proxygen.pipeline.pairs import pairs_among, run_pair
    from proxygen.pipeline.pilot import pilot
    from proxygen.pipeline.pools import require_disk

    imports = _imports(sweep)
    for step in imports:
        runner.perform(step)
    if settings.pilot:
        return pilot(steps, runner.perform, settings)
    require_disk(steps, settings.out)
    pairs = {pair[0].name: pair for pair in pairs_among(steps, settings)}
    for step in steps.values():
        if pair := pairs.get(step.name):
            log.info(f"{step.name} and {pair[1].name}: {step.command}, side by side")
            run_pair(map(_whole, pair))
        if step not in imports:
            runner.perform(runner.as_planned(step))
        if step.kept:
            runner.top_up(step)
    report = COMMANDS["report"].load()(dir=settings.out).path
    log.info(f"The report is in {report}")
    rows = runner.comparison()
    tests = [] if sweep.points else [Folder.open(steps[row["stage"]]["out"]) for row in rows]
    gain = gain_among(tests)
    findings = [
        f"{row['stage']}: {each}" for row in rows for each in runner.results[row["stage"]].warnings
    ]
    better, advice = runner.better_model() if gain else (None, None)
    return Ran(
        str(settings.out),
        runner.results,
        rows,
        report,
        gain.value if gain else None,
        gain.interval if gain else None,
        better,
        [*findings, *map(str, filter(None, [gain, advice]))],
        sweep_rows(folder),
    )


def _imports(sweep: Sweep) -> list[Step]:
    return [step for step in sweep.steps.values() if step.command == "import" and not step.needs]


def _whole(step: Step) -> Step:
    """A whole run in a Slurm array is one of a sweep, not a share of another."""
    return step.changed(worker="0/1") if isinstance(step.settings, Sharded) else step


def _plan(settings: Run, sweep: Sweep, deadline: float | None) -> "Plan":
    # These load torch, which the command line starts without.
    from proxygen.pipeline.budget import plan_within
    from proxygen.pipeline.plan import planning

    with planning(sweep.steps, settings) as planner:
        if deadline:
            plan = plan_within(planner, lambda: deadline - time.monotonic())
        else:
            planner.measure({})
            plan = planner.plan({})
    try:
        require_space(settings.out, plan.bytes)
    except Refused as refusal:
        if not settings.plan:
            raise
        log.warning(str(refusal))  # the plan is still what was asked for
    return plan


def _deadline(settings: Run) -> float | None:
    """When the budget ends, unless there is none or the run has made its choices already."""
    started = Folder.find(settings.out)
    if started:
        started.refuse_other_settings("run", {})
    seconds = settings.budget.total_seconds() if settings.budget else None
    if not (started and BUDGET in started.facts):
        return seconds and time.monotonic() + seconds
    if seconds not in (None, saved := started.facts[BUDGET]["seconds"]):
        raise Refused(
            f"{settings.out} was sized for --budget {saved:g}s. Give that, none, or another --out."
        )
    return None


def _within_budget(settings: Run, sweep: Sweep, deadline: float) -> Sweep:
    """Choose the open sizes and record them, for every later process on any machine."""
    assert settings.budget
    sweep.claim()
    for step in _imports(sweep):
        with offering(sweep.donors(step)):
            step.run()
    plan = _plan(settings, sweep, deadline)
    log.info(str(plan))
    sweep.claim(**{BUDGET: {"seconds": settings.budget.total_seconds(), "choices": plan.choices}})
    return read_sweep(settings)


class Runner:
    def __init__(self, settings: Run, sweep: Sweep) -> None:
        self._settings, self._sweep, self._steps = settings, sweep, sweep.steps
        self.results: dict[str, Any] = {}

    def perform(self, step: Step) -> Any:
        settings = self._settings
        number = list(self._steps).index(step.name) + 1
        log.info(f"[{number}/{len(self._steps)}] {step.name}: {step.command}")
        if (count := process_count(step, settings.processes)) > 1:
            original = vars(self._steps[step.name].settings)
            changes = [
                f"--set={_THIS_STAGE}{key}={value}"
                for key, value in vars(step.settings).items()
                if value != original[key]
            ]
            arguments = [
                *run_arguments(settings, settings.pipeline),
                *changes,
                f"--only={step.name}",
            ]
            run_in_processes(arguments, count, in_array=bool(settings.only))
            if settings.only:
                return None
        step = step if settings.only else _whole(step)
        with offering(self._sweep.donors(step)):
            result = self.results[step.name] = step.run()
        log.info(
            result.headline() if step.command == "evaluate" and result.complete else str(result)
        )
        return result

    def as_planned(self, step: Step) -> Step:
        """A pool that was being topped up goes on to the count that was chosen for it."""
        pool = Folder.find(step["out"])
        topped_up = [
            each.upstream(self._steps, "sample") for each in self._steps.values() if each.kept
        ]
        if pool and pool.stage == "sample" and step in topped_up:
            return step.changed(count=max(step["count"], planned_count(pool.plan)))
        return step

    def top_up(self, step: Step) -> None:
        """Sample, label and filter until the filter has kept enough."""
        sample, label = (step.upstream(self._steps, command) for command in ("sample", "label"))
        assert step.kept and sample and label
        kept = self.results[step.name].count
        while kept < step.kept:
            count = math.ceil(self.results[sample.name].count * step.kept / kept * _SPARE)
            log.info(f"{kept:,} of {step.kept:,} images are kept. Extending the pool to {count:,}.")
            self.perform(sample.changed(count=count))
            self.perform(label)
            before, kept = kept, self.perform(step).count
            if kept == before and step["per_class"]:
                raise Refused(
                    f"[{step.name}] stays at {kept:,} images. Raise per_class, or lower kept."
                )

    def better_model(self) -> tuple[str | None, str | None]:
        """Its stage, and advice if that is the baseline."""
        from proxygen.evaluation.gain import better_on_validation

        trained = [name for name, step in self._steps.items() if step.command == "train"]
        trained.sort(key=lambda name: bool(self._steps[name]["synthetic"]))
        if [bool(self._steps[name]["synthetic"]) for name in trained] != [False, True]:
            return None, None
        rows = {name: self.results[name].best or {} for name in trained}
        return better_on_validation(rows, self.results[trained[0]].out)

    def comparison(self) -> list[dict[str, Any]]:
        keys = ["trained_on", "suite", "norm", "eps", "count", "clean_accuracy", "robust_accuracy"]
        keys += ["clean_interval", "robust_interval", "scored_on"]
        rows = [
            {"stage": name, **{key: getattr(result, key) for key in keys}}
            for name, result in self.results.items()
            if hasattr(result, "robust_accuracy") and self._steps[name].command == "evaluate"
        ]
        return sorted(rows, key=lambda row: row["trained_on"] != "real only")
