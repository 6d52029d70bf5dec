"""What proxy data changes: robust accuracy with it less without it, paired by image."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from proxygen.evaluation.intervals import Z, wilson
from proxygen.store import files
from proxygen.store.dataset import read_table
from proxygen.store.folder import SUMMARY, Folder

REAL_ONLY, WITH_PROXY = "real only", "real + proxy"


@dataclass(frozen=True)
class Gain:
    value: float
    interval: tuple[float, float]  # 95%, over test images and not over training seeds
    count: int

    @classmethod
    def paired(cls, without: np.ndarray, with_proxy: np.ndarray) -> "Gain":
        """From each image's verdicts, with the adjusted Wald interval of Bonett and Price."""
        count = len(without)
        won, lost = int(np.sum(with_proxy & ~without)), int(np.sum(without & ~with_proxy))
        up, down = (won + 1) / (count + 2), (lost + 1) / (count + 2)
        radius = Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
        interval = max(-1.0, up - down - radius), min(1.0, up - down + radius)
        return cls((won - lost) / count, interval, count)

    @property
    def includes_zero(self) -> bool:
        return self.interval[0] <= 0 <= self.interval[1]

    def __str__(self) -> str:
        low, high = (100 * each for each in self.interval)
        sentence = (
            f"The proxy data changes robust accuracy by {100 * self.value:+.1f} points "
            f"(95%: {low:+.1f} to {high:+.1f}, paired on {self.count:,} images)."
        )
        noise = " That interval includes zero, so this run shows neither a gain nor a loss."
        return sentence + noise * self.includes_zero


class Verdicts(NamedTuple):
    """A finished evaluation."""

    summary: dict[str, Any]
    ids: np.ndarray
    robust: np.ndarray

    @classmethod
    def of(cls, folder: Folder) -> "Verdicts":
        summary = json.loads(files.read(folder.path / SUMMARY))
        tables = [read_table(folder, each) for each in folder.require_finished()]
        table = pa.concat_tables(tables)[: summary["count"]]
        return cls(summary, table["id"].to_numpy(), table["broken_by"].is_null().to_numpy())


def gain_among(evaluations: Iterable[Folder]) -> Gain | None:
    """From the first two that were tested alike, one with the proxy and one without."""
    alike: dict[str, list[tuple[str, Verdicts]]] = {}
    for folder in evaluations:
        summary = (verdicts := Verdicts.of(folder)).summary
        test = [folder.fingerprint["data"], *(summary[key] for key in ("suite", "norm", "eps"))]
        alike.setdefault(str(test), []).append((summary["trained_on"], verdicts))
    for group in alike.values():
        ours = [(kind, each) for kind, each in group if kind in (REAL_ONLY, WITH_PROXY)]
        if len(ours) == 2 and len(by_kind := dict(ours)) == 2:
            without, with_proxy = by_kind[REAL_ONLY], by_kind[WITH_PROXY]
            _, *rows = np.intersect1d(without.ids, with_proxy.ids, return_indices=True)
            if len(rows[0]):
                return Gain.paired(without.robust[rows[0]], with_proxy.robust[rows[1]])
    return None


def better_on_validation(
    rows: Mapping[str, Mapping[str, Any]], baseline_path: str
) -> tuple[str | None, str | None]:
    """The better of a baseline and a model, from each one's best validation, and any advice.

    Test images never choose.
    """
    if not all("robust_accuracy" in row for row in rows.values()):
        return None, None
    # One answer to everything is robust too. Training has warned of it.
    if len(learnt := [name for name, row in rows.items() if "at_chance" not in row]) < 2:
        return next(iter(learnt), None), None
    (baseline, model), (without, with_proxy) = rows, (it["robust_accuracy"] for it in rows.values())
    if with_proxy > without:
        return model, None
    advice = (
        f"The proxy data does not help on the validation images: {with_proxy:.1%} are robust "
        f"with it and {without:.1%} without. By them the better model is {baseline_path}"
    )
    count = rows[baseline].get("validation_count")  # the first release did not record it
    if count and with_proxy > wilson(round(without * count), count)[0]:
        advice += f", but {count:,} images cannot settle so small a difference"
    return baseline, f"{advice}."
