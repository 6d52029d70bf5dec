"""A classifier on the test split, shard by shard, with a row of results kept for each image."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from proxygen.backend import Backend, Network, choose_device, fastest_dtype, measuring
from proxygen.batching import WITH_GRADIENTS, Batcher
from proxygen.classifiers.frozen import backend_for, for_inference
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
from proxygen.store.splits import shuffled

AWAITING_OTHERS = "This worker's shards are done. Run again when the others are, for the result."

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
        self._progress: Progress | None = None
        self.network = self._watched(for_inference(self.model, self.backend))
        self.batcher = Batcher(
            self.backend,
            settings.batch_size,
            activations=WITH_GRADIENTS * self.model.activations(self.data.dataset.shape),
            rows=rows or min(self.count, settings.shard_size),
        )
        if settings.count and settings.count > self.count:
            log.warning(f"{settings.data} has only {self.count:,} test images.")

    @cached_property
    def half_network(self) -> Network | None:
        """For attacks to search on, where half precision is faster. It judges nothing."""
        half = replace(self.backend, dtype=fastest_dtype(self.backend.device))
        half = backend_for([self.model], self.data.dataset.shape, half)
        if half.dtype == torch.float32:
            return None
        log.info("APGD searches in bfloat16, and float32 judges what it finds.")
        return self._watched(for_inference(self.model, half))

    def _watched(self, network: Network) -> Network:
        """One batch of AutoAttack can take many minutes, so progress shows from inside it."""

        def watched(images: Tensor) -> Tensor:
            if self._progress:
                self._progress.count_passes(len(images))
            return network(images)

        return watched

    @contextmanager
    def claimed(self, stage: str, *, cut: int = 0, **derived: object) -> Iterator[Folder]:
        """The folder of results, which is a scratch one without --out. A shard ends at `cut`."""
        settings = self.settings
        tested = self.data.test_dataset or self.data.dataset
        with ExitStack() as stack:
            out = settings.out or Path(stack.enter_context(TemporaryDirectory()))
            folder = Folder.claim(
                out,
                stage,
                settings.fingerprint(model=self._model_digest, data=tested.digest, **derived),
                plan=plan_spans(self.count, settings.shard_size, Folder.find(out), cut=cut),
                facts={"classes": self.classes.to_json()},
            )
            if not folder.is_complete():
                self.backend.announce()
            yield folder

    def results(self, folder: Folder, measure: Measure) -> pa.Table | None:
        """All images' columns from `measure`, or None while other workers' shards are missing."""
        tables = self._filled(folder, self.worker, measure)
        return pa.concat_tables(tables)[: self.count] if len(tables) == len(folder.plan) else None

    def first_results(self, folder: Folder, measure: Measure, count: int) -> pa.Table:
        """The same for the first images. Every worker needs them, so none waits for another."""
        plan = [entry for entry in folder.plan if span(entry)[0] < count]
        return pa.concat_tables(self._filled(replace(folder, plan=plan), Worker(), measure))

    def _filled(self, folder: Folder, worker: Worker, measure: Measure) -> list[pa.Table]:
        sizes = list(map(span_size, folder.plan))
        with measuring():
            receipts = fill(folder, worker, partial(self._tables, folder, measure), sizes)
        return [read_table(folder, each) for each in receipts]

    def record(self, summary: Mapping[str, Any]) -> None:
        """Put the summary beside the per-image results, for `report` and for people."""
        if self.settings.out:
            with Folder.open(self.settings.out).lock():
                files.write_if_changed(self.settings.out / SUMMARY, files.to_json(summary))

    def _tables(
        self, folder: Folder, measure: Measure, todo: list[int], progress: Progress
    ) -> Parts:
        order, self._progress = self._order(), progress
        for index in todo:
            rows = order(span(folder.plan[index]))
            pixels, labels = self.test.read(rows)
            assert labels is not None
            numbers = self.test.positions(rows)
            evaluator = Evaluator(
                self.network, self.backend, self.batcher, pixels, labels, numbers, progress
            )
            table = pa.table({"id": numbers, "label": labels, **measure(evaluator)})
            progress.begin("")
            progress.advance(len(rows))
            yield table_part(index, table)

    def _order(self) -> Callable[[Integers], Integers]:
        """Test images go in their stored order, unless the first ones would be of one class."""
        if self.data.test_dataset:
            changes = sum(np.count_nonzero(np.diff(piece)) for piece in self.test.reader.labels())
            if changes < max(self.classes.count, len(self.test) / 10):
                return lambda places: shuffled(places, len(self.test), key=0)
        return lambda places: places
