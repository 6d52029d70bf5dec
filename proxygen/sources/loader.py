"""DATA as the stages take it. An outside format is converted once, into the cache."""

from pathlib import Path

from proxygen.progress import log
from proxygen.settings.common import DATASET_NAMES
from proxygen.sources.formats import cache_root, recognise
from proxygen.sources.importer import convert, source_digest
from proxygen.sources.shards import datasets_in
from proxygen.sources.source import WHOLE, Sizing
from proxygen.store import files
from proxygen.store.dataset import Dataset
from proxygen.store.folder import FORMAT, Folder
from proxygen.store.splits import RealData


def open_real(reference: str) -> RealData:
    """Real data, with validation and test images held out if it has none of its own."""
    splits = open_splits(reference)
    labelled = {name: dataset for name, dataset in splits.items() if dataset.classes}
    return RealData(_training(splits), labelled.get("validation"), labelled.get("test"))


def open_images(reference: str) -> Dataset:
    """Images with none held out. Of a source with splits, never the validation or test images."""
    return _training(open_splits(reference))


def open_splits(reference: str) -> dict[str, Dataset]:
    folder = None if reference in DATASET_NAMES else Folder.find(Path(reference))
    return datasets_in(folder or _cached(reference), reference)


def _training(splits: dict[str, Dataset]) -> Dataset:
    return splits[WHOLE if WHOLE in splits else "train"]


def _cached(reference: str) -> Folder:
    source = recognise(reference)

    def stamp(path: Path) -> str:
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    # The cache may hold private images.
    (cache_root() / "datasets").mkdir(mode=0o700, parents=True, exist_ok=True)
    path = cache_root() / "datasets" / f"{FORMAT}-{source_digest(source, stamp)[:20]}"
    # Ranks that start together take turns, and all but the first find the work done.
    with files.locked(path.with_suffix(".lock")):
        folder = Folder.find(path)
        if folder and folder.is_complete():
            return folder
        log.info(f"Converting {reference} to shards in {path}.")
        return convert(source, Sizing(), path)
