"""From a pipeline's tables to stages whose settings have all been checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from proxygen.commands import COMMANDS, started_values
from proxygen.errors import Refused
from proxygen.pipeline.document import (
    Document,
    Table,
    inherited,
    plain_keys,
    read_document,
    shipped,
)
from proxygen.settings.base import Settings, suggest
from proxygen.settings.cluster import Resources
from proxygen.settings.parsing import whole_number
from proxygen.settings.pipelines import Pipelined
from proxygen.store.folder import Folder
from proxygen.urls import as_typed

_STAGE_COMMANDS = sorted(COMMANDS.keys() - {"report", "export", "status", "verify"})
# The setting of each command that a budget chooses, and the fact of a run that holds its choices.
SIZES = {
    **dict.fromkeys(["fit generator", "fit classifier", "train"], "steps"),
    **dict.fromkeys(["sample", "evaluate"], "count"),
}
BUDGET = "budget"
_POOL_SIZE = 20_000  # unless a table or a budget gives one

Choices = Mapping[str, Mapping[str, Any]]  # of a budget: settings, by command


@dataclass(frozen=True)
class Step:
    """One stage of a pipeline."""

    name: str  # of its table and of its folder
    command: str
    values: dict[str, Any]  # those that are given; the others are left open
    resources: Resources
    needs: list[str]  # the stages whose folders it reads
    kept: int | None  # for a filter: sample until it keeps this many
    size_is_open: bool = False  # for a budget to choose
    twin: str | None = None  # the stage before it, if that does the same work on other inputs

    @cached_property
    def settings(self) -> Settings:
        return COMMANDS[self.command].settings.from_mapping(self.values)

    def __getitem__(self, setting: str) -> Any:
        return getattr(self.settings, setting)

    def changed(self, **values: object) -> "Step":
        return replace(self, values=self.values | values)

    def run(self) -> Any:
        return COMMANDS[self.command].load()(**self.values)

    def upstream(self, steps: Mapping[str, "Step"], command: str) -> "Step | None":
        """A stage of that command whose output leads to this one's."""
        for step in (steps[name] for name in self.needs):
            if found := step if step.command == command else step.upstream(steps, command):
                return found
        return None


def read_pipeline(
    settings: Pipelined, *, folders: Mapping[str, str] | None = None, as_started: bool = True
) -> dict[str, Step]:
    """The stages by name, in order. `folders` gives some of them other names than their tables'.

    Without `as_started`, nothing is taken from folders that were begun.
    """
    source, document = settings.pipeline, read_document(settings)
    tables, choices = document.tables, _saved_choices(settings.out)
    resources, steps = tables.pop("resources"), dict[str, Step]()
    paths = {name: settings.out / (folders or {}).get(name, name) for name in tables}
    for before, name in pairwise(["", *tables]):
        table = inherited(tables, name)
        is_twin = before and _work(inherited(tables, before)) == _work(table)
        # Weights that an override gives bring their own network.
        if "init" in (overridden := inherited(document.given, name)) and "arch" not in overridden:
            table.pop("arch", None)
        try:
            step = _step(name, dict(table), document, resources, steps, paths)
        except Refused as refusal:
            raise Refused(f"In [{name}] of {source}: {refusal}") from None
        steps[name] = step = replace(step, twin=paths[before].name) if is_twin else step
        if not as_started:
            continue
        step = step if "seed" in table else _apart_from_other_labellers(step, steps)
        steps[name] = step.changed(**_as_its_twin_started(step, tables[name], steps))
        if source in shipped():
            # Its values are ours, and may have changed since the stage's folder was started.
            ours = table.keys() - overridden.keys()
            started = started_values(step.settings, ours)
            steps[name], tables[name] = steps[name].changed(**started), tables[name] | started
        steps[name] = with_choices(steps[name], choices)
    # A generator that an override has replaced everywhere would be fitted for nothing.
    read = {name for step in steps.values() for name in step.needs}
    for name in {each for each in steps if steps[each].command == "fit generator"} - read:
        if f'"${name}"' in document.as_written:
            del steps[name]
    if not steps:
        raise Refused(f"{source} has no stages. Give each a table with a `command`.")
    return {
        paths[name].name: replace(
            step, name=paths[name].name, needs=[paths[each].name for each in step.needs]
        )
        for name, step in steps.items()
    }


def _work(table: Table) -> Table:
    return {key: table[key] for key in table.keys() - {"synthetic", "model", "seed", "resources"}}


def _saved_choices(out: Path) -> Choices:
    folder = Folder.find(out)
    return dict(folder.facts[BUDGET]["choices"]) if folder and BUDGET in folder.facts else {}


def with_choices(step: Step, choices: Choices) -> Step:
    """A training that has begun stays as it is, and so does a baseline that follows one."""
    if SIZES.get(step.command) == "steps" and ("steps" in step.values or Folder.find(step["out"])):
        return replace(step, size_is_open=False)
    chosen = choices.get(step.command, {}) if step.size_is_open else {}
    own = {key for key in ("arch", "width") if key in step.values or "init" in step.values}
    return step.changed(**{key: chosen[key] for key in chosen.keys() - own})


def _apart_from_other_labellers(step: Step, steps: dict[str, Step]) -> Step:
    """An override can make two labellers equal, and their agreement would then mean nothing."""

    def recipe(each: Step) -> Table:
        return vars(each.settings) | {"out": None}

    if step.command != "fit classifier":
        return step
    others = [recipe(each) for name, each in steps.items() if name != step.name]
    started = started_values(step.settings, ["seed"]) if recipe(step) in others else {}
    while recipe(step) in others and step["seed"] != started.get("seed"):
        step = step.changed(seed=step["seed"] + 1)
    return step


def _as_its_twin_started(step: Step, own: Table, earlier: dict[str, Step]) -> Table:
    """A baseline that differs from a model only in its data keeps that model's recipe."""
    if "like" not in own or own.keys() - {"like", "synthetic", "resources"}:
        return {}
    left_open = [name for name in step.settings.names() if name not in step.values]
    return started_values(earlier[own["like"]].settings, left_open)


def _step(
    name: str,
    table: Table,
    document: Document,
    resources: Table,
    earlier: dict[str, Step],
    paths: dict[str, Path],
) -> Step:
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise Refused("A stage's name is its folder's. Use letters, digits, - and _ only.")
    command, own_resources = table.pop("command", None), table.pop("resources", {})
    if command not in _STAGE_COMMANDS:
        raise Refused(f"Unknown `command` {command!r}. {suggest(str(command), _STAGE_COMMANDS)}")
    if "out" in table:
        raise Refused("A stage writes the folder of its own name. Leave out `out`.")
    if not isinstance(own_resources, dict):
        raise Refused("`resources` must be a table, as in resources = { gpus = 2 }.")
    kept = _count(table.pop("kept")) if command == "filter" and "kept" in table else None
    needs = []

    def resolve(value: object) -> object:
        """`$name` stands for an earlier stage's folder, or for a top-level value."""
        if isinstance(value, list):
            return list(map(resolve, value))
        if not (isinstance(value, str) and value.startswith("$")):
            return value
        if value[1:] in earlier:
            needs.append(value[1:])
            # Never a bare name, which could be taken for a dataset's.
            return as_typed(f"{paths[name].parent}/{paths[value[1:]].name}")
        if value[1:] not in document.top:
            raise Refused(
                f"{value} is neither an earlier stage nor set. Give --set {value[1:]}=VALUE."
            )
        return document.top[value[1:]]

    declared = COMMANDS[command].settings
    values = {key: each for key, each in document.shared.items() if key in declared.names()}
    values |= {key: resolve(value) for key, value in table.items()}
    values["out"] = paths[name]
    size_is_open = command in SIZES and SIZES[command] not in table
    if command == "sample":
        values.setdefault("count", _POOL_SIZE)
    declared.from_mapping(values)  # so that a bad one is refused before any stage runs
    step = Step(
        name,
        command,
        values,
        Resources.from_mapping(resources | plain_keys(own_resources)),
        needs,
        kept,
        size_is_open,
    )
    if kept and not step.upstream(earlier, "sample"):
        raise Refused("It has `kept`, but no `sample` stage leads to it.")
    return step


def _count(kept: object) -> int:
    try:
        return whole_number(kept)
    except ValueError as expected:
        raise Refused(f"`kept` must be {expected}, not {kept!r}.") from None
