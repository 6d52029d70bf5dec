"""Which reader a name or a path calls for."""

import os
from collections.abc import Callable
from pathlib import Path

from proxygen.errors import Refused
from proxygen.settings.common import DATASET_NAMES
from proxygen.sources.arrays import open_arrays
from proxygen.sources.folders import open_folder
from proxygen.sources.named import find_download, open_named
from proxygen.sources.parquet import open_parquet
from proxygen.sources.pixels import SUFFIXES
from proxygen.sources.shards import open_shards
from proxygen.sources.source import Source, walk
from proxygen.sources.spreadsheet import holds_labels, open_csv
from proxygen.sources.tars import open_tars
from proxygen.store.folder import Folder

# In order of precedence: WebDataset shards often have Parquet tables beside them.
_CONTAINERS: dict[tuple[str, ...], Callable[[Path, list[Path]], Source]] = {
    (".tar", ".tar.gz", ".tgz"): open_tars,
    (".parquet",): open_parquet,
    (".npz",): open_arrays,
    (".bin",): open_arrays,
}
_SPREADSHEETS = (".csv", ".tsv")


def cache_root() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PROXYGEN_CACHE") or general / "proxygen")


def recognise(reference: str) -> Source:
    """A known name wins over a folder of that name, which is written `./name`."""
    if reference in DATASET_NAMES:
        return open_named(reference, cache_root() / "downloads")
    path = Path(reference)
    if not path.exists():
        raise Refused(f"{path} does not exist. Give a path, or one of {', '.join(DATASET_NAMES)}.")
    if folder := Folder.find(path):
        return open_shards(folder)
    return find_download(path) or (_directory(path) if path.is_dir() else _file(path))


def _file(path: Path) -> Source:
    if path.suffix.lower() in _SPREADSHEETS:
        return open_csv(path)
    for endings, reader in _CONTAINERS.items():
        if path.name.lower().endswith(endings):
            return reader(path.parent, [path])
    known = [*_SPREADSHEETS, *(ending for endings in _CONTAINERS for ending in endings)]
    raise Refused(f"Cannot read {path}. Give a folder, or a file ending in {', '.join(known)}.")


def _directory(root: Path) -> Source:
    found: dict[tuple[str, ...], list[Path]] = {endings: [] for endings in _CONTAINERS}
    spreadsheets, image = [], None
    for path in walk(root):
        name = path.name.lower()
        if path.suffix.lower() in SUFFIXES:
            image = path
        elif name.endswith(_SPREADSHEETS):
            spreadsheets.append(path)
        elif name == "manifest.json" and Folder.find(path.parent):
            raise Refused(
                f"{root} contains proxygen's own {path.parent}. Give a folder without it."
            )
        for endings, paths in found.items():
            if name.endswith(endings):
                paths.append(path)

    for endings, paths in found.items():
        if paths and image:
            raise Refused(
                f"{root} holds both {paths[0]} and loose images such as {image}. Give one."
            )
        if paths:
            return _CONTAINERS[endings](root, sorted(paths))
    labels = sorted(filter(holds_labels, spreadsheets))
    if len(labels) > 1:
        raise Refused(f"{root} has labels in both {labels[0]} and {labels[1]}. Give one of them.")
    return open_csv(labels[0]) if labels else open_folder(root)
