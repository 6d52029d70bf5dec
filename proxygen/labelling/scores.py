"""A folder of classifiers' scores: one table for each shard of the images, and no pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from proxygen.store.classes import Classes
from proxygen.store.dataset import read_table, rows_table
from proxygen.store.folder import Folder
from proxygen.store.inputs import follow
from proxygen.store.receipts import Receipt
from proxygen.store.records import Integers

_OPTIONAL = ("novelty", "realism")


class Scores(NamedTuple):
    """A row for each image, and a column for each classifier."""

    numbers: Integers
    given: Integers | None  # the class that the image came with
    predictions: Integers
    confidences: NDArray[np.float32]
    # The distance to the nearest real image, in units of the distance that counts as a copy.
    novelty: NDArray[np.float32] | None = None
    realism: NDArray[np.float32] | None = None  # a discriminator's probability of "real"

    def to_table(self) -> pa.Table:
        table = rows_table(self.numbers, self.given).rename_columns(["id", "given"])
        for name, values in [
            ("predictions", self.predictions.astype(np.int32)),
            ("confidences", self.confidences),
        ]:
            rows = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            table = table.append_column(name, rows)
        for name in _OPTIONAL:
            if getattr(self, name) is not None:
                table = table.append_column(name, pa.array(getattr(self, name)))
        return table

    @classmethod
    def from_table(cls, table: pa.Table) -> "Scores":
        def matrix(name: str) -> np.ndarray:
            column = table[name].combine_chunks()
            return np.asarray(column.flatten().to_numpy()).reshape(-1, column.type.list_size)

        given = None if table["given"].null_count else table["given"].to_numpy().astype(np.int64)
        predictions = matrix("predictions").astype(np.int64)
        optional = {
            name: table[name].to_numpy() for name in _OPTIONAL if name in table.schema.names
        }
        return cls(table["id"].to_numpy(), given, predictions, matrix("confidences"), **optional)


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
