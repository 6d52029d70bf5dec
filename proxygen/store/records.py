"""The bytes of a shard: a standard tar of uncompressed PNGs, in which every record has one size.

A record is `<number>.png` and, if labelled, `<number>.cls`. Pixels lie in the clear at fixed
offsets, so whole shards are encoded and decoded as arrays, and any image is one read away.
"""

import struct
import tarfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

_BLOCK = tarfile.BLOCKSIZE
_KEY_DIGITS = 10
_LABEL_DIGITS = 8
_DEFLATE_BLOCK = 65535
_COLOUR_TYPES = {1: 0, 3: 2}


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return "×".join(map(str, self))

    @property
    def area(self) -> int:
        return self.height * self.width


class Images(NamedTuple):
    pixels: Bytes  # N×H×W×C
    labels: Integers | None

    def select(self, rows: slice | NDArray[np.integer | np.bool_]) -> "Images":
        return Images(self.pixels[rows], None if self.labels is None else self.labels[rows])

    @classmethod
    def join(cls, pieces: Sequence["Images"]) -> "Images":
        labels = [piece.labels for piece in pieces if piece.labels is not None]
        pixels = np.concatenate([piece.pixels for piece in pieces])
        return cls(pixels, np.concatenate(labels) if labels else None)


class Layout:
    """Where everything lies in the record of an image of one shape."""

    def __init__(self, shape: Shape, *, labelled: bool) -> None:
        self.shape, self.labelled = shape, labelled
        # PNG puts a filter byte, here 0 for none, before each row.
        self._raster_bytes = shape.height * (1 + shape.width * shape.channels)

        header = struct.pack(
            ">IIBBBBB", shape.width, shape.height, 8, _COLOUR_TYPES[shape.channels], 0, 0, 0
        )
        before = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header)
        chunk_start = _BLOCK + len(before) + 4

        # A zlib stream of stored blocks, with room for the raster and for its Adler-32.
        stream = b"\x78\x01"
        self._blocks: list[tuple[slice, slice]] = []  # in the record, in the raster
        for start in range(0, self._raster_bytes, _DEFLATE_BLOCK):
            size = min(_DEFLATE_BLOCK, self._raster_bytes - start)
            stream += struct.pack("<?HH", start + size == self._raster_bytes, size, size ^ 0xFFFF)
            offset = chunk_start + 4 + len(stream)
            self._blocks.append((slice(offset, offset + size), slice(start, start + size)))
            stream += bytes(size)
        stream += bytes(4)
        chunk_end = chunk_start + 4 + len(stream)
        self._chunk = slice(chunk_start, chunk_end)
        self._adler = slice(chunk_end - 4, chunk_end)
        self._crc = slice(chunk_end, chunk_end + 4)

        self._png = before + _chunk(b"IDAT", stream) + _chunk(b"IEND", b"")
        self._label_member = _BLOCK + len(self._png) + -len(self._png) % _BLOCK
        self._label = slice(
            self._label_member + _BLOCK, self._label_member + _BLOCK + _LABEL_DIGITS
        )
        self.stride = self._label_member + (2 * _BLOCK if labelled else 0)

    def encode(self, numbers: Integers, images: Images) -> memoryview:
        """A whole tar file."""
        count = len(numbers)
        archive = np.zeros(count * self.stride + 2 * _BLOCK, np.uint8)
        records = self.records(archive.data)

        raster = np.zeros((count, self._raster_bytes), np.uint8)
        self._pixels_of(raster)[:] = images.pixels
        records[:, :_BLOCK] = _tar_headers(numbers, "png", np.full(count, len(self._png)))
        self.pngs(records)[:] = np.frombuffer(self._png, np.uint8)
        for in_record, in_raster in self._blocks:
            records[:, in_record] = raster[:, in_raster]
        records[:, self._adler] = _big_endian([zlib.adler32(row.data) for row in raster])
        records[:, self._crc] = self._crcs(records)

        if images.labels is not None:
            text = images.labels.astype(f"S{_LABEL_DIGITS}")
            header = slice(self._label_member, self._label_member + _BLOCK)
            records[:, header] = _tar_headers(numbers, "cls", np.strings.str_len(text))
            records[:, self._label] = text.view(np.uint8).reshape(count, _LABEL_DIGITS)
        return archive.data

    def records(self, archive: bytes | memoryview) -> Bytes:
        """A tar file as one row a record, without a copy."""
        return np.frombuffer(archive, np.uint8)[: -2 * _BLOCK].reshape(-1, self.stride)

    def decode(self, records: Bytes) -> Images:
        pieces = [records[:, in_record] for in_record, _ in self._blocks]
        raster = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        pixels = self._pixels_of(raster).copy()
        if not self.labelled:
            return Images(pixels, None)
        text = records[:, self._label].copy().view(f"S{_LABEL_DIGITS}")
        return Images(pixels, text[:, 0].astype(np.int64))

    def corrupt(self, records: Bytes) -> NDArray[np.bool_]:
        """Which records' pixels fail their PNG's own checksum."""
        return np.any(self._crcs(records) != records[:, self._crc], axis=1)

    def pngs(self, records: Bytes) -> Bytes:
        """Each record's PNG file."""
        return records[:, _BLOCK : _BLOCK + len(self._png)]

    def _crcs(self, records: Bytes) -> Bytes:
        return _big_endian([zlib.crc32(chunk) for chunk in records[:, self._chunk]])

    def _pixels_of(self, raster: Bytes) -> Bytes:
        channels, height, width = self.shape
        rows = raster.reshape(len(raster), height, 1 + width * channels)
        return rows[:, :, 1:].reshape(len(raster), height, width, channels)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _big_endian(checksums: list[int]) -> Bytes:
    return np.array(checksums, ">u4").view(np.uint8).reshape(-1, 4)


def _digits(values: NDArray[np.integer], base: int, width: int) -> Bytes:
    powers = base ** np.arange(width - 1, -1, -1)
    return (values[:, None] // powers % base + ord("0")).astype(np.uint8)


def _tar_headers(numbers: Integers, extension: str, sizes: NDArray[np.integer]) -> Bytes:
    """ustar headers with no owner and no time, so that equal images give equal bytes."""
    template = tarfile.TarInfo(f"{0:0{_KEY_DIGITS}d}.{extension}").tobuf(tarfile.USTAR_FORMAT)
    headers = np.tile(np.frombuffer(template, np.uint8), (len(numbers), 1))
    headers[:, :_KEY_DIGITS] = _digits(numbers, 10, _KEY_DIGITS)
    headers[:, 124:135] = _digits(sizes, 8, 11)
    # The checksum is the sum of the header with its own field blank.
    headers[:, 148:156] = ord(" ")
    headers[:, 148:154] = _digits(headers.sum(axis=1, dtype=np.int32), 8, 6)
    headers[:, 154] = 0
    return headers
