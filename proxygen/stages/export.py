"""`proxygen export`"""

import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib import format as npy

from proxygen.commands import stage
from proxygen.errors import Refused
from proxygen.progress import Progress
from proxygen.settings.data import Export
from proxygen.settings.parsing import decode_text
from proxygen.sources.loader import open_images
from proxygen.store import files
from proxygen.store.background import prefetched
from proxygen.store.cache import local_copy
from proxygen.store.dataset import Dataset
from proxygen.store.receipts import Receipt
from proxygen.store.records import Integers
from proxygen.urls import as_typed

# Each format has a place for the digest of what it was made from.
_MARK = b"proxygen"


@dataclass(frozen=True)
class Exported:
    out: str
    count: int | None  # of a dataset's images
    classes: list[str] | None  # in the order of their numbers
    beside: list[str] = field(default_factory=list)  # further files

    def __str__(self) -> str:
        what = "a classifier" if self.count is None else f"{self.count:,} images"
        return f"{self.out}: {what}" + f", with {' and '.join(self.beside)}" * bool(self.beside)


@stage(Export)
def export(settings: Export) -> Exported:
    if settings.out.suffix in (".pt2", ".pt"):
        return _export_classifier(settings)
    dataset = open_images(settings.dir)
    write = _write_npz if settings.out.suffix == ".npz" else _write_parquet
    _write_once(settings.out, dataset.digest, partial(write, dataset))
    return Exported(
        str(settings.out), len(dataset), dataset.classes.titles if dataset.classes else None
    )


def _export_classifier(settings: Export) -> Exported:
    # Only these need torch, which takes longer to load than most exports do.
    from proxygen.classifiers import exported, robustbench
    from proxygen.classifiers.loading import classifier_digest, ledger_of, load
    from proxygen.evaluation.submission import autoattack_result, model_info

    model, out = load(settings.dir), settings.out
    digest, ledger = classifier_digest(model), ledger_of([model])
    titles = model.classes.titles if model.classes else None
    if out.suffix == ".pt2":
        _write_once(out, digest, partial(exported.write_program, model, ledger))
        return Exported(str(out), None, titles)

    code, record = out.with_name(f"{out.stem}_robustbench.py"), out.with_suffix(".json")
    definition = robustbench.definition(model).encode()
    if files.find(code) not in (None, definition):
        raise _taken(code)
    result = autoattack_result(settings.evaluation, digest) if settings.evaluation else None
    submission = _merged(model_info(model, result), record, files.is_file(out))
    _write_once(out, digest, partial(exported.write_state_dict, model, ledger))
    files.write_if_changed(code, definition)
    files.write_if_changed(record, files.to_json(submission))
    return Exported(str(out), None, titles, [as_typed(code), as_typed(record)])


def _merged(submission: dict[str, Any], path: Path, exported_before: bool) -> dict[str, Any]:
    """What the user has filled in stays."""
    if (content := files.find(path)) is None:
        return submission
    with suppress(ValueError):
        earlier = dict(json.loads(decode_text(content)))
        if exported_before and "autoattack_acc" in earlier:
            return earlier | {key: each for key, each in submission.items() if each is not None}
    raise _taken(path)


def _taken(path: Path) -> Refused:
    return Refused(f"{path} exists and holds something else. Remove it, or give another --out.")


def _write_once(out: Path, digest: str, write: Callable[[Path], None]) -> None:
    """Write the file whole or not at all, and never over a different one."""
    if files.exists(out):
        if _mark_of(local_copy(out)) != digest.encode():
            raise _taken(out)
        return
    with files.replacing(out) as partial_file:
        write(partial_file)
        if out.suffix != ".parquet":
            with zipfile.ZipFile(partial_file, "a") as archive:
                archive.comment = digest.encode()


def _mark_of(path: Path) -> bytes | None:
    try:
        if path.suffix == ".parquet":
            return (pq.read_schema(path).metadata or {}).get(_MARK)
        with zipfile.ZipFile(path) as archive:
            return archive.comment
    except (pa.ArrowException, zipfile.BadZipFile):
        return None


def _source_labels(dataset: Dataset, shard: Receipt) -> Integers:
    """Bare numbers say which class they are only by the value that they came with."""
    numbers = np.array(dataset.require_classes().source_numbers, np.int64)
    return numbers[dataset.column(shard, "label")]


def _write_npz(dataset: Dataset, path: Path) -> None:
    channels, height, width = dataset.shape
    with (
        zipfile.ZipFile(path, "w") as archive,
        Progress("export", len(dataset), "images") as progress,
    ):

        def member(name: str, dtype: type, *shape: int) -> IO[bytes]:
            file = archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)
            header = {
                "descr": np.dtype(dtype).str,
                "fortran_order": False,
                "shape": (len(dataset), *shape),
            }
            npy.write_array_header_1_0(file, header)
            return file

        with member("image", np.uint8, height, width, channels) as file:
            for pixels, _ in prefetched(dataset.read, dataset.shards):
                file.write(pixels.ravel().data)
                progress.advance(len(pixels))
        if dataset.classes:
            with member("label", np.int64) as file:
                for shard in dataset.shards:
                    file.write(_source_labels(dataset, shard).tobytes())


def _write_parquet(dataset: Dataset, path: Path) -> None:
    """The layout of a Hugging Face image dataset. The shards' PNG files go in as they are."""
    fields = [("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())]))]
    features: dict[str, object] = {"image": {"_type": "Image"}}
    if dataset.classes:
        fields.append(("label", pa.int64()))
        if dataset.classes.names:
            features["label"] = {"names": dataset.classes.titles, "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": features}}), _MARK: dataset.digest}
    schema = pa.schema(fields, metadata)

    with (
        pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer,
        Progress("export", len(dataset), "images") as progress,
    ):
        for shard, records in zip(
            dataset.shards, prefetched(dataset.records, dataset.shards), strict=True
        ):
            pngs = np.ascontiguousarray(dataset.layout.pngs(records))
            fixed = pa.Array.from_buffers(
                pa.binary(pngs.shape[1]), len(pngs), [None, pa.py_buffer(pngs)]
            )
            image = [fixed.cast(pa.binary()), pa.nulls(len(pngs), pa.string())]
            columns = [pa.StructArray.from_arrays(image, ["bytes", "path"])]
            if dataset.classes:
                named = dataset.classes.names
                labels = dataset.column(shard, "label") if named else _source_labels(dataset, shard)
                columns.append(pa.array(labels))
            writer.write_table(pa.table(columns, schema=schema), row_group_size=1000)
            progress.advance(len(pngs))
