"""A pipeline's TOML file, with its switches and the user's overrides applied."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxygen.errors import Refused
from proxygen.settings.base import suggest
from proxygen.settings.parsing import boolean, decode_text
from proxygen.settings.pipelines import Pipelined
from proxygen.store import files
from proxygen.urls import as_typed

# Top-level keys that go to every stage which has such a setting. The others are variables.
_SHARED = ("seed", "device", "precision", "compile")
# `--set eps=X` is short for `train.eps`, unless the file uses such a variable.
_THREAT = ("eps", "norm")

Table = dict[str, Any]


@dataclass(frozen=True)
class Document:
    top: Table
    shared: Table  # the part of it that every stage gets
    tables: dict[str, Table]
    given: dict[str, Table]  # the same tables, with only what the overrides give
    as_written: str  # the tables before any override, as JSON


def shipped() -> dict[str, Path]:
    # A wheel has them inside the package; a checkout has them beside it.
    package = Path(__file__).parents[1]
    root = package if (package / "pipelines").is_dir() else package.parent
    return {path.stem: path for path in sorted(root.glob("pipelines/*.toml"))}


def pipeline_text(reference: str) -> str:
    path = shipped().get(reference, Path(reference))
    if (content := files.find(path)) is None:
        raise Refused(f"{path} does not exist. Give a TOML file, or one of {', '.join(shipped())}.")
    return re.sub("\r\n?", "\n", decode_text(content))


def read_document(settings: Pipelined) -> Document:
    source, document = settings.pipeline, _load(settings.pipeline)
    switches = _take_switches(document)
    tables = {name: plain_keys(each) for name, each in document.items() if isinstance(each, dict)}
    top = {name: value for name, value in document.items() if name not in tables}
    tables.setdefault("resources", {})
    overrides, as_written = _overrides(settings), json.dumps(tables, default=str)
    overrides = _switched_on(switches, top | overrides) | overrides
    variables = re.findall(r'"\$([\w-]+)"', json.dumps([tables, overrides], default=str))
    known = sorted({*_SHARED, *switches, *variables})
    given: dict[str, Table] = {
        name: {key: table[key] for key in ("command", "like") if key in table}
        for name, table in tables.items()
    }
    for key, value in overrides.items():
        meant = f"train.{key}" if key in _THREAT and key not in variables else key
        _override(top, tables, meant, value)
        _override(top, given, meant, value)
    for key in sorted(top.keys() - set(known)):
        raise Refused(f"Unknown key {key!r} at the top of {source}. {suggest(key, known)}")
    shared = {key: top[key] for key in _SHARED if key in top}
    return Document(top, shared, tables, given, as_written)


def _take_switches(document: Table) -> Table:
    """`when` may also be the name of a stage or of a variable."""
    when = document.get("when")
    holds_switches = isinstance(when, dict) and not {"command", "like"} & set(when)
    return document.pop("when") if holds_switches else {}


def _switched_on(switches: Table, variables: Table) -> Table:
    """The overrides in each `[when.NAME]` whose variable is true."""

    def flat(table: Table, prefix: str = "") -> Iterator[tuple[str, object]]:
        for key, value in table.items():
            name = prefix + _plain(key)
            yield from flat(value, f"{name}.") if isinstance(value, dict) else [(name, value)]

    if not all(isinstance(each, dict) for each in switches.values()):
        raise Refused("`when` must hold tables, as in [when.pretrained].")
    try:
        on = [each for name, each in switches.items() if boolean(variables.get(name, False))]
    except ValueError as expected:
        raise Refused(f"{' and '.join(switches)} must be {expected}.") from None
    return {key: value for each in on for key, value in flat(each)}


def run_arguments(settings: Pipelined, pipeline: str) -> list[str]:
    """The arguments with which another process runs the same pipeline, read from `pipeline`."""

    def typed(value: object) -> object:
        return json.dumps(value, default=str) if isinstance(value, list | tuple) else value

    overrides = [f"--set={key}={typed(value)}" for key, value in _overrides(settings).items()]
    sweeps = [f"--sweep={key}={json.dumps(each)[1:-1]}" for key, each in settings.axes().items()]
    reused = [f"--reuse={each}" for each in settings.reuse]
    return ["run", pipeline, f"--out={as_typed(settings.out)}", *overrides, *sweeps, *reused]


def _overrides(settings: Pipelined) -> Table:
    flags = {
        key: value for key, value in settings.pick("seed", "device").items() if value is not None
    }
    return {**(settings.set or {}), **flags}


def _load(reference: str) -> Table:
    try:
        return tomllib.loads(pipeline_text(reference))
    except tomllib.TOMLDecodeError as error:
        raise Refused(
            f'{reference} is not valid TOML: {error}. Values such as "8/255" and "6M" need '
            "straight quotes, and paths with backslashes single ones."
        ) from None


def _override(top: Table, tables: dict[str, Table], key: str, value: object) -> None:
    if isinstance(value, str) and value.startswith(("[", "{", '"')):
        try:
            value = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError as error:
            raise Refused(f"The value of --set {key} is not TOML: {error}.") from None
    target, *path = key.split(".")
    if not path:
        top[target] = value
        return
    commands = {name: str(inherited(tables, name).get("command")) for name in tables}
    names = [name for name in tables if _plain(name) == _plain(target)]
    names = names or [name for name in tables if _plain(commands[name]) == _plain(target)]
    if not names:
        raise Refused(f"--set {key} names no stage. {suggest(target, list(tables))}")
    for name in names:
        table = tables[name]
        for inner in path[:-1]:
            if not isinstance(table := table.setdefault(inner, {}), dict):
                raise Refused(f"--set {key}: {inner!r} is not a table.")
        table[path[-1]] = value


def _plain(name: str) -> str:
    """Keys may be written as their flags are, with hyphens."""
    return re.sub("[- ]", "_", name)


def plain_keys(table: Table) -> Table:
    return {_plain(key): value for key, value in table.items()}


def inherited(tables: dict[str, Table], name: str) -> Table:
    """A stage's table over that of the earlier stage which it is `like`."""
    table = dict(tables[name])
    like, earlier = table.pop("like", None), list(tables)[: list(tables).index(name)]
    if like is not None and like not in earlier:
        raise Refused(f"`like` in [{name}] must name an earlier stage, not {like!r}.")
    return table if like is None else inherited(tables, like) | table
