"""Class folders, with or without split folders above them, and flat folders with no labels."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.sources.listing import Listing
from proxygen.sources.source import WHOLE, Source, is_litter, split_named, walk

# Anything else is taken for an image, so that one in an unknown format is named, not dropped.
_DOCUMENTS = {
    *(".txt", ".md", ".rst", ".log", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".xml", ".html"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".doc", ".docx", ".pdf", ".ini", ".db", ".xmp", ".aae"),
    *(".py", ".ipynb", ".sh", ".zip", ".lnk", ".url", ".cff"),
}
_BARE_DOCUMENTS = {"readme", "license", "licence", "notice", "makefile"}


def image_files(root: Path) -> Iterator[Path]:
    """Paths relative to `root`."""
    skipped, example = 0, None
    for path in walk(root):
        if path.suffix.lower() in _DOCUMENTS or path.name.lower() in _BARE_DOCUMENTS:
            skipped, example = skipped + 1, path
        else:
            yield path.relative_to(root)
    if skipped:
        log.info(f"Files that are no images, such as {example}, are skipped: {skipped:,}.")


def open_folder(root: Path) -> Source:
    listing, split_of = Listing(root), split_finder(root)
    for path in image_files(root):
        split = split_of(path)
        classes = path.parts[1:-1] if split else path.parts[:-1]
        listing.add(str(path), split, classes[0] if classes else None)
    if not len(listing):
        raise Refused(f"{root} holds no images. Check the path.")
    return listing.source()


def split_finder(root: Path) -> Callable[[PurePath], str]:
    """Gives the split of a path under `root`, from its first folder."""

    def folders_in(path: Path) -> list[Path]:
        return [each for each in path.iterdir() if each.is_dir() and not is_litter(each.name)]

    folders = folders_in(root)
    splits = [folder for folder in folders if split_named(folder.name)]
    # Beside `bus` and `car`, a `train` with no folders in it is a class.
    if splits != folders and not any(map(folders_in, splits)):
        return lambda path: WHOLE
    return lambda path: split_named(path.parts[0]) or WHOLE
