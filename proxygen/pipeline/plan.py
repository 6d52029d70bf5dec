"""`run --plan` and `--budget`: a run's time and disk, and the sizes that fit a given time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from scipy.optimize import brentq

from proxygen.errors import Refused
from proxygen.pipeline.pilot import keep_rate
from proxygen.pipeline.processes import process_count
from proxygen.pipeline.rehearsal import Rehearsal
from proxygen.pipeline.steps import Step
from proxygen.progress import log, silenced
from proxygen.settings.inference import Evaluate
from proxygen.stages.status import status
from proxygen.store.files import gigabytes
from proxygen.store.folder import Folder
from proxygen.tables import table

_USUAL_KEEP_RATE = 0.75
_TOLERANCE = 0.3  # of a plan's times


@dataclass(frozen=True)
class Claim:
    """What the stages of one command ask of a budget."""

    share: float  # of the time, all of them together
    least: int
    most: float  # as a multiple of their size without a budget


_CLAIMS = {
    "fit generator": Claim(0.22, least=100, most=6),
    "fit classifier": Claim(0.03, least=100, most=1),
    "sample": Claim(0.07, least=1000, most=10),
    "train": Claim(0.28, least=100, most=5),
    "evaluate": Claim(0.40, least=50, most=1),
}


@dataclass(frozen=True)
class StagePlan:
    seconds: float  # that are left
    bytes: int  # when it is finished, unless it is already
    size: int  # steps or images


@dataclass(frozen=True)
class Plan:
    seconds: float
    bytes: int
    stages: dict[str, StagePlan]
    not_planned: list[str]
    sizes: dict[str, int] = field(default_factory=dict)  # that a budget chose, by command

    def __str__(self) -> str:
        rows = [
            [name, each.size or "", as_time(each.seconds), gigabytes(each.bytes)]
            for name, each in [
                *self.stages.items(),
                ("all", StagePlan(self.seconds, self.bytes, 0)),
            ]
        ]
        lines = [table(["stage", "steps or images", "time", "disk"], rows)]
        if self.not_planned:
            lines.append(f"Not included: {', '.join(self.not_planned)}")
        return "\n".join(lines)


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Planner:
    def __init__(self, steps: Mapping[str, Step], processes: int | None) -> None:
        self._steps = steps
        log.info("Timing a moment of each stage.")
        with TemporaryDirectory() as scratch, silenced():
            rehearsal = Rehearsal(steps, Path(scratch))
            costs = {name: rehearsal.cost(step) for name, step in steps.items()}
        self._costs = {name: cost for name, cost in costs.items() if cost}
        self._processes = {name: process_count(step, processes) for name, step in steps.items()}
        self._done = {name: _units_done(step) for name, step in steps.items()}
        self._keep_rates = {
            name: keep_rate(step) or max(_USUAL_KEEP_RATE, step["min_share"] or 0)
            for name, step in steps.items()
            if step.command == "filter"
        }

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        """With these sizes, by command, for the stages that leave theirs open."""
        stages = {name: self._stage(self._steps[name], sizes) for name in self._costs}
        return Plan(
            sum(each.seconds for each in stages.values()),
            sum(each.bytes for each in stages.values()),
            stages,
            [name for name in self._steps if name not in stages],
            dict(sizes),
        )

    def _stage(self, step: Step, sizes: Mapping[str, int]) -> StagePlan:
        cost, size = self._costs[step.name], self._size(step, sizes)
        left = max(0, size - self._done[step.name])
        seconds = cost.seconds_each * left
        if isinstance(step.settings, Evaluate):
            seconds += cost.sampled_seconds * min(left, step.settings.sample_among(size))
        seconds = seconds / self._processes[step.name] + cost.fixed_seconds * bool(left or not size)
        written = size * self._keep_rates.get(step.name, 1)
        return StagePlan(seconds, round(cost.fixed_bytes + cost.bytes_each * written), size)

    def _size(self, step: Step, sizes: Mapping[str, int]) -> int:
        """`label` and `filter` go through the whole of the pool before them."""
        pool = step.command in ("label", "filter") and step.upstream(self._steps, "sample")
        if pool:
            return self._size(pool, sizes)
        size = self._costs[step.name].size
        if step.size_is_open and step.command in sizes:
            chosen = sizes[step.command]
            size = min(size, chosen) if step.command == "evaluate" else chosen
        wanted = [
            math.ceil(each.kept / self._keep_rates[name])
            for name, each in self._steps.items()
            if each.kept and each.upstream(self._steps, "sample") is step
        ]
        return max([size, *wanted])

    def within(self, seconds: float) -> Plan:
        """Each command gets its share of the time. What one cannot use goes to the others."""
        open_steps = [each for each in self._steps.values() if each.size_is_open]
        most = {
            command: round(claim.most * max(sizes))
            for command, claim in _CLAIMS.items()
            if (sizes := [self._costs[it.name].size for it in open_steps if it.command == command])
        }
        least = {command: min(_CLAIMS[command].least, most[command]) for command in most}
        shortest, longest = self.plan(least), self.plan(most)
        if shortest.seconds > seconds * (1 + _TOLERANCE):
            raise Refused(
                f"This run needs at least {as_time(shortest.seconds)} more here. Raise --budget, "
                "or with --set choose smaller networks, steps or counts."
            )
        if not shortest.seconds < seconds < longest.seconds:
            return shortest if shortest.seconds >= seconds else longest

        def size_for(command: str, time: float) -> int:
            def excess(size: float) -> float:
                return self.plan(least | {command: round(size)}).seconds - shortest.seconds - time

            if excess(most[command]) <= 0:
                return most[command]
            return round(brentq(excess, least[command], most[command], xtol=0.5))

        def sizes_at(scale: float) -> dict[str, int]:
            return {each: size_for(each, scale * _CLAIMS[each].share) for each in most}

        top = longest.seconds / min(claim.share for claim in _CLAIMS.values())
        scale = brentq(lambda each: self.plan(sizes_at(each)).seconds - seconds, 0, top, xtol=0.1)
        return self.plan(
            {
                command: size if size == most[command] else _two_digits(size)
                for command, size in sizes_at(scale).items()
            }
        )


def _units_done(step: Step) -> int:
    if not (folder := Folder.find(step["out"])) or step.command == "import":
        return 0
    # A filter's rows are only those that it kept.
    return 0 if folder.stage == "filter" else status(dir=step["out"]).count


def _two_digits(size: int) -> int:
    unit = 10 ** max(0, len(str(size)) - 2)
    return int(size // unit * unit)
