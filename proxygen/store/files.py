"""Files that appear whole or not at all, and show it when they have been altered."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from proxygen.errors import Refused

Content = bytes | memoryview


def sha256(content: Content) -> str:
    return hashlib.sha256(content).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Get what the block writes to `path` onto the disk, or else remove it."""
    try:
        yield
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except BaseException as error:
        with suppress(OSError):
            path.unlink()
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)  # a full disk's error names no file
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write that then becomes `path` in one step. The caller is its only writer."""
    # One fixed name, so that the next attempt replaces what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    with writing(partial):
        yield partial
    partial.replace(path)


def write_atomically(path: Path, content: Content) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def as_read_back(value: Any) -> Any:
    """With tuples turned into lists, for comparing with what a file holds."""
    return json.loads(json.dumps(value))


def sealed(record: dict[str, Any]) -> bytes:
    """JSON that carries its own checksum."""
    return to_json({**record, "seal": digest(record)})


def read_sealed(path: Path) -> dict[str, Any] | None:
    """The record in a sealed file, or None if the file is missing or altered."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    intact = isinstance(record, dict) and record.pop("seal", None) == digest(record)
    return record if intact else None


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock that dies with the process. Without `wait`, a held one is a BlockingIOError."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def require_space(out: Path, total_bytes: int) -> None:
    """`total_bytes` includes the shards that are under `out` already."""
    existing = next(path for path in [out.absolute(), *out.absolute().parents] if path.exists())
    free = shutil.disk_usage(existing).free
    if total_bytes <= free:
        return
    needed = total_bytes
    for shard in out.rglob("*.tar"):
        with suppress(FileNotFoundError):  # another worker may be replacing it
            needed -= shard.stat().st_size
    if needed > free:
        raise Refused(
            f"{out} needs {gigabytes(needed)} more, and its disk has {gigabytes(free)} free. "
            "Free some space, choose another disk, or ask for fewer images."
        )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
