"""`proxygen evaluate`"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from proxygen.attacks.threat import Threat
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.evaluation.corruptions import UnderCorruptions, evaluate_corruptions
from proxygen.evaluation.runner import Evaluation
from proxygen.evaluation.suites import COSTLY, Suite, autoattack_suite, gradient_suite, quick_suite
from proxygen.evaluation.summary import Evaluated, summarise
from proxygen.evaluation.verdicts import UNBROKEN, Evaluator
from proxygen.settings.common import check_eps
from proxygen.settings.inference import Evaluate
from proxygen.sources.corruptions import holds_corruptions
from proxygen.store.dataset import read_table
from proxygen.store.folder import Folder
from proxygen.store.records import Integers

_NEEDED = "needed_fab_or_square"


@stage(Evaluate)
def evaluate(settings: Evaluate) -> Evaluated | UnderCorruptions:
    if holds_corruptions(settings.data):
        return evaluate_corruptions(settings)
    evaluation = Evaluation(settings)
    threat = threat_for(settings, evaluation.model.threat)
    radii = sorted({*settings.curve, threat.eps}) if settings.curve else []
    suites = {
        radius: suite_for(settings, evaluation, Threat(threat.norm, radius))
        for radius in radii or [threat.eps]
    }
    suite, sample = suites[threat.eps], None
    if settings.attack == "quick":
        sample = settings.sample_among(evaluation.count)
    measure = partial(_measure, suites, threat, radii)
    fallback = min(evaluation.count, max(settings.fallback_count or evaluation.count, sample or 0))
    if sample and fallback < evaluation.count and _needed_costly_attacks(settings.out):
        evaluation.count = fallback

    derived = {"attack": suite.name, **asdict(threat), "curve": radii, "sample_count": sample}
    with evaluation.claimed("evaluate", cut=sample or 0, **derived) as folder:
        # The first images get every attack. The others are spared those that found nothing there.
        if sample:
            tried = evaluation.first_results(folder, measure, sample)
            if tried[_NEEDED].to_numpy().any() or sample >= evaluation.count:
                folder, sample = evaluation.shortened(folder, fallback), None
            else:
                measure = partial(measure, skipped=COSTLY)
        results = evaluation.results(folder, measure)
    if results is None:
        return Evaluated(suite.name, threat.norm, threat.eps, evaluation.trained_on)
    summary = replace(summarise(results, evaluation, suite, threat, radii), sample_count=sample)
    evaluation.record(asdict(summary))
    return summary


def _needed_costly_attacks(out: Path | None) -> bool:
    """Whether an earlier call has found so, and shortened its folder."""
    started = Folder.find(out) if out else None
    if not (started and started.fingerprint.get("sample_count")):
        return False
    tables = (read_table(started, each) for each in started.finished_parts())
    return any(each[_NEEDED].to_numpy().any() for each in tables)


def _measure(
    suites: dict[float, Suite],
    threat: Threat,
    radii: list[float],
    evaluator: Evaluator,
    skipped: Sequence[str] = (),
) -> dict[str, Any]:
    def attack(radius: float, standing: Integers) -> np.ndarray:
        suite = suites[radius].without(skipped)
        return evaluator.broken_by(suite, Threat(threat.norm, radius), standing)

    predictions, flat = evaluator.predictions(), evaluator.zero_gradients()
    broken_by = attack(threat.eps, predictions)
    columns = {
        "prediction": predictions,
        "broken_by": pa.array(broken_by, pa.string(), mask=broken_by == UNBROKEN),
        "zero_gradient": flat,
        "unsteady": evaluator.predictions() != predictions,
    }
    # What a smaller ball breaks, a larger one does too, so it is not attacked again.
    standing, needed = predictions, np.isin(broken_by, COSTLY)
    for radius in radii:
        verdicts = broken_by if radius == threat.eps else attack(radius, standing)
        standing = np.where(verdicts == UNBROKEN, standing, -1)
        needed |= np.isin(verdicts, COSTLY)
        columns[f"robust_at_{radius!r}"] = standing == evaluator.labels
    if suites[threat.eps].name.startswith("quick"):
        columns[_NEEDED] = needed
    return columns


def threat_for(settings: Evaluate, trained: Threat | None) -> Threat:
    norm = settings.norm or (trained.norm if trained else "linf")
    if settings.eps is not None:
        return Threat(norm, settings.eps)
    if trained and trained.norm == norm:
        return trained
    raise Refused(
        f"{settings.model} was not trained for an {norm} radius. Give one, as in --eps 8/255."
    )


def suite_for(settings: Evaluate, evaluation: Evaluation, threat: Threat) -> Suite:
    check_eps(threat.norm, threat.eps)
    network, classes = evaluation.network, evaluation.classes.count
    if settings.attack == "autoattack":
        return autoattack_suite(network, threat, classes, settings.seed)
    if settings.attack == "quick":
        return quick_suite(network, evaluation.half_network, threat, classes, settings.seed)
    return gradient_suite(
        settings.attack,
        network,
        threat,
        steps=settings.attack_steps,
        restarts=settings.restarts,
        seed=settings.seed,
    )
