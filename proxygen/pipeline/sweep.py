"""A pipeline at every point of a grid, as one pipeline in which shared stages appear once."""

import itertools
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from proxygen.errors import Refused
from proxygen.pipeline.steps import BUDGET, Step, read_pipeline
from proxygen.settings.pipelines import Pipelined
from proxygen.store import files
from proxygen.store.folder import Folder

_MAX_POINTS, _MAX_LABEL = 1000, 24
# They are in no fingerprint, so a sweep of one would find every variant finished by the first.
_OF_THE_MACHINE = ("device", "precision", "compile")
_OF_SYNTHETIC_IMAGES = ("synthetic_fraction", "gamma", "synthetic_shares", "augment_synthetic")

Point = tuple[int, ...]  # a place on each axis


@dataclass(frozen=True)
class Sweep:
    """Without `--sweep`, it is the pipeline as it is."""

    settings: Pipelined
    steps: dict[str, Step]
    # Each point's values, and its evaluations by their tables' names.
    points: list[dict[str, Any]] = field(default_factory=list)

    def claim(self, **facts: object) -> Folder:
        facts |= {"sweep": self.points} if self.points else {}
        out, children = self.settings.out, list(self.steps)
        return Folder.claim(out, "run", {}, children=children, facts=facts, lasting=[BUDGET])

    def donors(self, step: Step) -> list[Path]:
        """Folders that may hold some of its parts: other runs, and its own other variants."""
        settings = self.settings
        if any(key.rpartition(".")[2] in _OF_THE_MACHINE for key in settings.sweep or {}):
            return []
        table = step.name.partition("@")[0]
        names = [each for each in files.names(settings.out) if each.partition("@")[0] == table]
        return [
            *map(Path, settings.reuse),
            *(settings.out / each for each in names if each != step.name),
        ]


def read_sweep(settings: Pipelined) -> Sweep:
    for other in settings.reuse:
        Folder.open(Path(other))
    if not (axes := settings.axes()):
        return Sweep(settings, read_pipeline(settings))
    if math.prod(map(len, axes.values())) > _MAX_POINTS:
        raise Refused(f"A sweep can have {_MAX_POINTS:,} points. Give fewer values.")
    labels = {key: _labels(key, values) for key, values in axes.items()}

    def at(point: Point) -> Pipelined:
        values = {key: axes[key][place] for key, place in zip(axes, point, strict=True)}
        return replace(settings, set={**(settings.set or {}), **values}, sweep=None)

    grid = list(itertools.product(*(range(len(values)) for values in axes.values())))
    plain = {point: read_pipeline(at(point), as_started=False) for point in grid}
    steps, points, varying = dict[str, Step](), [], _varying_axes(plain)
    keys = _short_keys(list(axes))
    for point in grid:
        marks = [
            f"{short}={labels[key][place]}"
            for key, short, place in zip(axes, keys, point, strict=True)
        ]
        names = {
            table: f"{table}@{','.join(marks[axis] for axis in sorted(own))}" if own else table
            for table, own in varying.items()
        }
        for name, step in read_pipeline(at(point), folders=names).items():
            steps.setdefault(name, step)
        tests = [table for table, step in plain[point].items() if step.command == "evaluate"]
        values = {key: _shown(axes[key][place]) for key, place in zip(axes, point, strict=True)}
        points.append({"values": values, "tests": {table: names[table] for table in tests}})
    return Sweep(settings, steps, points)


def _varying_axes(plain: dict[Point, dict[str, Step]]) -> dict[str, set[int]]:
    """For each table, the axes that change it or a stage behind it."""
    varying: dict[str, set[int]] = {table: set() for steps in plain.values() for table in steps}
    meanings: dict[tuple[str, int, Point], str] = {}
    for point in plain:
        for table, step in plain[point].items():
            meaning = _meaning(step)
            for axis in range(len(point)):
                others = point[:axis] + point[axis + 1 :]
                if meanings.setdefault((table, axis, others), meaning) != meaning:
                    varying[table].add(axis)
    steps = [step for each in plain.values() for step in each.values()]
    links = {(step.name, need) for step in steps for need in step.needs}
    for _ in varying:  # as often as a chain of stages can be long
        for table, need in links:
            varying[table] |= varying[need]
    return varying


def _meaning(step: Step) -> str:
    """One baseline serves every share of synthetic images."""
    idle = _OF_SYNTHETIC_IMAGES if step.command == "train" and not step["synthetic"] else ()
    return repr(
        [step.kept, {key: each for key, each in vars(step.settings).items() if key not in idle}]
    )


def _short_keys(keys: list[str]) -> list[str]:
    short = [key.rpartition(".")[2] for key in keys]
    return [each if short.count(each) == 1 else key for key, each in zip(keys, short, strict=True)]


def _shown(value: object) -> str:
    return "+".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _labels(key: str, values: list[object]) -> list[str]:
    """For folders' names. Each depends on its own value alone, so a grid can grow."""
    if len(set(map(repr, values))) < len(values):
        raise Refused(f"--sweep {key} has a value twice. Give each once.")

    def label(text: str) -> str:
        if re.fullmatch(r"[a-z0-9.+-]+(/\d+)?|\d+M", text) and len(text) <= _MAX_LABEL:
            return text.replace("/", "_")
        plain = re.sub("[^A-Za-z0-9.+-]+", "-", text)[-_MAX_LABEL:].strip("-")
        return f"{plain}-{files.digest(text)[:4]}"

    return [label(_shown(each)) for each in values]
