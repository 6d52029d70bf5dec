"""`proxygen label`"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from proxygen.assessment.copies import CopyDetector
from proxygen.backend import Backend
from proxygen.classifiers.frozen import backend_for
from proxygen.classifiers.loading import (
    align_classes,
    classifier_digest,
    ledger_of,
    load_onto,
    neighbours_digest,
)
from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.evaluation.diagnosis import refuse_other_order
from proxygen.labelling.labellers import Discriminator, Labellers
from proxygen.labelling.scores import Scores
from proxygen.progress import Progress, log
from proxygen.settings.inference import Label
from proxygen.sources.loader import open_images, open_real
from proxygen.store.background import prefetched
from proxygen.store.classes import Classes
from proxygen.store.dataset import Dataset, table_part
from proxygen.store.folder import Folder
from proxygen.store.inputs import link
from proxygen.store.ledger import LEARNT
from proxygen.store.marks import marks_of
from proxygen.store.parts import Parts, Worker, fill
from proxygen.store.records import Images, Integers
from proxygen.store.splits import RealData


@dataclass(frozen=True)
class Labelled:
    out: str
    count: int
    complete: bool
    # Each classifier's, on held-out real images. Not measured if there was nothing left to do.
    accuracies: list[float] | None

    def __str__(self) -> str:
        so_far = "" if self.complete else " so far"
        return f"{self.out}: scores for {self.count:,} images{so_far}"


@stage(Label)
def label(settings: Label) -> Labelled:
    worker, dataset = Worker.choose(settings.worker), open_images(settings.images)
    plan, found = [shard.digest for shard in dataset.shards], Folder.find(settings.out)
    done = found and found.has_finished(plan)
    scorer = Scorer(settings, dataset, share=0 if done else len(dataset) / worker.count)
    real, classes, discriminator = scorer.real, scorer.classes, scorer.discriminator
    if not done:
        scorer.backend.announce()
    accuracies = _check_accuracy(scorer, real) if real and not done else None

    models = [*scorer.models, *([discriminator.model] if discriminator else [])]
    ledger = ledger_of(models)
    folder = Folder.claim(
        settings.out,
        "label",
        settings.fingerprint(
            images=dataset.folder.identity,
            classifiers=scorer.digests,
            neighbours=neighbours_digest(models),
            classes=classes.to_json(),
            copies=real.digest if real and settings.copies else None,
            discriminator=discriminator.digest if discriminator else None,
        ),
        plan=plan,
        facts={
            "images": link(settings.out, settings.images),
            "data": settings.data and link(settings.out, settings.data),
            "classes": classes.to_json(),
            **ledger.facts(found),
        },
    )
    ledger.write(folder)

    def tables(todo: list[int], progress: Progress) -> Parts:
        shards = prefetched(partial(_read, dataset, classes), todo)
        for index, (numbers, images) in zip(todo, shards, strict=True):
            yield table_part(index, scorer.scores(numbers, images, progress).to_table())

    finished = fill(folder, worker, tables, [shard.rows for shard in dataset.shards])
    count = sum(receipt.rows for receipt in finished)
    return Labelled(str(settings.out), count, len(finished) == len(plan), accuracies)


class Scorer:
    """All that judges the images, of which this worker has `share`."""

    def __init__(
        self, settings: Label, dataset: Dataset, share: float, rows: int | None = None
    ) -> None:
        self.real = real = open_real(settings.data) if settings.data else None
        if not len(dataset):
            raise Refused(f"{dataset.name} holds no images.")
        self.models = models = [load_onto(each, settings.device) for each in settings.classifier]
        self.digests = [classifier_digest(model) for model in models]
        if len(set(self.digests)) < len(models):
            log.warning(
                "One classifier is given twice, so its agreement with itself means nothing."
            )
        self.classes = align_classes(models, [dataset, real.dataset] if real else [dataset])

        activations = sum(model.activations(dataset.shape) for model in models) * share
        backend = Backend.choose(settings, half=torch.float16, activations=activations)
        if not settings.precision:
            backend = backend_for(models, dataset.shape, backend)
        self.backend = backend
        self.labellers = Labellers(models, backend, settings.batch_size, dataset, rows)
        self._detector = CopyDetector(real, dataset, backend) if real and settings.copies else None
        self.discriminator = (
            Discriminator(settings.discriminator, dataset, backend)
            if settings.discriminator
            else None
        )

    def scores(self, numbers: Integers, images: Images, progress: Progress | None = None) -> Scores:
        pixels, given = images
        return Scores(
            numbers,
            given,
            *self.labellers.score(pixels, progress),
            novelty=self._detector.novelty(pixels) if self._detector else None,
            realism=self.discriminator.realism(pixels) if self.discriminator else None,
        )


def _read(dataset: Dataset, classes: Classes, index: int) -> tuple[Integers, Images]:
    shard = dataset.shards[index]
    pixels, labels = dataset.read(shard)
    given = None if labels is None else _renumber(labels, dataset, classes)
    return dataset.column(shard, "id"), Images(pixels, given)


def _renumber(labels: Integers, dataset: Dataset, classes: Classes) -> Integers:
    order = dataset.require_classes().positions_in(classes, mine=dataset.name, theirs="the labels")
    return np.array(order)[labels]


def _check_accuracy(scorer: Scorer, real: RealData) -> list[float]:
    """A classifier near chance usually has the wrong weights, preprocessing or class order."""
    models, classes = scorer.models, scorer.classes
    unseen = ~ledger_of(models).saw(marks_of(real.validation.pieces()), (LEARNT,))
    if not unseen.any():
        raise Refused(
            f"The classifiers learnt from every validation image of {real.dataset.name}, so those "
            "cannot check them. Give the --data that they were fitted on."
        )
    pixels, labels = real.validation.where(unseen).first(len(unseen))
    assert labels is not None
    labels = _renumber(labels, real.dataset, classes)
    predictions = scorer.labellers.score(pixels)[0]
    for model, own in zip(models, predictions.T, strict=True):
        if model.matched_by_position:
            refuse_other_order(model.name, own, labels, classes.titles)
    correct = predictions == labels[:, None]
    # Judged class by class, so that always naming the largest class counts as chance.
    present = np.unique(labels)
    balanced = np.mean([correct[labels == each].mean(axis=0) for each in present], axis=0)
    chance = 1 / max(2, len(present))
    for model, accuracy, score in zip(models, correct.mean(axis=0), balanced, strict=True):
        log.info(
            f"{model.name} is right on {accuracy:.1%} of {len(labels):,} held-out real images."
        )
        if score < chance + min(0.1, math.sqrt(chance) / 3):
            raise Refused(
                f"{model.name} is near chance on {real.dataset.name}: {score:.1%} a class, against "
                f"{chance:.1%}. Check its weights and preprocessing, or train it for longer."
            )
    return [float(accuracy) for accuracy in correct.mean(axis=0)]
