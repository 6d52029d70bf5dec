"""`proxygen import`"""

from dataclasses import dataclass

from proxygen.commands import stage
from proxygen.progress import log
from proxygen.settings.data import Import
from proxygen.sources.formats import recognise
from proxygen.sources.importer import convert
from proxygen.sources.shards import datasets_in
from proxygen.sources.source import Sizing
from proxygen.store.dataset import Dataset, read_table
from proxygen.store.reader import Reader
from proxygen.store.records import Shape
from proxygen.store.splits import Subset, copies


@dataclass(frozen=True)
class Imported:
    out: str
    count: int
    splits: dict[str, int]  # empty if the source has none
    shape: Shape
    classes: list[str] | None
    copies: dict[str, int]  # by split, the images that are also in the training split

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.splits.items())
        classes = f"{len(self.classes):,} classes" if self.classes else "no labels"
        return f"{self.out}: {counts or f'{self.count:,}'} images of {self.shape}, {classes}"


@stage(Import)
def import_data(settings: Import) -> Imported:
    sizing = settings.build(Sizing)
    folder = convert(recognise(settings.source), sizing, settings.out)
    splits = datasets_in(folder, str(settings.out))
    first = splits.get("train") or next(iter(splits.values()))
    return Imported(
        str(settings.out),
        sum(map(len, splits.values())),
        {name: len(dataset) for name, dataset in splits.items() if name},
        first.shape,
        first.classes.titles if first.classes else None,
        {
            name: _report_copies(other, first)
            for name, other in splits.items()
            if other is not first
        },
    )


def _report_copies(held_out: Dataset, train: Dataset) -> int:
    rows = copies(Subset.whole(Reader([held_out])).pieces(), Subset.whole(Reader([train])))
    if rows:
        shard, row = divmod(rows[0], held_out.shards[0].rows)
        table = read_table(held_out.folder, held_out.shards[shard])
        example = (
            table["origin"][row].as_py() if "origin" in table.schema.names else f"image {rows[0]}"
        )
        log.warning(
            f"{held_out.name} has copies of training images, which flatter accuracy: "
            f"{len(rows):,}, such as {example}."
        )
    return len(rows)
