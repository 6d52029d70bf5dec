"""Pixel arrays that may be larger than memory: `.npz` in parts, and `.bin` with `.npy` labels."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from proxygen.errors import Refused
from proxygen.sources.pixels import fit_all
from proxygen.sources.source import Piece, Sizing, Source, Split, group_by_split
from proxygen.store.classes import Classes
from proxygen.store.records import Images, Shape

_IMAGE_KEYS = ("image", "images", "x", "data", "arr_0")
_LABEL_KEYS = ("label", "labels", "y", "targets", "arr_1")
_PIECE_BYTES = 4 * 2**20
_MAX_SIDE = 4096


@dataclass(frozen=True)
class _Array:
    """An array on disk. `np.load` would read all of a zip member, whatever its `mmap_mode`."""

    path: Path
    member: str | None
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009  (immutable)
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _reading(self.path), ExitStack() as stack:
            if self.member:
                yield stack.enter_context(zipfile.ZipFile(self.path)).open(self.member)
            else:
                yield stack.enter_context(self.path.open("rb"))

    def with_header(self) -> "_Array":
        with self._opened() as file:
            short = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, by_column, dtype = read(file)
            if by_column and len(shape) > 1:
                raise Refused(f"{self} is in Fortran order. Save np.ascontiguousarray of it.")
            return replace(self, shape=shape, dtype=dtype, offset=file.tell())

    def pieces(self, start: int, rows: int) -> Iterator[np.ndarray]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self._opened() as file:
            file.seek(self.offset + start * row_bytes)
            for first in range(start, self.shape[0], rows):
                count = min(rows, self.shape[0] - first)
                content = file.read(count * row_bytes)
                yield np.frombuffer(content, self.dtype).reshape(count, *self.shape[1:])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise Refused(f"{path} is truncated or damaged ({error}). Fetch it again.") from None


@dataclass(frozen=True)
class _Part:
    images: _Array
    labels: _Array | None

    def __post_init__(self) -> None:
        if self.images.dtype != np.uint8:
            raise Refused(
                f"{self.images} holds {self.images.dtype}, so its range is ambiguous: 0 to 1, "
                "-1 to 1 or 0 to 255? Save it as uint8 from 0 to 255."
            )
        if max(self.shape) > _MAX_SIDE:
            raise Refused(f"{self.images} has images over {_MAX_SIDE} pixels a side. Shrink them.")
        count = self.images.shape[0]
        labels = self.labels
        if labels and (labels.dtype.kind not in "iu" or labels.shape not in [(count,), (count, 1)]):
            raise Refused(
                f"{labels} holds {labels.dtype} of shape {labels.shape}. "
                f"It must hold {count:,} whole numbers, one for each image."
            )

    @property
    def channels_first(self) -> bool:
        return len(self.images.shape) == 4 and self.images.shape[1] in (1, 3)

    @property
    def shape(self) -> Shape:
        match self.images.shape:
            case (count, height, width) if count and min(height, width) > 3:
                return Shape(1, height, width)
            case (count, height, width, 1 | 3 as channels) if count and min(height, width) > 3:
                return Shape(channels, height, width)
            case (count, 1 | 3 as channels, height, width) if count and min(height, width) > 3:
                return Shape(channels, height, width)
        raise Refused(
            f"{self.images} has shape {self.images.shape}, so its layout is ambiguous. Save it as "
            "N×H×W×C or N×C×H×W, with 1 or 3 channels and at least 4 pixels a side."
        )

    def pieces(self, start: int, shape: Shape) -> Iterator[Piece]:
        rows = max(1, _PIECE_BYTES // max(math.prod(self.shape), math.prod(shape)))
        all_labels = self.labels.pieces(start, rows) if self.labels else repeat(None)
        for pixels, labels in zip(self.images.pieces(start, rows), all_labels, strict=False):
            pixels = pixels.transpose(0, 2, 3, 1) if self.channels_first else np.atleast_3d(pixels)
            pixels = fit_all(pixels.reshape(*pixels.shape[:3], -1), shape)
            yield Piece(Images(pixels, None if labels is None else labels.ravel().astype(np.int64)))


def open_arrays(root: Path, paths: list[Path]) -> Source:
    """`paths` are `.npz` files, or `.bin` files with their labels beside them."""
    parts = {path: _npz(path) if path.suffix.lower() == ".npz" else _bin(path) for path in paths}
    first = parts[paths[0]]
    for part in parts.values():
        if (part.shape, part.labels is None) != (first.shape, first.labels is None):
            raise Refused(f"{part.images} and {first.images} differ in size or in having labels.")

    def splits(sizing: Sizing) -> dict[str, Split]:
        shape = sizing.choose(first.shape.channels, {(first.shape.height, first.shape.width): 1})
        classes = _classes(root, [part.labels for part in parts.values() if part.labels])
        result = {}
        for name, group in group_by_split(root, paths).items():
            members = [parts[path] for path in group]
            count = sum(part.images.shape[0] for part in members)
            result[name] = Split(count, shape, classes, partial(_stream, members, shape))
        return result

    label_files = {part.labels.path for part in parts.values() if part.labels}
    return Source(root, lambda: sorted({*paths, *label_files}), splits)


def _classes(root: Path, arrays: list[_Array]) -> Classes | None:
    ranges = [(piece.min(), piece.max()) for array in arrays for piece in array.pieces(0, 2**20)]
    if not ranges:
        return None
    return Classes.numbered(int(np.min(ranges)), int(np.max(ranges)), None, owner=str(root))


def _stream(parts: list[_Part], shape: Shape, start: int) -> Iterator[Piece]:
    for part in parts:
        if start < part.images.shape[0]:
            yield from part.pieces(start, shape)
        start = max(0, start - part.images.shape[0])


def _npz(path: Path) -> _Part:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def array(keys: tuple[str, ...]) -> _Array | None:
        return next(
            (_Array(path, members[key]).with_header() for key in keys if key in members), None
        )

    images, labels = array(_IMAGE_KEYS), array(_LABEL_KEYS)
    if images is None or (labels is None and len(members) > 1):
        raise Refused(f"{path} holds {', '.join(members)}. Name its arrays `image` and `label`.")
    return _Part(images, labels)


def _bin(path: Path) -> _Part:
    """The file has no header: the number of labels gives the size of its square images."""
    beside = [path.with_suffix(".npy")]
    beside = beside if beside[0].exists() else sorted(path.parent.glob("[!.]*.npy"))
    if len(beside) != 1:
        raise Refused(f"{path} needs its labels beside it. Put them in {path.stem}.npy.")
    labels = _Array(beside[0], None).with_header()
    count, size = max(1, math.prod(labels.shape[:1])), path.stat().st_size
    for channels in (3, 1):
        side = math.isqrt(size // count // channels)
        if count * side * side * channels == size:
            return _Part(_Array(path, None, (count, side, side, channels)), labels)
    raise Refused(
        f"{path} is truncated, or its layout is ambiguous: {size:,} bytes are not one square "
        f"image for each of the {count:,} labels in {labels}."
    )
