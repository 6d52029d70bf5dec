"""`proxygen filter`"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.labelling.rule import KEPT, REASONS, FilterRule, Tally
from proxygen.labelling.scores import Labels
from proxygen.progress import Progress, log
from proxygen.settings.data import Filter
from proxygen.sources.loader import open_images
from proxygen.store import files
from proxygen.store.background import prefetched
from proxygen.store.dataset import Dataset, dataset_facts, shard_part, write_indexes
from proxygen.store.files import require_space
from proxygen.store.folder import Folder
from proxygen.store.inputs import is_present, keep_if_superseded
from proxygen.store.ledger import Ledger
from proxygen.store.parts import Parts, Worker, fill
from proxygen.store.receipts import Part, Receipt
from proxygen.store.records import Images, Layout
from proxygen.tables import table

_DRY_RUN_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Filtered:
    out: str
    count: int  # kept
    complete: bool
    dropped: dict[str, int]  # by reason
    by_class: dict[str, dict[str, int]]

    def __str__(self) -> str:
        columns = ["kept", *(reason for reason, count in self.dropped.items() if count)]
        totals = {"kept": self.count, **self.dropped}
        rows = [*self.by_class.items(), ("all", totals)]
        counts = table(["class", *columns], [[name, *map(row.get, columns)] for name, row in rows])
        share = self.count / max(1, sum(totals.values()))
        summary = f"{self.out}: kept {self.count:,} of {sum(totals.values()):,} ({share:.1%})"
        return f"{counts}\n{summary}" + ("" if self.complete else " so far")


@dataclass(frozen=True)
class DryRun:
    total: int
    thresholds: list[dict[str, float]]  # min_confidence, kept and smallest_class

    def __str__(self) -> str:
        rows = [
            [
                f"{row['min_confidence']:g}",
                row["kept"],
                f"{row['kept'] / self.total:.1%}",
                row["smallest_class"],
            ]
            for row in self.thresholds
        ]
        return table(["min confidence", "kept", "share", "smallest class"], rows)


@stage(Filter)
def filter(settings: Filter) -> Filtered | DryRun:
    worker = Worker.choose(settings.worker)
    labels = Labels.open(settings.labels)
    rule, scored = settings.build(FilterRule), labels.folder.fingerprint
    settings.require_scores(copies=scored["copies"], realism=scored["discriminator"])
    scores = partial(map, labels.read, labels.shards)
    if settings.min_share:
        rule = rule.with_floor(settings.min_share, labels.classes.count, scores)
    if settings.dry_run or settings.out is None:
        return _dry_run(labels, rule, settings.per_class)

    dataset = _scored_images(labels)
    if settings.per_class:
        rule = rule.with_quota(settings.per_class, labels.classes.count, scores)
    stride = Layout(dataset.shape, labelled=True).stride
    require_space(settings.out, _count_kept(labels, rule) * stride)
    fingerprint = settings.fingerprint(labels=labels.folder.identity)
    # The first release let confidence in another class count, so such shards of it are redone.
    revision = [] if rule.agreement or not rule.min_confidence else ["confident in the label"]
    floors = [rule.floors] if rule.floors else []
    plan = [
        files.digest([shard.digest, images, rule.cutoffs, *revision, *floors])
        for shard, images in zip(labels.shards, labels.folder.plan, strict=True)
    ]
    if earlier := Folder.find(settings.out):
        earlier.refuse_other_settings("filter", fingerprint)
        keep_if_superseded(earlier, plan)
    ledger = Ledger.of(dataset.folder) | Ledger.of(labels.folder)
    facts = dataset_facts(dataset.shape, labels.classes) | ledger.facts(earlier)
    folder = Folder.claim(settings.out, "filter", fingerprint, plan=plan, facts=facts)
    ledger.write(folder)

    def shards(todo: list[int], progress: Progress) -> Parts:
        parts = prefetched(partial(_filter_shard, dataset, labels, rule), todo)
        for index, part in zip(todo, parts, strict=True):
            progress.advance(labels.shards[index].rows)
            yield part

    finished = fill(folder, worker, shards, [shard.rows for shard in labels.shards])
    write_indexes(folder, finished)
    return _summary(folder, finished, labels)


def _scored_images(labels: Labels) -> Dataset:
    reference, path = labels.images, labels.folder.path
    if not is_present(reference):
        raise Refused(f"{path} scores {reference}, which is gone. Move the two folders together.")
    dataset = open_images(reference)
    if [shard.digest for shard in dataset.shards] != labels.folder.plan:
        raise Refused(
            f"{reference} has changed since it was scored. Run `label` into {path} again."
        )
    return dataset


def _count_kept(labels: Labels, rule: FilterRule) -> int:
    tally = Tally.of(map(rule.judge, map(labels.read, labels.shards)), labels.classes.count)
    if not tally.kept:
        causes = ", ".join(f"{n:,} for {why}" for why, n in tally.dropped.items() if n)
        raise Refused(
            f"This filter keeps nothing: it drops {causes}. "
            "Lower --min-confidence (--dry-run shows the counts), or use better models."
        )
    return tally.kept


def _filter_shard(dataset: Dataset, labels: Labels, rule: FilterRule, index: int) -> Part:
    scores = labels.read(labels.shards[index])
    verdicts = rule.judge(scores)
    kept = verdicts.reasons == KEPT
    pixels = dataset.layout.decode(dataset.records(dataset.shards[index])[kept]).pixels
    rows = scores.to_table().add_column(1, "label", pa.array(verdicts.labels, pa.int32()))
    reasons = pa.array(REASONS).take(pa.array(verdicts.reasons, mask=kept))
    return shard_part(
        index,
        scores.numbers[kept],
        Images(pixels, verdicts.labels[kept]),
        rows.append_column("dropped", reasons),
        Tally.of([verdicts], labels.classes.count).to_facts(),
    )


def _summary(folder: Folder, finished: list[Receipt], labels: Labels) -> Filtered:
    tally = Tally.recorded(finished, labels.classes.count)
    by_class = {
        title: dict(zip(["kept", *REASONS], column, strict=True))
        for title, column in zip(labels.classes.titles, tally.counts.T.tolist(), strict=True)
    }
    complete = len(finished) == len(folder.plan)
    if complete and (empty := [title for title, row in by_class.items() if not row["kept"]]):
        log.warning(
            f"No image was kept for {len(empty):,} of the classes, such as {empty[0]!r}. "
            "--min-share keeps some of each that has any."
        )
    return Filtered(str(folder.path), tally.kept, complete, tally.dropped, by_class)


def _dry_run(labels: Labels, rule: FilterRule, quota: int | None) -> DryRun:
    thresholds = sorted({*_DRY_RUN_THRESHOLDS, rule.min_confidence})
    kept = np.zeros((len(thresholds), labels.classes.count), np.int64)
    for scores in map(labels.read, labels.shards):
        for counts, threshold in zip(kept, thresholds, strict=True):
            verdicts = replace(rule, min_confidence=threshold).judge(scores)
            counts += Tally.of([verdicts], len(counts)).kept_by_class
    rows = [
        {
            "min_confidence": threshold,
            "kept": int(counts.sum()),
            "smallest_class": int(counts.min()),
        }
        for threshold, counts in zip(thresholds, kept.clip(0, quota), strict=True)
    ]
    return DryRun(sum(shard.rows for shard in labels.shards), rows)
