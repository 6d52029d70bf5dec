"""Images with a CSV of labels, as spreadsheets save it."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath

from proxygen.errors import Refused
from proxygen.progress import log
from proxygen.settings.parsing import text_encoding
from proxygen.sources.folders import image_files, split_finder
from proxygen.sources.listing import Listing, plain
from proxygen.sources.pixels import SUFFIXES
from proxygen.sources.source import WHOLE, Source, split_named

# Titles without case, spaces or punctuation; the first that a file has is used.
_FILE_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename"),
    *("image", "img", "imageid", "id", "name"),
)
_LABEL_TITLES = ("label", "labels", "class", "classname", "category", "target")
_ROWS_BEFORE_HEADER = 20


@dataclass(frozen=True)
class _Columns:
    delimiter: str
    header_line: int  # 0 if there is no header
    width: int
    file: int = 0
    label: int = 1
    split: int | None = None


def holds_labels(path: Path) -> bool:
    """Whether a CSV is one of labels, and not some other table that lies among the images."""
    try:
        _find_columns(path, text_encoding(path))
    except Refused:
        log.warning(f"{path} has no `file` and `label` columns, so it is skipped.")
        return False
    return True


def open_csv(path: Path) -> Source:
    encoding = text_encoding(path)
    columns = _find_columns(path, encoding)
    finder, listing = _Finder(path.parent), Listing(path.parent)
    split_of = split_finder(path.parent)
    for line, cells in _rows(path, encoding, columns.delimiter):
        if line <= columns.header_line:
            continue
        try:
            name, split, label = _read_row(cells, columns)
            file = finder.find(name)
            if not listing.add(file, split or split_of(PurePath(file)), label):
                raise ValueError(f"{name} is listed above with another label or split")
        except ValueError as fault:
            raise Refused(f"{path}, line {line}: {fault}. Correct or remove that row.") from None

    if not len(listing):
        raise Refused(f"{path} lists no images.")
    spellings: dict[str, str] = {}
    for label in listing.distinct("label"):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise Refused(f"{path} has both {other!r} and {label!r}. Spell each class one way.")
    if (unlisted := finder.count - len(listing)) > 0:
        log.warning(f"Images beside {path} that it does not list are left out: {unlisted:,}.")
    return listing.source(path)


def _rows(path: Path, encoding: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with its line number."""
    with path.open(encoding=encoding, newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise Refused(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from None


def _find_columns(path: Path, encoding: str) -> _Columns:
    for delimiter in ",;\t|":
        above, titled_split = 0, False
        for line, cells in islice(_rows(path, encoding, delimiter), _ROWS_BEFORE_HEADER):
            titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            file, label = _column(titles, _FILE_TITLES), _column(titles, _LABEL_TITLES)
            if file is not None and label is not None:
                if titles.count(titles[file]) + titles.count(titles[label]) > 2:
                    raise Refused(f"{path}, line {line}: two columns have one title. Rename one.")
                return _Columns(
                    delimiter, line, len(cells), file, label, _column(titles, ("split",))
                )
            # Two columns need no titles when the first holds the files.
            if PurePath(cells[0]).suffix.lower() in SUFFIXES:
                if len(cells) == 2 and not titled_split:
                    return _Columns(delimiter, above, 2)
                break
            above, titled_split = line, "split" in titles
    raise Refused(f"Cannot tell the columns of {path} apart. Title two of them `file` and `label`.")


def _column(titles: list[str], wanted: tuple[str, ...]) -> int | None:
    return next((titles.index(title) for title in wanted if title in titles), None)


def _read_row(cells: list[str], columns: _Columns) -> tuple[str, str, str]:
    if len(cells) > columns.width:
        raise ValueError(f"it has {len(cells)} cells, not {columns.width}")
    cells = cells + [""] * (columns.width - len(cells))
    name, label = cells[columns.file], cells[columns.label]
    if not name or not label:
        raise ValueError("it needs both a file and a label")
    split = WHOLE if columns.split is None else split_named(cells[columns.split])
    if split is None:
        raise ValueError("its split is not train, validation or test")
    # Spreadsheets write class 3 as 3.0 or 3,0, and have several kinds of space.
    return name, split, re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", " ".join(label.split()))


class _Finder:
    """Finds the file that a row means: by its path, or else by a name that only one file has."""

    def __init__(self, root: Path) -> None:
        self.root, self.count = root, 0
        self._names = Listing(root).database
        self._names.execute("CREATE TABLE names (name TEXT, path BLOB, PRIMARY KEY (name, path))")
        for path in image_files(root):
            self.count += 1
            spellings = {plain(each).casefold() for each in (str(path), path.name, path.stem)}
            rows = [(name, os.fsencode(path)) for name in spellings]
            self._names.executemany("INSERT INTO names VALUES (?, ?)", rows)

    def find(self, name: str) -> str:
        path = os.path.normpath(name.replace("\\", "/"))
        if (self.root / path).is_file():
            return path
        query = "SELECT path FROM names WHERE name = ? LIMIT 2"
        matches = self._names.execute(query, [plain(path).casefold()]).fetchall()
        if len(matches) != 1:
            raise ValueError(f"{'several files are' if matches else 'no file is'} named {name!r}")
        return os.fsdecode(matches[0][0])
