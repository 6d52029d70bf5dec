"""proxygen's own datasets as a source, so that `import` can resize them."""

from collections.abc import Iterator
from functools import partial

from proxygen.sources.pixels import fit_all
from proxygen.sources.source import WHOLE, Piece, Sizing, Source, Split
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.records import Images, Shape


def datasets_in(folder: Folder, name: str) -> dict[str, Dataset]:
    """A folder's datasets by split."""
    if folder.stage == "import" and folder.children:
        return {
            split: Dataset.open(folder.file(split), name=f"{name} ({split})")
            for split in folder.children
        }
    return {WHOLE: Dataset.open(folder.path, name=name)}


def open_shards(folder: Folder) -> Source:
    datasets = datasets_in(folder, str(folder.path))

    def split(dataset: Dataset, sizing: Sizing) -> Split:
        channels, height, width = dataset.shape
        shape = sizing.choose(channels, {(height, width): 1})
        return Split(len(dataset), shape, dataset.classes, partial(_stream, dataset, shape))

    return Source(
        folder.path,
        list,
        lambda sizing: {name: split(dataset, sizing) for name, dataset in datasets.items()},
        " ".join(dataset.digest for dataset in datasets.values()),
    )


def _stream(dataset: Dataset, shape: Shape, start: int) -> Iterator[Piece]:
    for shard in dataset.shards:
        if start < shard.rows:
            pixels, labels = dataset.read(shard).select(slice(start, None))
            yield Piece(Images(fit_all(pixels, shape), labels))
        start = max(0, start - shard.rows)
