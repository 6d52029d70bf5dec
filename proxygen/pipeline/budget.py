"""`run --budget`: the networks, steps and counts that fit a given time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from scipy.optimize import brentq

from proxygen.errors import Refused
from proxygen.pipeline.plan import Plan, Planner, as_time
from proxygen.pipeline.steps import SIZES, Choices, Step
from proxygen.training.defaults import NETWORKS, WIDTHS

_TOLERANCE = 0.3  # of a plan's times


@dataclass(frozen=True)
class Allowance:
    """What the stages of one command ask of a budget."""

    share: float  # of the time, all of them together
    least: int
    most: float  # as a multiple of their size without a budget


_ALLOWANCES = {
    "fit generator": Allowance(0.22, least=100, most=6),
    "fit classifier": Allowance(0.03, least=100, most=1),
    "sample": Allowance(0.07, least=1000, most=10),
    "train": Allowance(0.28, least=100, most=5),
    "evaluate": Allowance(0.40, least=50, most=1),
}


@dataclass(frozen=True)
class Ladder:
    """The networks of one command, each at least twice as costly as the one before."""

    setting: str
    cheapest: object  # on most data
    enough: int  # the steps that a larger network must still get


_LADDERS = {
    "train": Ladder("arch", NETWORKS[0], enough=4000),
    "fit generator": Ladder("width", WIDTHS[0], enough=8000),
}


def plan_within(planner: Planner, seconds_left: Callable[[], float]) -> Plan:
    networks = _largest_networks(planner, seconds_left)
    sizes = _shared_out(planner, seconds := seconds_left())
    if (plan := planner.plan(sizes)).seconds > seconds * (1 + _TOLERANCE):
        raise Refused(
            f"This run needs at least {as_time(plan.seconds)} here, once it is planned. Raise "
            "--budget, or with --set choose smaller networks, steps or counts."
        )
    choices = {each: {SIZES[each]: size, **networks.get(each, {})} for each, size in sizes.items()}
    if fallback := _fallback_count(planner, sizes, max(seconds, plan.seconds)):
        choices["evaluate"]["fallback_count"] = fallback
    return replace(plan, choices=choices)


def _fallback_count(planner: Planner, sizes: dict[str, int], seconds: float) -> int | None:
    """The test images that fit if `quick` needs FAB and Square on all, unless every one does."""

    def excess(count: float) -> float:
        return planner.plan(sizes | {"evaluate": round(count)}, masked=True).seconds - seconds

    if "evaluate" not in sizes or excess(sizes["evaluate"]) <= 0:
        return None
    return _two_digits(round(brentq(excess, 0, sizes["evaluate"], xtol=0.5)))


def _largest_networks(planner: Planner, seconds_left: Callable[[], float]) -> Choices:
    """Climb each ladder while the steps suffice, and leave the planner measured on the result."""
    climbing = {
        command: step
        for command, ladder in _LADDERS.items()
        for step in _open(planner, command)
        if not {ladder.setting, "init"} & set(step.values)
    }
    networks = {each: {_LADDERS[each].setting: _LADDERS[each].cheapest} for each in climbing}
    planner.measure(networks)
    # Only now has the data been seen, and it may call for another first rung.
    rungs = {command: planner.costs[step.name].networks for command, step in climbing.items()}
    networks = {each: {_LADDERS[each].setting: rungs[each][0]} for each in climbing}
    planner.measure(networks)

    def gets(command: str, steps: int) -> bool:
        return _shared_out(planner, seconds_left())[command] >= min(steps, _most(planner)[command])

    for command, (_, *higher) in rungs.items():
        ladder = _LADDERS[command]
        for rung in higher:
            if not gets(command, 2 * ladder.enough):
                break
            planner.measure(larger := networks | {command: {ladder.setting: rung}})
            if not gets(command, ladder.enough):
                planner.measure(networks)
                break
            networks = larger
    return networks


def _shared_out(planner: Planner, seconds: float) -> dict[str, int]:
    """Each command gets its share of the time. What one cannot use goes to the others."""
    most = _most(planner)
    least = {command: min(_ALLOWANCES[command].least, most[command]) for command in most}
    shortest, longest = planner.plan(least).seconds, planner.plan(most).seconds
    if not shortest < seconds < longest:
        return least if shortest >= seconds else most

    def size_for(command: str, time: float) -> int:
        def excess(size: float) -> float:
            return planner.plan(least | {command: round(size)}).seconds - shortest - time

        if excess(most[command]) <= 0:
            return most[command]
        return round(brentq(excess, least[command], most[command], xtol=0.5))

    def sizes_at(scale: float) -> dict[str, int]:
        return {command: size_for(command, scale * _ALLOWANCES[command].share) for command in most}

    top = longest / min(allowance.share for allowance in _ALLOWANCES.values())
    scale = brentq(lambda each: planner.plan(sizes_at(each)).seconds - seconds, 0, top, xtol=0.1)
    return {
        command: size if size == most[command] else _two_digits(size)
        for command, size in sizes_at(scale).items()
    }


def _open(planner: Planner, command: str) -> list[Step]:
    return [it for it in planner.steps.values() if it.command == command and it.size_is_open]


def _most(planner: Planner) -> dict[str, int]:
    return {
        command: round(allowance.most * max(planner.costs[step.name].size for step in steps))
        for command, allowance in _ALLOWANCES.items()
        if (steps := _open(planner, command))
    }


def _two_digits(size: int) -> int:
    unit = 10 ** max(0, len(str(size)) - 2)
    return int(size // unit * unit)
