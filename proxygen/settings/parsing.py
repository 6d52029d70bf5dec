"""Values as users type them. Each parser raises ValueError with what it expected."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from proxygen.errors import Refused
from proxygen.urls import is_remote

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def whole_number(value: object) -> int:
    match = re.fullmatch(r"(-?\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?)([km]?)", str(value).strip().lower())
    if match:
        result = Fraction(match[1].replace("_", "")) * _MULTIPLIERS[match[2]]
        # "1.000" is a thousand in much of the world, so it is not taken for 1.
        if result.denominator == 1 and not re.fullmatch(r"\d+\.\d{3}", match[0]):
            return int(result)
    raise ValueError("a whole number such as 1_000, 50k or 6M")


def number(value: object) -> float:
    numerator, slash, denominator = str(value).partition("/")
    try:
        result = float(numerator) / (float(denominator) if slash else 1)
        if abs(result) < float("inf"):
            return result
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError("a number such as 0.031 or 8/255")


def duration(value: object) -> timedelta:
    """It needs a unit, since 15 could be seconds or minutes."""
    amount = r"(\d{1,6}(?:\.\d+)?)\s*([smhd])(?:ec|in|r)?\s*"
    if isinstance(value, timedelta) and value > timedelta():
        return value
    if re.fullmatch(f"({amount})+", typed := str(value).strip().lower()):
        parts = re.findall(amount, typed)
        if seconds := sum(float(count) * _SECONDS[unit] for count, unit in parts):
            return timedelta(seconds=seconds)
    raise ValueError("a time such as 90s, 15m or 1h30m")


def boolean(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


class Given(str):
    """A module or a dataset that stands in Python where a path would. As text it is its kind."""

    value: Any

    def __new__(cls, value: object) -> "Given":
        given = super().__new__(cls, type(value).__name__)
        given.value = value
        return given

    @property
    def is_module(self) -> bool:
        return hasattr(self.value, "named_modules")


def as_reference(value: object) -> str:
    """A name or a path, or else a module or a map-style dataset."""
    if isinstance(value, Given):
        return value
    splits = list(value.values()) if isinstance(value, Mapping) else [value]
    plain = str | bytes | list | tuple | dict
    indexed = all(hasattr(each, "__getitem__") and not isinstance(each, plain) for each in splits)
    return Given(value) if (indexed and splits) or hasattr(value, "named_modules") else text(value)


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a name or a path")
    path = re.sub("^file://", "", os.fspath(value))
    if is_remote(path) and re.search(r"^\w+:/+[^/]*@|\?", path):
        raise Refused("Give credentials in the environment. A URL must have no user, key or query.")
    return os.path.expanduser(path)  # noqa: PTH111  (Path would rewrite names that are no paths)


def place(value: object) -> Path:
    if len((path := Path(text(value))).parts) == 1 and is_remote(f"{path}/"):
        raise ValueError("a path, or a URL with its bucket")
    return path


def several(parse: Callable[[object], Any]) -> Callable[[object], tuple[Any, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def assignments(value: object) -> dict[str, object]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [each.partition("=") for each in several(str)(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("KEY=VALUE")
    return {key.strip().replace("-", "_"): each.strip() for key, _, each in pairs}


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def parser_for(annotation: Any) -> Callable[[object], Any]:
    if get_origin(annotation) is Literal:
        return one_of(*get_args(annotation))
    parsers: dict[Any, Callable[[object], Any]] = {
        int: whole_number,
        float: number,
        bool: boolean,
        timedelta: duration,
        str: text,
        Path: place,
        Sequence[str]: several(text),
        Sequence[float]: several(number),
        Mapping[str, object]: assignments,
    }
    return parsers[annotation]


def decode_text(content: bytes) -> str:
    """As an editor or a spreadsheet saved it: by its byte order mark, or UTF-8, or Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
