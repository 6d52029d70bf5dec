"""What predictions show: a model at chance, a lost class, or classes in another order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from proxygen.errors import Refused
from proxygen.evaluation.intervals import chance_of_at_least
from proxygen.store.records import Integers

_IMAGES_TO_LOSE_A_CLASS = 5
_GAIN_FROM_REORDERING = 0.3
_CLASSES_SHOWN = 5


def is_at_chance(predictions: Integers, labels: Integers) -> bool:
    """Judged class by class, so that always naming the largest class counts as chance."""
    present, sizes = np.unique(labels, return_counts=True)
    if len(present) < 2 or len(labels) < 2 * _IMAGES_TO_LOSE_A_CLASS:
        return False
    chance = 1 / len(present)
    error = np.sqrt(chance * (1 - chance) * np.sum(1 / sizes)) / len(present)
    return _balanced(predictions, labels) <= chance + min(2 * float(error), (1 - chance) / 4)


def lost_classes(predictions: Integers, labels: Integers, titles: Sequence[str]) -> list[str]:
    """Those that it gives to no image at all."""
    present, sizes = np.unique(labels, return_counts=True)
    lost = np.setdiff1d(present[sizes >= _IMAGES_TO_LOSE_A_CLASS], predictions)
    return [titles[label] for label in lost.tolist()]


def failure(at_chance: bool, lost: Sequence[str]) -> str | None:
    if at_chance:
        return "The model is at chance: it has learnt nothing that holds on new images."
    if not lost:
        return None
    more = f" and {len(lost) - _CLASSES_SHOWN} more" if len(lost) > _CLASSES_SHOWN else ""
    names = ", ".join(map(repr, lost[:_CLASSES_SHOWN])) + more
    what = "a class" if len(lost) == 1 else "classes"
    return f"The model has lost {what}: it never answers {names}."


def failure_in(row: Mapping[str, Any] | None) -> str | None:
    """From a validation's row of the metrics log."""
    return failure(row.get("at_chance", False), row.get("lost_classes", [])) if row else None


def refuse_other_order(
    model: str, predictions: Integers, labels: Integers, titles: Sequence[str]
) -> None:
    """For classes that were matched by position. An order is found on half, and tried on half."""
    rows = np.argsort(labels, kind="stable")
    first, second = rows[::2], rows[1::2]
    present, at = np.unique(np.append(labels, predictions), return_inverse=True)
    labels, predictions = at[: len(labels)], at[len(labels) :]
    # Of equal orders, the one that is there wins.
    confusion = np.eye(len(present)) / 2
    np.add.at(confusion, (labels[first], predictions[first]), 1)
    output_of = scipy.optimize.linear_sum_assignment(confusion, maximize=True)[1]

    moved = second[output_of[labels[second]] != labels[second]]
    if not len(moved):
        return
    predictions, labels = predictions[moved], labels[moved]
    won, lost = np.sum(predictions == output_of[labels]), np.sum(predictions == labels)
    gain = _balanced(predictions, output_of[labels]) - _balanced(predictions, labels)
    # One answer to everything would also be right under some order.
    answers = len(np.unique(predictions)) > 1
    if (
        answers
        and gain >= _GAIN_FROM_REORDERING
        and chance_of_at_least(won, won + lost, 0.5) < 1e-3
    ):
        example = np.bincount(labels[predictions == output_of[labels]]).argmax()
        raise Refused(
            f"{model} seems to number its classes in another order: it answers "
            f"{present[output_of[example]]} for {titles[int(present[example])]!r}, which is number "
            f"{present[example]} here. List the classes in its order, in a `class_names` attribute "
            "or timm's `label_names`. torchvision's order is sorted(names)."
        )


def _balanced(predictions: Integers, labels: Integers) -> float:
    return float(
        np.mean([np.mean(predictions[labels == each] == each) for each in np.unique(labels)])
    )
