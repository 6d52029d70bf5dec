"""Gathering a folder's stages, finished or not, into the page."""

import json
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from proxygen.assessment.measures import measure_rows
from proxygen.reports import pools
from proxygen.reports.charts import LineChart, line_chart
from proxygen.store.checkpoints import Checkpoints
from proxygen.store.folder import SUMMARY, Folder
from proxygen.store.inputs import follow
from proxygen.store.receipts import busy_seconds
from proxygen.training.checkpoints import METRICS


def render(root: Folder) -> str:
    stages = dict(_stages(root, root.path.resolve().name))

    def of(*kinds: str) -> dict[str, Folder]:
        return {name: each for name, each in stages.items() if each and each.stage in kinds}

    def summaries(kind: str) -> dict[str, dict[str, Any]]:
        paths = {name: each.path / SUMMARY for name, each in of(kind).items() if not each.missing()}
        return {
            name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()
        }

    results = dict(
        sorted(summaries("evaluate").items(), key=lambda item: item[1]["trained_on"] != "real only")
    )
    trainings = of("train", "fit classifier", "fit generator")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("proxygen.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        title=root.path.resolve().name,
        results=results,
        gain=_gain(list(results.values())),
        assessments={
            name: measure_rows(each["measures"]) for name, each in summaries("assess").items()
        },
        examples={
            name: rows
            for name, each in (of("filter") or of("sample") or of("import")).items()
            if (rows := pools.examples(each))
        },
        filters={name: _filter(each, of("label")) for name, each in of("filter").items()},
        votes={name: pools.votes(each) for name, each in of("label").items()},
        neighbours={
            name: rows
            for name, each in of("label").items()
            if (pool := _pool(each)) and (rows := pools.neighbours(pool, each))
        },
        charts=list(filter(None, _charts(trainings, results, summaries("certify")))),
        stages=[_row(name, each) for name, each in stages.items()],
    )


def _stages(folder: Folder | None, name: str) -> Iterator[tuple[str, Folder | None]]:
    if folder is None or folder.plan:
        yield name, folder
        return
    for child in folder.children:
        yield from _stages(
            Folder.find(folder.file(child)), child if folder.stage == "run" else f"{name}/{child}"
        )


def _gain(results: list[dict[str, Any]]) -> float | None:
    """The proxy's gain in robust accuracy, if there is one pair to compare, tested alike."""
    if [each["trained_on"] for each in results] != ["real only", "real + proxy"]:
        return None
    real, proxy = results
    alike = all(real[key] == proxy[key] for key in ("suite", "norm", "eps", "count"))
    return proxy["robust_accuracy"] - real["robust_accuracy"] if alike else None


def _pool(labels: Folder) -> Folder | None:
    """The folder that these labels score, if it is still as it was."""
    pool = Folder.find(Path(follow(labels.path, labels.facts["images"])))
    return pool if pool and pool.identity == labels.fingerprint["images"] else None


def _filter(folder: Folder, labels: dict[str, Folder]) -> dict[str, Any]:
    sources = [
        _pool(each) for each in labels.values() if each.identity == folder.fingerprint["labels"]
    ]
    dropped = pools.dropped_examples(folder, sources[0]) if sources and sources[0] else {}
    return pools.funnel(folder) | {"dropped": dropped}


def _charts(
    trainings: dict[str, Folder], results: dict[str, Any], certificates: dict[str, Any]
) -> Iterator[LineChart | None]:
    def curves(key: str, kind: str) -> dict[str, list[tuple[float, float]]]:
        logs = {name: each.path / METRICS for name, each in trainings.items() if each.stage == kind}
        return {
            name: [
                (row["step"], row[key])
                for row in map(json.loads, log.read_text().splitlines())
                if key in row
            ]
            for name, log in logs.items()
            if log.exists()
        }

    def against_eps(result: dict[str, Any]) -> list[tuple[float, float]]:
        points = {0: result["clean_accuracy"], result["eps"]: result["robust_accuracy"]}
        return sorted(
            (points | {row["eps"]: row["robust_accuracy"] for row in result["curve"]}).items()
        )

    # Reversed into the order of the training curves, so that each model keeps its colour.
    by_eps = {name: against_eps(each) for name, each in reversed(results.items())}
    by_radius = {
        name: [(row["radius"], row["accuracy"]) for row in each["curve"]]
        for name, each in certificates.items()
    }
    yield line_chart("Test accuracy against ε", "ε", by_eps, share=True)
    yield line_chart("Certified accuracy", "L2 radius", by_radius, share=True)
    yield line_chart(
        "Robust accuracy on validation", "step", curves("robust_accuracy", "train"), share=True
    )
    yield line_chart("Training loss", "step", curves("loss", "train"))
    yield line_chart(
        "Labellers on validation", "step", curves("clean_accuracy", "fit classifier"), share=True
    )
    yield line_chart("Generator's loss", "step", curves("loss", "fit generator"))


def _row(name: str, folder: Folder | None) -> dict[str, Any]:
    if folder is None:
        return {"name": name, "state": "not started", "seconds": 0}
    receipts = folder.finished_parts()
    checkpoint = None if receipts else next(Checkpoints(folder.path).newest_first(), None)
    seconds = checkpoint.seconds if checkpoint else busy_seconds(receipts)
    return {
        "name": name,
        "stage": folder.stage,
        "state": "complete" if len(receipts) == len(folder.plan) else "unfinished",
        "seconds": seconds,
        "time": str(timedelta(seconds=round(seconds))),
        "settings": {"fingerprint": folder.identity} | folder.fingerprint | folder.versions,
    }
