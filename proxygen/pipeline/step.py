"""One stage of a pipeline, with its settings checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from proxygen.commands import COMMANDS
from proxygen.settings.base import Settings
from proxygen.settings.pipelines import Resources


@dataclass(frozen=True)
class Step:
    name: str  # of its table and of its folder
    command: str
    values: dict[str, Any]  # those that are given; the others are left open
    resources: Resources
    needs: list[str]  # the stages whose folders it reads
    kept: int | None  # for a filter: sample until it keeps this many

    @cached_property
    def settings(self) -> Settings:
        return COMMANDS[self.command].settings.from_mapping(self.values)

    def __getitem__(self, setting: str) -> Any:
        return getattr(self.settings, setting)

    def changed(self, **values: object) -> "Step":
        return replace(self, values=self.values | values)

    def run(self) -> Any:
        return COMMANDS[self.command].load()(**self.values)

    def upstream(self, steps: Mapping[str, "Step"], command: str) -> "Step | None":
        """A stage of that command whose output leads to this one's."""
        for step in (steps[name] for name in self.needs):
            if found := step if step.command == command else step.upstream(steps, command):
                return found
        return None
