"""A classifier on the test split, shard by shard, with a row of results kept for each image."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from proxygen.backend import Backend, Batcher, choose_device, measuring
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.loading import align_classes, classifier_digest, load_classifier
from proxygen.evaluation.verdicts import Evaluator
from proxygen.progress import Progress, log
from proxygen.settings.inference import Testing
from proxygen.sources.loader import open_real
from proxygen.store import files
from proxygen.store.dataset import read_table, table_part
from proxygen.store.folder import SUMMARY, Folder
from proxygen.store.parts import Parts, Worker, fill, plan_spans, span, span_size
from proxygen.store.records import Integers
from proxygen.store.shuffle import shuffled

AWAITING_OTHERS = "This worker's shards are done. Run again when the others are, for the result."
# Gradients keep a network's activations, in float32.
_COST = 2

# From a shard of test images to the columns of their results.
Measure = Callable[[Evaluator], dict[str, Any]]


class Evaluation:
    def __init__(self, settings: Testing, *, rows: int | None = None) -> None:
        """`rows` is the most images that the network is given at once, if not a shard's."""
        self.settings = settings
        # Without a folder to meet in, a worker's share would pass for the whole.
        self.worker = Worker.choose(settings.worker) if settings.out else Worker()
        self.model = load_classifier(settings.model)
        self.data = open_real(settings.data)
        self.test = self.data.test
        self.count = min(settings.count or len(self.test), len(self.test))
        training = Folder.find(Path(settings.model))
        proxy = training and training.fingerprint.get("synthetic_fraction")
        self.trained_on = "real + proxy" if proxy else "real only" if training else "unknown"
        self._model_digest = classifier_digest(self.model)
        self.classes = align_classes([self.model], [self.data.dataset])
        self.backend = Backend(choose_device(settings.device))
        self.network = for_inference(self.model, self.backend)
        self.batcher = Batcher(
            self.backend,
            settings.batch_size,
            pixels=self.model.input_area(self.data.dataset.shape),
            rows=rows or min(self.count, settings.shard_size),
            cost=_COST,
        )
        if settings.count and settings.count > self.count:
            log.warning(f"{settings.data} has only {self.count:,} test images.")

    def run(
        self,
        stage: str,
        derived: Mapping[str, Any],
        measure: Measure,
    ) -> pa.Table | None:
        """All images' columns from `measure`, or None while other workers' shards are missing."""
        settings = self.settings
        tested = self.data.test_dataset or self.data.dataset
        fingerprint = settings.fingerprint(model=self._model_digest, data=tested.digest, **derived)
        with ExitStack() as stack:
            out = settings.out or Path(stack.enter_context(TemporaryDirectory()))
            folder = Folder.claim(
                out,
                stage,
                fingerprint,
                plan=plan_spans(self.count, settings.shard_size, Folder.find(out)),
                facts={"classes": self.classes.to_json()},
            )
            tables = partial(self._tables, folder, measure)
            with measuring():
                receipts = fill(folder, self.worker, tables, partial(span_size, folder))
            if len(receipts) < len(folder.plan):
                return None
            return pa.concat_tables(read_table(folder, each) for each in receipts)[: self.count]

    def record(self, summary: Mapping[str, Any]) -> None:
        """Put the summary beside the per-image results, for `report` and for people."""
        if self.settings.out:
            with Folder.open(self.settings.out).lock():
                files.write_if_changed(self.settings.out / SUMMARY, files.to_json(summary))

    def _tables(
        self, folder: Folder, measure: Measure, todo: list[int], progress: Progress
    ) -> Parts:
        order = self._order()
        for index in todo:
            rows = order(span(folder, index))
            pixels, labels = self.test.read(rows)
            assert labels is not None
            numbers = self.test.positions(rows)
            evaluator = Evaluator(self.network, self.backend, self.batcher, pixels, labels, numbers)
            table = pa.table({"id": numbers, "label": labels, **measure(evaluator)})
            progress.advance(len(rows))
            yield table_part(index, table)

    def _order(self) -> Callable[[Integers], Integers]:
        """Test images go in their stored order, unless the first ones would be of one class."""
        if self.data.test_dataset:
            changes = sum(np.count_nonzero(np.diff(piece)) for piece in self.test.reader.labels())
            if changes < max(self.classes.count, len(self.test) / 10):
                return lambda places: shuffled(places, len(self.test), key=0)
        return lambda places: places
