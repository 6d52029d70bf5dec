"""From a source to a folder of shards, with a subfolder for each split."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa

from proxygen.errors import Refused
from proxygen.progress import Progress
from proxygen.sources.source import WHOLE, Piece, Sizing, Source, Split
from proxygen.store import files
from proxygen.store.dataset import (
    dataset_facts,
    default_shard_size,
    rows_table,
    shard_part,
    write_indexes,
)
from proxygen.store.folder import TIMM_INDEX, Folder
from proxygen.store.parts import Parts, Worker, fill, plan_spans, span, span_size
from proxygen.store.receipts import Part
from proxygen.store.records import Images, Integers


def source_digest(source: Source, describe: Callable[[Path], str] = files.file_sha256) -> str:
    """A digest of each file's name within the source, and of what `describe` says of it."""
    running = hashlib.sha256(source.identity.encode())
    for path in source.files():
        running.update(os.fsencode(f"{os.path.relpath(path, source.root)}\0{describe(path)}\0"))
    return running.hexdigest()


def convert(source: Source, sizing: Sizing, out: Path) -> Folder:
    fingerprint = {"source": source_digest(source), **asdict(sizing)}
    found = Folder.find(out)
    if found and found.fingerprint == fingerprint and _is_indexed(found) and found.is_complete():
        return found

    splits = dict(sorted(source.splits(sizing).items(), key=lambda item: item[0] != "train"))
    if WHOLE not in splits and "train" not in splits:
        raise Refused(f"{source.root} has no training split, only {' and '.join(splits)}.")
    parent = (
        None if WHOLE in splits else Folder.claim(out, "import", fingerprint, children=[*splits])
    )
    for name, split in splits.items():
        folder = Folder.claim(
            out / name,
            "import",
            fingerprint | ({"split": name} if name else {}),
            plan=plan_spans(split.count, default_shard_size(split.shape)),
            facts=dataset_facts(split.shape, split.classes),
        )
        try:
            shards, sizes = partial(_shards, folder, split), list(map(span_size, folder.plan))
            receipts = fill(folder, Worker(), shards, sizes, title=f"import {name}".strip())
        except Refused:
            # Fixing the source changes its digest, so these shards could only be in the way.
            (parent or folder).discard()
            raise
        write_indexes(folder, receipts, name or "train")
    return parent or folder


def _is_indexed(folder: Folder) -> bool:
    return all((folder.path / name / TIMM_INDEX).exists() for name in folder.children or [""])


def _shards(folder: Folder, split: Split, todo: list[int], progress: Progress) -> Parts:
    pieces, pending = split.stream(int(span(folder.plan[todo[0]])[0])), list[Piece]()
    for index in range(todo[0], todo[-1] + 1):
        # A stream cannot skip the finished shards between missing ones.
        numbers = span(folder.plan[index])
        shard, pending = _take(len(numbers), pending, pieces)
        if index in todo:
            progress.advance(len(numbers))
            yield partial(_encode, index, numbers, shard)


def _take(
    count: int, held: list[Piece], pieces: Iterator[Piece]
) -> tuple[list[Piece], list[Piece]]:
    """Pieces that hold exactly `count` images, and what is left of the last one."""
    size = sum(len(piece.images.pixels) for piece in held)
    while size < count:
        piece = next(pieces, None)
        if piece is None:
            raise Refused("The source changed while it was being read. Run the command again.")
        held.append(piece)
        size += len(piece.images.pixels)
    images, origins = held.pop()
    cut = len(images.pixels) - (size - count)
    used, left = (
        Piece(images.select(rows), origins and origins[rows])
        for rows in (slice(cut), slice(cut, None))
    )
    return [*held, used], [left]


def _encode(index: int, numbers: Integers, pieces: list[Piece]) -> Part:
    images = Images.join([piece.images for piece in pieces])
    table = rows_table(numbers, images.labels)
    if origins := [origin for piece in pieces for origin in piece.origins or ()]:
        table = table.append_column("origin", pa.array(origins, pa.string()))
    return shard_part(index, numbers, images, table)
