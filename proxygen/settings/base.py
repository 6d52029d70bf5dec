"""How a setting is declared, parsed and checked."""

import dataclasses
import difflib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field
from types import NoneType
from typing import Any, ParamSpec, Self, TypeVar, dataclass_transform, get_args

from proxygen.errors import Refused
from proxygen.settings.parsing import parser_for

Arguments = ParamSpec("Arguments")
Declared = TypeVar("Declared")
Result = TypeVar("Result")

_BOUNDS = {
    "at_least": operator.ge,
    "at_most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}


def setting(help: str, *, default: Any = MISSING, positional: bool = False, **bounds: float) -> Any:
    """Declare a setting. `bounds` are any of at_least, at_most, above and below."""
    metadata = {"help": help, "positional": positional, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def value_type(field: Field[Any]) -> Any:
    """A setting's type without its `| None`."""
    members = get_args(field.type)
    return members[0] if NoneType in members else field.type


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

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


def suggest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."


def _parse(field: Field[Any], value: object) -> object:
    try:
        parsed = parser_for(value_type(field))(value)
        for bound, limit in field.metadata.get("bounds", {}).items():
            if not _BOUNDS[bound](parsed, limit):
                raise ValueError(f"{bound.replace('_', ' ')} {limit:,}")
    except ValueError as expected:
        name = field.name.upper() if field.metadata.get("positional") else flag(field.name)
        raise Refused(f"{name} must be {expected}, not {value!r}.") from None
    return parsed


def stage(
    declared: Callable[Arguments, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[Arguments, Result]]:
    """Turn a function of a Settings object into a function of its keywords, with their types."""

    def decorate(run: Callable[[Declared], Result]) -> Callable[Arguments, Result]:
        def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return run(declared(*args, **keywords))

        functools.update_wrapper(call, run)
        call.__doc__ = declared.__doc__
        vars(call)["__signature__"] = inspect.signature(declared).replace(
            return_annotation=inspect.signature(run).return_annotation
        )
        return call

    return decorate
