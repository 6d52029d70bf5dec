"""From --method and --option to a method."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from proxygen.errors import Refused
from proxygen.methods.method import Method
from proxygen.plugins import Plugin
from proxygen.settings.base import suggest
from proxygen.settings.training import METHODS
from proxygen.store import files

_BUILT_IN = "proxygen.methods."
_plugins: dict[type[Method], Plugin] = {}


def load_method(
    name: str, options: Mapping[str, object], earlier: Mapping[str, object] | None = None
) -> Method:
    """Options that are not given come from `earlier`, if it has them."""
    kind = _method_class(name)
    if options and not kind.names():
        raise Refused(f"--method {name} has no options. Leave out --option.")
    try:
        return kind.from_mapping({**kind.from_fingerprint(earlier or {}), **options})
    except Refused as refusal:
        raise Refused(f"In the options of --method {name}: {refusal}") from None


def method_identity(name: str) -> str:
    """For a fingerprint: a user's file counts by its contents, not by its path."""
    file, _, attribute = name.rpartition(":")
    return f"{attribute} in {files.file_sha256(Path(file))[:16]}" if file.endswith(".py") else name


def method_neighbours(method: Method) -> list[str]:
    """The checksums of the other files that a user's method reads."""
    return _plugins[type(method)].neighbours() if type(method) in _plugins else []


def is_built_in(method: Method) -> bool:
    return type(method).__module__.startswith(_BUILT_IN)


def is_callers_own(name: str) -> bool:
    """Whether this process has defined a method of that name, which another would not know."""
    return any(
        vars(kind).get("name") == name and not kind.__module__.startswith(_BUILT_IN)
        for kind in _descendants(Method.__subclasses__())
    )


def _method_class(name: str) -> type[Method]:
    file, _, attribute = name.rpartition(":")
    if file.endswith(".py"):
        plugin = Plugin(Path(file))
        with plugin.defined(attribute) as kind:
            if not issubclass(kind, Method):
                raise TypeError("it must be a subclass of proxygen.Method")
            _plugins[kind] = plugin
            return kind
    if name in METHODS:
        importlib.import_module(f"proxygen.methods.{name.replace('-', '_')}")
    known = {
        vars(kind)["name"]: kind
        for kind in _descendants(Method.__subclasses__())
        if "name" in vars(kind)
    }
    if name not in known:
        raise Refused(f"Unknown --method {name!r}. {suggest(name, sorted({*METHODS, *known}))}")
    return known[name]


def _descendants(kinds: list[type[Method]]) -> Iterator[type[Method]]:
    for kind in kinds:
        yield kind
        yield from _descendants(kind.__subclasses__())
