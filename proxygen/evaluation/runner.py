"""A classifier on held-out images, shard by shard, with a row of results kept for each image."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from proxygen.attacks.pgd import checked
from proxygen.backend import Backend, Network, choose_device, fastest_dtype, measuring
from proxygen.batching import WITH_GRADIENTS, Batcher
from proxygen.classifiers.frozen import backend_for, for_inference
from proxygen.classifiers.loading import classifier_digest, load_onto, neighbours_digest
from proxygen.classifiers.trained import is_own_network
from proxygen.errors import Refused
from proxygen.evaluation.diagnosis import refuse_other_order
from proxygen.evaluation.gain import REAL_ONLY, WITH_PROXY
from proxygen.evaluation.scoring import images_to_score
from proxygen.evaluation.verdicts import Evaluator
from proxygen.progress import Progress, log
from proxygen.settings.inference import Evaluate, Testing
from proxygen.store import files
from proxygen.store.dataset import read_table, table_part
from proxygen.store.folder import SUMMARY, Folder
from proxygen.store.parts import Parts, Worker, fill, plan_spans, span, span_size

AWAITING_OTHERS = "This worker's shards are done. Run again when the others are, for the result."
_IMAGES_TO_CHECK = 1000
# APGD's for a test image, where half of them are robust.
_SEARCH_PASSES = 1000

# From a shard of test images to the columns of their results.
Measure = Callable[[Evaluator], dict[str, Any]]


class Evaluation:
    def __init__(self, settings: Testing, *, rows: int | None = None) -> None:
        """`rows` is the most images that the network is given at once, if not a shard's."""
        self.settings = settings
        # Without a folder to meet in, a worker's share would pass for the whole.
        self.worker = Worker.choose(settings.worker) if settings.out else Worker()
        self.model = load_onto(settings.model, settings.device)
        self.scored = images_to_score(
            self.model, settings.data, settings.split, settings.trained_on
        )
        self.test, dataset = self.scored.images, self.scored.dataset
        self.count = min(settings.count or len(self.test), len(self.test))
        training = self.model.folder
        proxy = training and training.fingerprint.get("synthetic_fraction")
        self.trained_on = WITH_PROXY if proxy else REAL_ONLY if training else "unknown"
        self._model_digest = classifier_digest(self.model)
        # A test set may have only some of the model's classes.
        assert self.test.reader.classes
        self.model.inspect(dataset.shape, dataset.name)
        self.model.reorder(self.test.reader.classes, dataset.name, some=True)
        assert self.model.classes
        self.classes = self.model.classes
        self.backend = Backend(choose_device(settings.device))
        self._progress: Progress | None = None
        self.network = self._watched(for_inference(self.model, self.backend))
        self.batcher = Batcher(
            self.backend,
            settings.batch_size,
            activations=WITH_GRADIENTS * self.model.activations(dataset.shape),
            rows=rows or min(self.count, settings.shard_size),
        )
        if settings.count and settings.count > self.count:
            log.warning(f"{settings.data} has only {self.count:,} images to score.")

    @property
    def scored_on(self) -> str:
        return (
            f"{self.count:,} images: {self.scored.description}"
            if self.count == len(self.test)
            else f"{self.count:,} of {len(self.test):,} images: {self.scored.description}"
        )

    @cached_property
    def half_network(self) -> Network | None:
        """For attacks to search on, where half precision is faster. It judges nothing."""
        half = replace(self.backend, dtype=fastest_dtype(self.backend.device))
        half = backend_for([self.model], self.scored.dataset.shape, half)
        if half.dtype == torch.float32:
            return None
        log.info("APGD searches in bfloat16, and float32 judges what it finds.")
        network = for_inference(self.model, half)
        if is_own_network(self.model.arch):
            activations = self.model.activations(self.scored.dataset.shape)
            work = activations * _SEARCH_PASSES * self.count / self.worker.count
            network = half.compiled_for(work).compile_gradients(network)
        return self._watched(network)

    def _watched(self, network: Network) -> Network:
        """One batch of AutoAttack can take many minutes, so progress shows from inside it."""
        network = checked(network)

        def watched(images: Tensor) -> Tensor:
            if self._progress:
                self._progress.count_passes(len(images))
            return network(images)

        return watched

    @contextmanager
    def claimed(self, stage: str, *, cut: int = 0, **derived: object) -> Iterator[Folder]:
        """The folder of results, which is a scratch one without --out. A shard ends at `cut`."""
        settings, scored = self.settings, self.scored
        images = None if scored.is_whole_test else files.sha256(self.test.all_positions().tobytes())
        fingerprint = settings.fingerprint(
            model=self._model_digest,
            neighbours=neighbours_digest([self.model]),
            data=scored.dataset.digest,
            images=images,
            **derived,
        )
        started = Folder.find(settings.out) if settings.out else None
        if started and started.stage == stage and "images" not in started.fingerprint and images:
            raise Refused(
                f"{started.path} holds an earlier release's scores on other images than "
                f"{scored.description}. Give another --out."
            )
        if not (started and started.is_complete()):
            self._check_outputs()
        with ExitStack() as stack:
            out = settings.out or Path(stack.enter_context(TemporaryDirectory()))
            folder = Folder.claim(
                out,
                stage,
                fingerprint,
                plan=plan_spans(self.count, settings.shard_size, started, cut=cut),
                facts={"classes": self.classes.to_json()},
            )
            if not folder.is_complete():
                self.backend.announce()
            yield folder

    def shortened(self, folder: Folder, count: int) -> Folder:
        """The same folder, planned for at most so many images. Finished shards stay."""
        if count >= self.count:
            return folder
        self.count, plan = count, plan_spans(count, self.settings.shard_size, folder)
        return Folder.claim(
            folder.path, folder.stage, folder.fingerprint, plan=plan, facts=folder.facts
        )

    @torch.no_grad()
    def _check_outputs(self) -> None:
        """Refuse a model whose figure would be wrong for a reason that its user can fix."""
        if not (self.model.matched_by_position or self.model.outputs.squashed_by):
            return
        pixels, labels = self.test.first(_IMAGES_TO_CHECK)
        assert labels is not None
        logits = self.batcher.collect(lambda each: self.network(self.backend.images(each)), pixels)
        if self.model.matched_by_position:
            refuse_other_order(self.model.name, logits.argmax(axis=1), labels, self.classes.titles)
        rounded = self.model.outputs.count_rounded(torch.from_numpy(logits))
        if rounded and isinstance(self.settings, Evaluate):
            raise Refused(
                f"{self.model.name} gives probabilities that round to 0 or 1 on "
                f"{rounded:,} images, which hides their gradients. Have it return logits."
            )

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
        self._progress = progress
        for index in todo:
            rows = span(folder.plan[index])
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
