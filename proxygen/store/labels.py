"""A folder of classifiers' scores: one table for each shard of the images, and no pixels."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from proxygen.store.classes import Classes
from proxygen.store.dataset import read_table, rows_table
from proxygen.store.folder import Folder, Receipt
from proxygen.store.records import Integers


class Scores(NamedTuple):
    """A row for each image, and a column for each classifier."""

    numbers: Integers
    given: Integers | None  # the class that the image came with
    predictions: Integers
    confidences: NDArray[np.float32]

    def to_table(self) -> pa.Table:
        table = rows_table(self.numbers, self.given).rename_columns(["id", "given"])
        for name, values in [
            ("predictions", self.predictions.astype(np.int32)),
            ("confidences", self.confidences),
        ]:
            rows = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            table = table.append_column(name, rows)
        return table

    @classmethod
    def from_table(cls, table: pa.Table) -> "Scores":
        def matrix(name: str) -> np.ndarray:
            column = table[name].combine_chunks()
            return np.asarray(column.flatten().to_numpy()).reshape(-1, column.type.list_size)

        given = None if table["given"].null_count else table["given"].to_numpy().astype(np.int64)
        predictions = matrix("predictions").astype(np.int64)
        return cls(table["id"].to_numpy(), given, predictions, matrix("confidences"))


@dataclass(frozen=True)
class Labels:
    folder: Folder
    shards: list[Receipt]

    @classmethod
    def open(cls, path: Path) -> "Labels":
        folder = Folder.open(path, "label")
        return cls(folder, folder.require_finished())

    @property
    def classes(self) -> Classes:
        classes = Classes.from_json(self.folder.facts["classes"])
        assert classes
        return classes

    @property
    def images(self) -> str:
        """The reference of the images that were scored."""
        return follow(self.folder.path, self.folder.facts["images"])

    def read(self, shard: Receipt) -> Scores:
        return Scores.from_table(read_table(self.folder, shard))


def link(folder: Path, reference: str) -> str:
    """A reference as a manifest records it. A path is relative, so folders can move together."""
    if not Path(reference).exists():
        return reference
    return "./" + os.path.relpath(Path(reference).resolve(), folder.resolve())


def follow(folder: Path, recorded: str) -> str:
    return str((folder / recorded).resolve()) if recorded.startswith("./") else recorded
