"""`run --plan`: a run's time and disk, at any steps and counts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from proxygen.pipeline.pairs import half_the_threads, pairs_among
from proxygen.pipeline.pools import draws_needed, keep_rate, tally_so_far
from proxygen.pipeline.processes import process_count
from proxygen.pipeline.rehearsal import Cost, Rehearsal
from proxygen.pipeline.steps import SIZES, Choices, Step, with_choices
from proxygen.progress import log, silenced
from proxygen.settings.base import flag
from proxygen.settings.inference import Evaluate
from proxygen.settings.pipelines import Run
from proxygen.stages.status import status
from proxygen.store.folder import Folder
from proxygen.tables import table

_USUAL_KEEP_RATE = 0.75
# A plan has no time to compile. These are about what that costs and saves on a CPU.
_COMPILING_SECONDS, _COMPILED_SHARE = 60, 0.87


@dataclass(frozen=True)
class StagePlan:
    """What is left of it."""

    seconds: float
    bytes: int
    size: int  # steps or images


@dataclass(frozen=True)
class Plan:
    seconds: float
    bytes: int
    stages: dict[str, StagePlan]
    not_planned: list[str]
    choices: Choices = field(default_factory=dict)  # of a budget

    def __str__(self) -> str:
        rows = [
            [name, each.size or "", as_time(each.seconds), f"{each.bytes / 1e6:,.0f} MB"]
            for name, each in [
                *self.stages.items(),
                ("all", StagePlan(self.seconds, self.bytes, 0)),
            ]
        ]
        lines = [table(["stage", "steps or images", "time", "disk"], rows)]
        for command, chosen in self.choices.items():
            others = [f"{flag(key)} {chosen[key]}" for key in chosen if key != SIZES[command]]
            lines += [f"`{command}` gets {each}." for each in others]
        if self.not_planned:
            lines.append(f"Not included: {', '.join(self.not_planned)}")
        return "\n".join(lines)


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def planning(steps: Mapping[str, Step], settings: Run) -> Iterator["Planner"]:
    log.info("Timing a moment of each stage.")
    with TemporaryDirectory() as scratch, silenced():
        yield Planner(steps, settings, Rehearsal(steps, Path(scratch)).cost)


class Planner:
    def __init__(
        self,
        steps: Mapping[str, Step],
        settings: Run,
        rehearse: Callable[[Step], Cost | None],
    ) -> None:
        self.steps, self._rehearse = steps, rehearse
        self.costs: dict[str, Cost] = {}
        self._timed: dict[str, Step] = {}  # each stage as it was last rehearsed
        self._processes = {name: process_count(steps[name], settings.processes) for name in steps}
        self._pairs = [(first.name, second.name) for first, second in pairs_among(steps, settings)]
        self._done = {name: _units_done(step) for name, step in steps.items()}
        self._keep_rates = {
            name: keep_rate(step) or max(_USUAL_KEEP_RATE, step["min_share"] or 0)
            for name, step in steps.items()
            if step.command == "filter"
        }

    def measure(self, networks: Choices) -> None:
        """Time the stages with these networks, unless they have been already."""
        changed: set[str] = set()
        for name, step in self.steps.items():
            step = with_choices(step, networks)
            runs_a_changed_model = step.command != "train" and changed & set(step.needs)
            if self._timed.get(name) != step or runs_a_changed_model:
                self._timed[name] = step
                changed.add(name)
                is_paired = any(name in pair for pair in self._pairs)
                with half_the_threads() if is_paired else nullcontext():
                    cost = self._rehearse(step)
                if cost:
                    self.costs = self.costs | {name: cost}

    def plan(self, sizes: Mapping[str, int], *, masked: bool = False) -> Plan:
        """With these sizes, by command, for the stages that leave theirs open.

        `masked` has the tests among those need FAB and Square on all their images.
        """
        stages = {name: self._stage(self.steps[name], sizes, masked) for name in self.costs}
        for pair in self._pairs:  # they share the time of the longer one
            if any(both := [stages[name].seconds for name in pair]):
                for name, seconds in zip(pair, both, strict=True):
                    stages[name] = replace(stages[name], seconds=seconds * max(both) / sum(both))
        return Plan(
            sum(each.seconds for each in stages.values()),
            sum(each.bytes for each in stages.values()),
            stages,
            [name for name in self.steps if name not in stages],
        )

    def _stage(self, step: Step, sizes: Mapping[str, int], masked: bool) -> StagePlan:
        cost, size = self.costs[step.name], self._size(step, sizes)
        left = max(0, size - self._done[step.name])
        seconds = cost.seconds_each * left
        if isinstance(step.settings, Evaluate):
            # A test that has a count to fall back on takes as long either way.
            if not (step.size_is_open and "evaluate" in sizes):
                masked = cost.masks and not step["fallback_count"]
            sample = size if masked else step.settings.sample_among(size)
            seconds += cost.sampled_seconds * min(left, sample)
        seconds, fixed = seconds / self._processes[step.name], cost.fixed_seconds
        if size >= cost.compiled_from:
            seconds, fixed = seconds * _COMPILED_SHARE, fixed + _COMPILING_SECONDS
        written = cost.bytes_each * left * self._keep_rates.get(step.name, 1)
        is_finished = size and not left
        return StagePlan(
            0 if is_finished else fixed + seconds, round(cost.fixed_bytes + written), size
        )

    def _size(self, step: Step, sizes: Mapping[str, int]) -> int:
        """`label` and `filter` go through the whole of the pool before them."""
        pool = step.command in ("label", "filter") and step.upstream(self.steps, "sample")
        if pool:
            return self._size(pool, sizes)
        size = self.costs[step.name].size
        if step.size_is_open and step.command in sizes:
            chosen = sizes[step.command]
            size = min(size, chosen) if step.command == "evaluate" else chosen
        return max(size, draws_needed(step, self.steps, self._keep_rates))


def _units_done(step: Step) -> int:
    if not (folder := Folder.find(step["out"])) or step.command == "import":
        return 0
    if folder.stage == "filter":  # its rows are only those that it kept
        return tally_so_far(folder).total
    return status(dir=step["out"]).count
