"""Image datasets as Hugging Face stores them: Parquet with encoded images in a column."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from proxygen.errors import Refused
from proxygen.sources.pictures import Picture, picture_splits
from proxygen.sources.source import Sizing, Source, Split, group_by_split

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "target")


@dataclass(frozen=True)
class _Columns:
    image: str
    label: str | None
    class_names: list[str] | None


def open_parquet(root: Path, paths: list[Path]) -> Source:
    def splits(sizing: Sizing) -> dict[str, Split]:
        columns = {path: _find_columns(path) for path in paths}
        names = columns[paths[0]].class_names
        for path in paths:
            if columns[path].class_names != names:
                raise Refused(f"{path} and {paths[0]} name different classes. Import them apart.")
        pictures = {
            split: partial(_pictures, {path: columns[path] for path in group})
            for split, group in group_by_split(root, paths).items()
        }
        return picture_splits(pictures, sizing, names)

    return Source(root, lambda: paths, splits)


def _find_columns(path: Path) -> _Columns:
    try:
        schema = pq.read_schema(path)
    except pa.ArrowException as error:
        raise _damaged(path, error) from None
    images = [field.name for field in schema if _holds_files(field.type)]
    if len(images) != 1:
        raise Refused(f"{path} must have one column of images. It has {', '.join(schema.names)}.")

    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    named = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    labels = [name for name in _LABEL_COLUMNS if name in schema.names][:1] or list(named)
    if len(labels) > 1:
        raise Refused(f"{path} has several columns of classes. Name the one to use `label`.")
    return _Columns(images[0], *((labels[0], named.get(labels[0])) if labels else (None, None)))


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _pictures(files: dict[Path, _Columns]) -> Iterator[Picture]:
    for path, columns in files.items():
        for number, row in enumerate(_rows(path, columns)):
            name, image = f"{path.name}, row {number}", row[columns.image]
            content = image["bytes"] if isinstance(image, dict) else image
            label = row[columns.label] if columns.label else None
            if not isinstance(content, bytes):
                raise Refused(f"{name} holds no image. Save the dataset with its images embedded.")
            if not isinstance(label, int | str | None):
                raise Refused(
                    f"{name} has the label {label!r}. Give each image a number or a name."
                )
            # Hugging Face marks a withheld label as -1.
            yield Picture(name, content, None if label == -1 else label)


def _rows(path: Path, columns: _Columns) -> Iterator[dict[str, object]]:
    wanted = [name for name in (columns.image, columns.label) if name]
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(256, columns=wanted, use_threads=False):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> Refused:
    return Refused(f"{path} is truncated or is not Parquet ({error}). Fetch it again.")
