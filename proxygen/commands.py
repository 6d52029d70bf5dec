"""The commands that are stages, and how keywords become the settings that each runs with."""

import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast, overload

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.settings import data, inference, training
from proxygen.settings.base import Settings, description, flag
from proxygen.settings.parsing import Given
from proxygen.store.folder import Folder
from proxygen.urls import as_typed


@dataclass(frozen=True)
class Command:
    settings: type[Settings]
    function_name: str  # also that of its module in `stages`

    def load(self) -> Callable[..., Any]:
        module = importlib.import_module(f"proxygen.stages.{self.function_name}")
        return getattr(module, self.function_name)


COMMANDS = {
    "import": Command(data.Import, "import_data"),
    "fit generator": Command(training.FitGenerator, "fit_generator"),
    "fit classifier": Command(training.FitClassifier, "fit_classifier"),
    "sample": Command(inference.Sample, "sample"),
    "label": Command(inference.Label, "label"),
    "filter": Command(data.Filter, "filter"),
    "train": Command(training.Train, "train"),
    "evaluate": Command(inference.Evaluate, "evaluate"),
    "certify": Command(inference.Certify, "certify"),
    "assess": Command(inference.Assess, "assess"),
    "report": Command(data.Report, "report"),
    "export": Command(data.Export, "export"),
    "status": Command(data.Status, "status"),
    "verify": Command(data.Verify, "verify"),
}


def started_values(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    """Of these settings, the values that their folder was started with, if it has been."""
    out = getattr(settings, "out", None)
    folder = Folder.find(out) if out else None
    command = folder and COMMANDS.get(folder.stage)
    if not (folder and command and isinstance(settings, command.settings)):
        return {}
    recorded = settings.from_fingerprint(folder.fingerprint)
    values = {name: recorded[name] for name in names if name in recorded}
    for name, value in values.items():
        if getattr(settings, name) not in (None, value) and not isinstance(value, list):
            log.info(f"Going on with {flag(name)} {value}, as {out} was started.")
    return values


def as_started[Declared: Settings](settings: Declared, given: Mapping[str, object]) -> Declared:
    left_open = [name for name in settings.names() if given.get(name) is None]
    # A setting that conflicts with the folder's is left for it to refuse, by name.
    with suppress(Refused):
        return replace(settings, **started_values(settings, left_open))
    return settings


class Function[**Arguments, Returned](Protocol):
    """Editors complete the first form. The second allows a path as text, "8/255" or a Module."""

    @overload
    def __call__(self, *args: Arguments.args, **keywords: Arguments.kwargs) -> Returned: ...
    @overload
    def __call__(self, **keywords: object) -> Returned: ...


def stage[**Arguments, Declared: Settings, Result](
    declared: Callable[Arguments, Declared],
) -> Callable[[Callable[[Declared], Result]], Function[Arguments, Result]]:
    """Turn a function of a Settings object into a function of its keywords, with their types.

    A setting that is left open takes the value that its folder was started with.
    """

    def decorate(run: Callable[[Declared], Result]) -> Function[Arguments, Result]:
        def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            settings = _with_datasets_on_disk(declared(*args, **keywords))
            return _with_urls(run(as_started(settings, keywords)))

        functools.update_wrapper(call, run)
        call.__doc__ = _documentation(cast(type[Settings], declared))
        signature = inspect.signature(declared)
        vars(call)["__signature__"] = signature.replace(
            parameters=[
                signature.parameters[each.name].replace(annotation=inspect.Parameter.empty)
                for each in cast(type[Settings], declared).listed()
            ],
            return_annotation=inspect.signature(run).return_annotation,
        )
        return cast(Function[Arguments, Result], call)

    return decorate


def _documentation(declared: type[Settings]) -> str:
    objects = {"data": "Dataset", "model": "Module", "either": "Dataset or a Module"}
    lines = [declared.__doc__ or "", "", "Args:"]
    for field in declared.listed():
        also = f" Or a {objects[takes]}." if (takes := field.metadata["takes"]) else ""
        text = re.sub(
            "--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", description(field)
        )
        text = text.replace("May be repeated.", "Give one or several.")
        lines += textwrap.wrap(
            f"{field.name}: {text}{also}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    return "\n".join(lines)


def _with_datasets_on_disk[Declared: Settings](settings: Declared) -> Declared:
    def on_disk(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(on_disk, value))
        if not isinstance(value, Given) or value.is_module:
            return value
        from proxygen.sources.loader import cache_dataset  # `status` and `--help` do without it

        return str(cache_dataset(value.value))

    return replace(settings, **{name: on_disk(each) for name, each in vars(settings).items()})


def _with_urls(result: Any) -> Any:
    texts = {name: as_typed(each) for name, each in vars(result).items() if isinstance(each, str)}
    return replace(result, **texts)
