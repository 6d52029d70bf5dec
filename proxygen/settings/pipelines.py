"""Settings of the commands that take a whole pipeline."""

import tomllib
from collections.abc import Mapping, Sequence
from datetime import timedelta

from proxygen.errors import Refused
from proxygen.settings.base import setting
from proxygen.settings.common import OnDevice, WritesFolder


class Pipelined(OnDevice, WritesFolder):
    pipeline: str = setting("A TOML file, or the name of a shipped one.", positional=True)
    set: Mapping[str, object] | None = setting(
        "STAGE.KEY=VALUE, or KEY=VALUE for the top level. STAGE is a table's name or a command. "
        "May be repeated.",
        default=None,
    )
    seed: int | None = setting("The seed of every stage.", default=None, at_least=0, below=2**63)
    sweep: Mapping[str, object] | None = setting(
        "STAGE.KEY=A,B,C: run every combination, and each shared stage once. Values of `seed` are "
        "averaged. May be repeated.",
        default=None,
    )
    reuse: Sequence[str] = setting(
        "Another run, whose unchanged stages are taken and not computed. May be repeated.",
        default=(),
    )

    def check(self) -> None:
        super().check()
        for key in self.axes():
            if key in (self.set or {}) or (key == "seed" and self.seed is not None):
                raise Refused(f"{key} is both swept and set. Leave out one.")

    def axes(self) -> dict[str, list[object]]:
        return {key: _values(key, values) for key, values in (self.sweep or {}).items()}


class Run(Pipelined):
    """Run a pipeline's stages in order, each into its own folder, on all of this machine's GPUs."""

    plan: bool = setting(
        "Fit nothing: check every setting, and give each stage's time and disk.", default=False
    )
    budget: timedelta | None = setting(
        "A time such as 15m or 8h, to which the steps and counts that are left open are sized.",
        default=None,
    )
    pilot: bool = setting("Run a small slice, and project the full job from it.", default=False)
    pilot_count: int = setting("The images in that slice.", default=512, at_least=2)
    only: str | None = setting("Run just the stage of this name.", default=None)
    processes: int | None = setting(
        "Processes that share each stage. Default: one for each GPU, and on a CPU a model and its "
        "baseline run side by side.",
        default=None,
        at_least=1,
    )

    def check(self) -> None:
        super().check()
        if self.plan and (self.pilot or self.only):
            raise Refused("--plan covers the whole run. Leave out --pilot and --only.")


def _values(key: str, values: object) -> list[object]:
    """Each is text or a list, whether it was typed or given in Python."""
    if isinstance(values, str) and values.startswith(("[", '"')):
        try:
            values = tomllib.loads(f"values = [{values}]")["values"]
        except tomllib.TOMLDecodeError as error:
            raise Refused(f"The values of --sweep {key} are not TOML: {error}.") from None
    if not isinstance(values, list | tuple | range):
        values = [each.strip() for each in str(values).split(",")]
    if not values or "" in values:
        raise Refused(f"--sweep {key} has an empty value. Give them as in {key}=1,2,3.")

    def typed(value: object) -> str:
        return str(value).lower() if isinstance(value, bool) else str(value)

    return [list(map(typed, it)) if isinstance(it, list | tuple) else typed(it) for it in values]
