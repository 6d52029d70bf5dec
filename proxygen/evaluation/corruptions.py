"""Accuracy under common corruptions. No attack is made."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import torch

from proxygen.attacks.pgd import checked
from proxygen.backend import Backend, choose_device, measuring
from proxygen.batching import Batcher
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.loading import classifier_digest, load_onto, neighbours_digest
from proxygen.errors import Refused
from proxygen.evaluation.diagnosis import refuse_other_order
from proxygen.evaluation.runner import AWAITING_OTHERS
from proxygen.evaluation.scoring import known_ledger
from proxygen.progress import Progress
from proxygen.settings.inference import Evaluate
from proxygen.sources.corruptions import STANDARD, Corrupted, open_corruptions
from proxygen.store import files
from proxygen.store.dataset import table_part
from proxygen.store.folder import SUMMARY, Folder
from proxygen.store.ledger import LEARNT, VALIDATED
from proxygen.store.marks import Marks, marks
from proxygen.store.parts import Parts, Worker, fill
from proxygen.store.records import Integers
from proxygen.store.splits import shuffled
from proxygen.tables import table

_PIECE = 2000


@dataclass(frozen=True)
class UnderCorruptions:
    complete: bool = False  # until every worker is done, nothing below is filled in
    count: int = 0  # under each corruption and severity
    scored_on: str = ""
    corruption_accuracy: float = 0.0  # the mean over `averaged` and their severities
    averaged: list[str] = field(default_factory=list)  # the standard 15 if all are there, or all
    by_corruption: dict[str, dict[str, float]] = field(default_factory=dict)  # and by severity

    def __str__(self) -> str:
        if not self.complete:
            return AWAITING_OTHERS
        levels = sorted({level for each in self.by_corruption.values() for level in each})
        rows = [
            [
                name,
                *(f"{each[level]:.1%}" if level in each else "" for level in levels),
                f"{statistics.fmean(each.values()):.1%}",
            ]
            for name, each in self.by_corruption.items()
        ]
        return f"{table(['corruption', *levels, 'mean'], rows)}\n\n{self.headline()}"

    def headline(self) -> str:
        return (
            f"{self.corruption_accuracy:.1%} right under {len(self.averaged)} corruptions and no "
            f"attack, on {self.scored_on}"
        )


class CorruptionTest:
    """A classifier, ready to run, and the rows that it is scored on in each corrupted set."""

    def __init__(self, settings: Evaluate) -> None:
        if settings.eps is not None or settings.curve:
            raise Refused(
                f"{settings.data} holds corruptions, which are not attacked. Leave out --eps."
            )
        self.sets = open_corruptions(settings.data)
        self.model = model = load_onto(settings.model, settings.device)
        first, self.digest = self.sets[0], classifier_digest(model)
        model.inspect(first.shape, settings.data)
        model.reorder(first.classes, settings.data, some=True)
        rows = _unseen(model, self.sets, settings)
        self.seen = len(first.labels) - len(rows)
        if settings.count and settings.count < len(rows):
            rows = np.sort(rows[shuffled(np.arange(settings.count), len(rows), key=0)])
        self.rows, self.labels = rows, first.labels[rows]

        self.backend = Backend(choose_device(settings.device))
        self.network = checked(for_inference(model, self.backend))
        self.batcher = Batcher(
            self.backend,
            settings.batch_size,
            activations=model.activations(first.shape),
            rows=len(rows),
        )

    def predictions(self, corrupted: Corrupted, progress: Progress) -> Integers:
        def on_batch(rows: Integers) -> torch.Tensor:
            return self.network(self.backend.images(np.array(corrupted.read(rows)))).argmax(dim=1)

        return self.batcher.collect(on_batch, self.rows, progress)


def evaluate_corruptions(settings: Evaluate) -> UnderCorruptions:
    test = CorruptionTest(settings)
    sets, model, rows, labels = test.sets, test.model, test.rows, test.labels

    def tables(todo: list[int], progress: Progress) -> Parts:
        test.backend.announce()
        for index in todo:
            predictions = test.predictions(sets[index], progress)
            if model.matched_by_position and model.classes and index == todo[0]:
                refuse_other_order(model.name, predictions, labels, model.classes.titles)
            columns = pa.table({"id": rows, "label": labels, "prediction": predictions})
            yield table_part(index, columns, {"accuracy": float(np.mean(predictions == labels))})

    with TemporaryDirectory() as scratch, measuring(), torch.no_grad():
        names = [[each.corruption, each.severity] for each in sets]
        neighbours = neighbours_digest([model])
        fingerprint = {"model": test.digest, "neighbours": neighbours, "sets": names}
        plan = [files.digest([each.digest, rows.tolist(), labels.tolist()]) for each in sets]
        folder = Folder.claim(settings.out or Path(scratch), "corruptions", fingerprint, plan=plan)
        worker = Worker.choose(settings.worker) if settings.out else Worker()
        receipts = fill(folder, worker, tables, [len(rows)] * len(sets), title="evaluate")
        if len(receipts) < len(sets):
            return UnderCorruptions()
        by_corruption: dict[str, dict[str, float]] = {each.corruption: {} for each in sets}
        for each, receipt in zip(sets, receipts, strict=True):
            by_corruption[each.corruption][str(each.severity)] = receipt.facts["accuracy"]
        averaged = list(STANDARD if by_corruption.keys() >= set(STANDARD) else by_corruption)
        scored_on = f"{len(rows):,} images of {settings.data} at each severity"
        if test.seen:
            scored_on += f", less {test.seen:,} that it had seen"
        mean = statistics.fmean(statistics.fmean(by_corruption[it].values()) for it in averaged)
        result = UnderCorruptions(True, len(rows), scored_on, mean, averaged, by_corruption)
        with folder.lock():
            files.write_if_changed(folder.path / SUMMARY, files.to_json(asdict(result)))
    return result


def _unseen(model: Classifier, sets: list[Corrupted], settings: Evaluate) -> Integers:
    """An image was seen if any form of it was, or if most of its mildest are near one that was."""
    ledger, every = known_ledger(model, None, settings.trained_on), np.arange(len(sets[0].labels))
    if not ledger.lists:
        return every

    def marks_of(each: Corrupted) -> Marks:
        pieces = np.array_split(every, len(every) // _PIECE + 1)
        return np.concatenate([marks(np.array(each.read(rows))) for rows in pieces])

    found, mildest = list(map(marks_of, sets)), min(each.severity for each in sets)
    exact = ledger.holds(np.concatenate(found), LEARNT, VALIDATED).reshape(len(sets), -1)
    mild = np.concatenate(
        [it for it, each in zip(found, sets, strict=True) if each.severity == mildest]
    )
    near = ledger.saw(mild).reshape(-1, len(every))
    if (seen := exact.any(axis=0) | (near.mean(axis=0) >= 0.5)).mean() > 0.5:
        # Some altered copies escape any threshold, so the rest cannot be trusted either.
        raise Refused(
            f"{model.name}, or a model behind it, learnt from the images that {settings.data} was "
            "made of. Give corruptions of images that it has not seen."
        )
    return every[~seen]
