"""From a TOML file and its overrides to stages whose settings have all been checked."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxygen.commands import COMMANDS
from proxygen.errors import Refused
from proxygen.settings.base import Settings, suggest
from proxygen.settings.parsing import text_encoding
from proxygen.settings.pipelines import Pipelined

# Top-level keys that go to every stage which has such a setting. The others are variables.
_SHARED = ("seed", "device", "precision", "compile")
_STAGE_COMMANDS = [name for name in COMMANDS if name not in ("export", "status", "verify")]

Table = dict[str, Any]


@dataclass(frozen=True)
class Step:
    name: str  # of its table and of its folder
    command: str
    settings: Settings
    resources: Table  # what it asks of a cluster


def shipped() -> dict[str, Path]:
    # A wheel has them inside the package; a checkout has them beside it.
    package = Path(__file__).parents[1]
    folder = (
        package / "pipelines" if (package / "pipelines").is_dir() else package.parent / "pipelines"
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_pipeline(settings: Pipelined) -> list[Step]:
    document = _load(settings.pipeline)
    tables = {name: value for name, value in document.items() if isinstance(value, dict)}
    top = {name: value for name, value in document.items() if name not in tables}
    if not tables:
        raise Refused(f"{settings.pipeline} has no stages. Give each a table with a `command`.")
    for key, value in (settings.set or {}).items():
        _override(top, tables, key, value)
    top |= {
        key: value for key, value in settings.pick("seed", "device").items() if value is not None
    }

    reader = _Reader(top, tables, settings.out)
    steps = []
    for name in tables:
        try:
            steps.append(reader.step(name))
        except Refused as refusal:
            raise Refused(f"In [{name}] of {settings.pipeline}: {refusal}") from None
    for key in top.keys() - reader.used - set(_SHARED):
        known = sorted({*_SHARED, *reader.used})
        raise Refused(
            f"Unknown key {key!r} at the top of {settings.pipeline}. {suggest(key, known)}"
        )
    return steps


def _load(reference: str) -> Table:
    path = shipped().get(reference, Path(reference))
    if not path.is_file():
        raise Refused(f"{path} does not exist. Give a TOML file, or one of {', '.join(shipped())}.")
    try:
        return tomllib.loads(path.read_text(text_encoding(path)))
    except tomllib.TOMLDecodeError as error:
        raise Refused(
            f'{path} is not valid TOML: {error}. Values such as "8/255" and "6M" need straight '
            "quotes, and paths with backslashes single ones."
        ) from None


def _override(top: Table, tables: dict[str, Table], key: str, value: object) -> None:
    if isinstance(value, str) and value.startswith(("[", "{", '"')):
        try:
            value = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError as error:
            raise Refused(
                f"--set {key} has a list or a string that is not TOML: {error}."
            ) from None
    target, *path = key.split(".")
    if not path:
        top[target] = value
        return
    names = [name for name in tables if _plain(name) == target] or [
        name for name in tables if _plain(str(_inherited(tables, name).get("command"))) == target
    ]
    if not names:
        raise Refused(f"--set {key} names no stage. {suggest(target, list(tables))}")
    for name in names:
        table = tables[name] = _with_plain_keys(tables[name])
        for inner in path[:-1]:
            if not isinstance(table := table.setdefault(inner, {}), dict):
                raise Refused(f"--set {key}: {inner!r} is not a table.")
        table[path[-1]] = value


def _plain(name: str) -> str:
    """Keys may be written as their flags are, with hyphens."""
    return re.sub("[- ]", "_", name)


def _with_plain_keys(table: Table) -> Table:
    return {_plain(key): value for key, value in table.items()}


def _inherited(tables: dict[str, Table], name: str) -> Table:
    """A stage's table over that of the earlier stage which it is `like`."""
    table = _with_plain_keys(tables[name])
    like, earlier = table.pop("like", None), list(tables)[: list(tables).index(name)]
    if like is not None and like not in earlier:
        raise Refused(f"`like` must name an earlier stage, not {like!r}.")
    return table if like is None else _inherited(tables, like) | table


class _Reader:
    def __init__(self, top: Table, tables: dict[str, Table], out: Path) -> None:
        self._top, self._tables, self._out = top, tables, out
        self._earlier: list[str] = []
        self.used: set[str] = set()

    def step(self, name: str) -> Step:
        if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            raise Refused("A stage's name is its folder's. Use letters, digits, - and _ only.")
        table = _inherited(self._tables, name)
        command, resources = table.pop("command", None), table.pop("resources", {})
        if command not in _STAGE_COMMANDS:
            raise Refused(
                f"Unknown `command` {command!r}. {suggest(str(command), _STAGE_COMMANDS)}"
            )
        if "out" in table:
            raise Refused("A stage writes the folder of its own name. Leave out `out`.")
        declared = COMMANDS[command].settings
        shared = {
            key: self._top[key] for key in _SHARED if key in self._top and key in declared.names()
        }
        values = shared | {key: self._resolve(value) for key, value in table.items()}
        settings = declared.from_mapping({**values, "out": self._out / name})
        self._earlier.append(name)
        return Step(name, command, settings, resources)

    def _resolve(self, value: object) -> object:
        """`$name` stands for an earlier stage's folder, or for a top-level value."""
        if isinstance(value, list):
            return [self._resolve(each) for each in value]
        if not (isinstance(value, str) and value.startswith("$")):
            return value
        name = value[1:]
        if name in self._earlier:
            # Never a bare name, which could be taken for a dataset's.
            return (
                str((self._out / name).absolute()) if self._out == Path() else str(self._out / name)
            )
        if name not in self._top:
            raise Refused(f"{value} is neither an earlier stage nor set. Give --set {name}=VALUE.")
        self.used.add(name)
        return self._top[name]
