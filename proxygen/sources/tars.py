"""Other people's WebDataset shards.

They are read with `tarfile`, because `webdataset` runs shell commands for some paths, unpickles
some members, and reads a truncated shard without complaint.
"""

import json
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from proxygen.errors import Refused
from proxygen.sources.pictures import Label, Picture, picture_splits
from proxygen.sources.pixels import SUFFIXES
from proxygen.sources.source import Sizing, Source, Split, group_by_split, is_litter

_MAX_MEMBER_BYTES = 2**28


class _Member(NamedTuple):
    key: str
    extension: str
    content: bytes


def open_tars(root: Path, paths: list[Path]) -> Source:
    def splits(sizing: Sizing) -> dict[str, Split]:
        groups = group_by_split(root, paths)
        return picture_splits({name: partial(_pictures, groups[name]) for name in groups}, sizing)

    return Source(root, lambda: paths, splits)


def _pictures(paths: list[Path]) -> Iterator[Picture]:
    for path in paths:
        for key, members in groupby(_members(path), key=lambda member: member.key):
            name, sample = f"{path.name}, {key}", list(members)
            images = [each for each in sample if "." + each.extension.split(".")[-1] in SUFFIXES]
            if len(images) != 1:
                raise Refused(
                    f"{name} has {len(images)} images. A WebDataset sample needs one; "
                    "if this is an archive of folders, unpack it."
                )
            yield Picture(name, images[0].content, _label(name, sample))


def _label(name: str, sample: list[_Member]) -> Label | None:
    contents = {member.extension: member.content for member in sample}
    try:
        if "cls" in contents:
            return int(contents["cls"])
        described = json.loads(contents.get("json", "{}"))
        label = described.get("label") if isinstance(described, dict) else None
        if isinstance(label, int | str | None):
            return label
    except ValueError:
        pass
    raise Refused(f"{name} needs a whole number in its .cls, or a `label` in its .json.")


def _members(path: Path) -> Iterator[_Member]:
    try:
        with tarfile.open(path) as archive:
            while member := archive.next():
                vars(archive)["members"].clear()  # tarfile would keep every header
                name = PurePosixPath(member.name)
                if member.size > _MAX_MEMBER_BYTES:
                    raise Refused(f"{path}, {name} is over {_MAX_MEMBER_BYTES:,} bytes. Remove it.")
                if any(map(is_litter, name.parts)) or not (file := archive.extractfile(member)):
                    continue
                stem, _, extension = name.name.partition(".")
                yield _Member(str(name.parent / stem), extension.lower(), file.read())

            # Only the closing block of zeros shows that nothing was cut off.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it lacks its end marker")
    except (tarfile.TarError, EOFError, zlib.error, KeyError) as error:
        raise Refused(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
