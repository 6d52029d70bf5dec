"""How a setting is declared, parsed and checked."""

import dataclasses
import difflib
import inspect
import operator
from collections.abc import Mapping
from dataclasses import MISSING, Field
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, Self, dataclass_transform, get_args

from proxygen.errors import Refused
from proxygen.settings.parsing import Given, as_reference, parser_for, several

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


_BOUNDS = {
    "at_least": operator.ge,
    "at_most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}


def setting(
    help: str,
    *,
    default: Any = MISSING,
    positional: bool = False,
    recorded: bool = True,
    takes: Literal["data", "model", "either"] | None = None,
    group: str | None = None,
    **bounds: float,
) -> Any:
    """Declare a setting. `bounds` are any of at_least, at_most, above and below.

    Its value goes into the fingerprint unless `recorded` is false. That is for settings that leave
    the output's meaning alone, and for paths, whose contents the stage records as a digest.
    In Python it also `takes` a Dataset or a Module. `group` is its heading in `--help`.
    """
    metadata = {"help": help, "positional": positional, "recorded": recorded, "bounds": bounds}
    metadata |= {"takes": takes, "group": group}
    return dataclasses.field(default=default, metadata=metadata)


def value_type(field: Field[Any]) -> Any:
    """A setting's type without its `| None`."""
    members = get_args(field.type)
    return members[0] if NoneType in members else field.type


def description(field: Field[Any]) -> str:
    shown = field.default is not False and isinstance(field.default, str | int | float)
    return str(field.metadata["help"]) + f" Default: {str(field.default).lower()}." * shown


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(setting,))
class Declaration:
    """Makes each subclass a frozen, keyword-only dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)


class Settings(Declaration):
    """Values are parsed and checked on construction, whichever interface they came through."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not (value is None and field.default is None):
                object.__setattr__(self, field.name, _parse(field, value))
        self.check()

    def check(self) -> None:
        """Refuse what the type and bounds of a single setting cannot express."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> Self:
        for key in values:
            if key not in cls.names():
                raise Refused(f"Unknown key {key!r}. {suggest(key, cls.names())}")
        for field in dataclasses.fields(cls):
            if field.default is MISSING and field.name not in values:
                raise Refused(f"{field.name!r} is missing. {field.metadata.get('help', '')}")
        return cls(**values)

    def with_defaults(self, **defaults: object) -> Self:
        """Fill in the settings that were left for the data to decide."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def fingerprint(self, **derived: object) -> dict[str, Any]:
        """What decides the output's meaning: the recorded settings, and the inputs' digests."""
        return self.pick(*self._recorded_names()) | derived

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a folder with this fingerprint was started with."""
        # A setting that is newer than the folder was left open.
        newer = {each.name for each in dataclasses.fields(cls) if each.default is None}
        names = [name for name in cls._recorded_names() if name in fingerprint or name in newer]
        return {name: fingerprint.get(name) for name in names}

    @classmethod
    def _recorded_names(cls) -> list[str]:
        return [
            each.name for each in dataclasses.fields(cls) if each.metadata.get("recorded", True)
        ]

    @classmethod
    def listed(cls) -> list[Field[Any]]:
        """Required settings first, then a command's own, then those that it inherits."""
        names = [name for kind in cls.__mro__ for name in inspect.get_annotations(kind)]
        return sorted(
            dataclasses.fields(cls),
            key=lambda field: (field.default is not MISSING, names.index(field.name)),
        )

    def build[Fields: "DataclassInstance"](self, kind: type[Fields], **others: object) -> Fields:
        """A dataclass whose fields are filled from the settings of the same names."""
        shared = [each.name for each in dataclasses.fields(kind) if each.name in self.names()]
        return kind(**self.pick(*shared) | others)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


def suggest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."


def _parse(field: Field[Any], value: object) -> object:
    try:
        parse = parser_for(value_type(field))
        if takes := field.metadata.get("takes"):
            one = partial(_reference, takes)
            parse = one if value_type(field) is str else several(one)
        parsed = parse(value)
        for bound, limit in field.metadata.get("bounds", {}).items():
            if not _BOUNDS[bound](parsed, limit):
                raise ValueError(f"{bound.replace('_', ' ')} {limit:,}")
    except ValueError as expected:
        name = field.name.upper() if field.metadata.get("positional") else flag(field.name)
        raise Refused(f"{name} must be {expected}, not {value!r:.200}.") from None
    return parsed


def _reference(takes: str, value: object) -> str:
    reference = as_reference(value)
    if isinstance(reference, Given) and takes == ("data" if reference.is_module else "model"):
        raise ValueError(f"a name, a path or a {'Dataset' if takes == 'data' else 'Module'}")
    return reference
