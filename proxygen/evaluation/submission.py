"""What RobustBench's leaderboard asks to know of a model."""

import json
import re
from pathlib import Path
from typing import Any

from proxygen.attacks.threat import Threat
from proxygen.classifiers.classifier import Classifier
from proxygen.errors import Refused
from proxygen.store import files
from proxygen.store.folder import SUMMARY, Folder

_TEST_IMAGES = 10_000


def autoattack_result(path: Path, model: str) -> dict[str, Any]:
    folder = Folder.open(path, "evaluate")
    folder.require_finished()
    result = dict(json.loads(files.read(path / SUMMARY)))
    if folder.fingerprint["model"] != model:
        raise Refused(f"{path} is the evaluation of another model. Give this one's.")
    if result["suite"] != "autoattack (standard)" or result["count"] != _TEST_IMAGES:
        raise Refused(
            f"A submission needs AutoAttack on all {_TEST_IMAGES:,} test images, and {path} "
            f"has {result['suite']} on {result['count']:,}."
        )
    return result


def model_info(model: Classifier, result: dict[str, Any] | None) -> dict[str, Any]:
    """`result` is the summary of a standard AutoAttack."""
    assert model.arch and model.classes
    threat = Threat(result["norm"], result["eps"]) if result else model.threat
    in_255ths = threat and threat.norm == "linf" and round(255 * threat.eps, 6).is_integer()
    clean, robust = (
        result and f"{100 * result[key]:.2f}" for key in ("clean_accuracy", "robust_accuracy")
    )
    title = re.sub("-deepmind|-wong|-silu", "", model.arch).replace("wrn", "WideResNet")
    return {
        **dict.fromkeys(["link", "name", "authors", "additional_data", "venue", "footnote"]),
        "number_forward_passes": 1,
        "dataset": {10: "cifar10", 100: "cifar100"}.get(model.classes.count),
        "architecture": title.replace("preact-", "PreAct").replace("resnet18", "ResNet-18"),
        "eps": threat and (f"{255 * threat.eps:.0f}/255" if in_255ths else f"{threat.eps:g}"),
        "clean_acc": clean,
        "reported": robust,
        "autoattack_acc": robust,
    }
