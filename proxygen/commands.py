"""The commands that are stages, and how keywords become the settings that each runs with."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.settings import data, inference, training
from proxygen.settings.base import Settings, flag
from proxygen.store.folder import Folder

Arguments = ParamSpec("Arguments")
Declared = TypeVar("Declared", bound=Settings)
Result = TypeVar("Result")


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


def stage(
    declared: Callable[Arguments, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[Arguments, Result]]:
    """Turn a function of a Settings object into a function of its keywords, with their types.

    A setting that is left open takes the value that its folder was started with.
    """

    def decorate(run: Callable[[Declared], Result]) -> Callable[Arguments, Result]:
        def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            settings = declared(*args, **keywords)
            left_open = [name for name in settings.names() if keywords.get(name) is None]
            # A setting that conflicts with the folder's is left for it to refuse, by name.
            with suppress(Refused):
                settings = replace(settings, **started_values(settings, left_open))
            return run(settings)

        functools.update_wrapper(call, run)
        call.__doc__ = declared.__doc__
        vars(call)["__signature__"] = inspect.signature(declared).replace(
            return_annotation=inspect.signature(run).return_annotation
        )
        return call

    return decorate
