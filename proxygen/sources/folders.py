"""Class folders, with or without split folders above them, and flat folders with no labels."""

from collections.abc import Iterator
from pathlib import Path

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
    passed_over, example = 0, None
    for path in walk(root):
        if path.suffix.lower() in _DOCUMENTS or path.name.lower() in _BARE_DOCUMENTS:
            passed_over, example = passed_over + 1, path
        else:
            yield path.relative_to(root)
    if passed_over:
        log.info(f"Files that are no images, such as {example}, are passed over: {passed_over:,}.")


def open_folder(root: Path) -> Source:
    listing = Listing(root)
    example_of: dict[str, Path] = {}
    has_splits = _has_splits(root)
    for path in image_files(root):
        folders = path.parts[:-1]
        split = (split_named(folders[0]) if has_splits and folders else None) or WHOLE
        classes = folders[1:] if split else folders
        listing.add(str(path), split, classes[0] if classes else None)
        example_of.setdefault(split, root / path)

    if not example_of:
        raise Refused(f"{root} holds no images. Check the path.")
    if WHOLE in example_of and len(example_of) > 1:
        raise Refused(
            f"{example_of[WHOLE]} lies outside the train, validation and test folders of {root}. "
            "Move it into one, or away."
        )
    return listing.source()


def _has_splits(root: Path) -> bool:
    """Beside `bus` and `car`, a `train` with no folders in it is a class."""

    def folders_in(path: Path) -> list[Path]:
        return [each for each in path.iterdir() if each.is_dir() and not is_litter(each.name)]

    folders = folders_in(root)
    splits = [folder for folder in folders if split_named(folder.name)]
    return splits == folders or any(map(folders_in, splits))
