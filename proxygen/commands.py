"""The commands that are stages: each one's settings, and its function, imported on demand."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxygen.settings import data, inference, training
from proxygen.settings.base import Settings


@dataclass(frozen=True)
class Command:
    settings: type[Settings]
    function_name: str  # also that of its module in `stages`

    @property
    def function(self) -> Callable[..., Any]:
        module = importlib.import_module(f"proxygen.stages.{self.function_name}")
        return getattr(module, self.function_name)

    def run(self, settings: Settings) -> Any:
        return self.function(**vars(settings))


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
