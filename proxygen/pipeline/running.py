"""`proxygen run`"""

from dataclasses import dataclass
from typing import Any

from proxygen.commands import COMMANDS
from proxygen.pipeline.reading import Step, read_pipeline
from proxygen.progress import log
from proxygen.quality.intervals import with_interval
from proxygen.settings.base import stage
from proxygen.settings.inference import Evaluate
from proxygen.settings.pipelines import Run
from proxygen.settings.training import Train
from proxygen.store.folder import Folder
from proxygen.tables import table


@dataclass(frozen=True)
class Ran:
    out: str
    stages: dict[str, Any]  # each stage's own result
    comparison: list[dict[str, Any]]  # a row for each evaluation

    def __str__(self) -> str:
        if not self.comparison:
            return f"{self.out}: {len(self.stages)} stages are complete"
        rows = [
            [
                row["trained_on"],
                row["model"],
                with_interval(row["clean_accuracy"], row["clean_interval"]),
                with_interval(row["robust_accuracy"], row["robust_interval"]),
                f"{row['suite']}, {row['norm']} ε = {row['eps']:.4g}",
                row["count"],
            ]
            for row in self.comparison
        ]
        return table(
            ["trained on", "folder", "clean (95%)", "robust (95%)", "attack", "images"], rows
        )


@stage(Run)
def run(settings: Run) -> Ran:
    steps = read_pipeline(settings)
    Folder.claim(settings.out, "run", {}, children=[step.name for step in steps])
    results = {}
    for number, step in enumerate(steps, 1):
        log.info(f"[{number}/{len(steps)}] {step.name}: {step.command}")
        result = results[step.name] = COMMANDS[step.command].run(step.settings)
        log.info(result.headline() if step.command == "evaluate" else str(result))
    return Ran(str(settings.out), results, _comparison(steps, results))


def _comparison(steps: list[Step], results: dict[str, Any]) -> list[dict[str, Any]]:
    trained = {str(step.settings.out): step for step in steps if isinstance(step.settings, Train)}
    keys = ["suite", "norm", "eps", "count", "clean_accuracy", "robust_accuracy"]
    keys += ["clean_interval", "robust_interval"]
    rows = []
    for step in steps:
        if isinstance(step.settings, Evaluate):
            model = trained.get(step.settings.model)
            proxy = model and isinstance(model.settings, Train) and model.settings.synthetic
            rows.append(
                {
                    "trained_on": "real + proxy" if proxy else "real only" if model else "unknown",
                    "model": model.name if model else step.settings.model,
                    **{key: getattr(results[step.name], key) for key in keys},
                }
            )
    return sorted(rows, key=lambda row: row["trained_on"] != "real only")
