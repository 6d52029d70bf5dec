"""A sorted list of image files. It is kept on disk, since there may be millions."""

import os
import sqlite3
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from proxygen.errors import Refused
from proxygen.sources.pictures import Picture, picture_splits
from proxygen.sources.source import WHOLE, Sizing, Source, Split


class Listing:
    def __init__(self, root: Path) -> None:
        self.root = root
        # An empty name asks SQLite for a temporary file. Paths are bytes: not all are valid text.
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE images (path BLOB PRIMARY KEY, split TEXT, label TEXT)")

    def add(self, path: str, split: str, label: str | None) -> bool:
        """List a path relative to the root. False if it is listed with another split or label."""
        row = (os.fsencode(path), split, label and plain(label))
        if self.database.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?)", row).rowcount:
            return True
        return (
            row == self.database.execute("SELECT * FROM images WHERE path = ?", row[:1]).fetchone()
        )

    def __len__(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM images").fetchone()[0])

    def distinct(self, column: str) -> list[str]:
        rows = self.database.execute(f"SELECT DISTINCT {column} FROM images ORDER BY 1")
        return [value for (value,) in rows]

    def source(self, *other_files: Path) -> Source:
        if len(splits := self.distinct("split")) > 1 and WHOLE in splits:
            raise Refused(
                f"{next(self._pictures(WHOLE)).content!s} lies outside the train, validation and "
                f"test folders of {self.root}. Move it into one, or away."
            )

        def files() -> Iterator[Path]:
            yield from other_files
            for (path,) in self.database.execute("SELECT path FROM images ORDER BY path"):
                yield self.root / os.fsdecode(path)

        return Source(self.root, files, self._splits)

    def _splits(self, sizing: Sizing) -> dict[str, Split]:
        splits = self.distinct("split")
        pictures = {
            split if len(splits) > 1 else WHOLE: partial(self._pictures, split) for split in splits
        }
        return picture_splits(pictures, sizing)

    def _pictures(self, split: str) -> Iterator[Picture]:
        query = "SELECT path, label FROM images WHERE split = ? ORDER BY path"
        for path, label in self.database.execute(query, [split]):
            name = os.fsdecode(path)
            yield Picture(plain(name), self.root / name, label)


def plain(name: str) -> str:
    """Valid text with accents composed, as macOS does not always store them."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
