"""The one door to a stage's files, on a disk or in a bucket.

They appear whole or not at all, and show it when they have been altered.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from proxygen.errors import Refused
from proxygen.store import buckets
from proxygen.urls import is_remote

Content = bytes | memoryview

_REQUESTS_AT_ONCE = 16


def sha256(content: Content) -> str:
    return hashlib.sha256(content).hexdigest()


def file_sha256(path: Path) -> str:
    if is_remote(path):
        return sha256(read(path))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode())


def read(path: Path) -> bytes:
    return buckets.read(path) if is_remote(path) else path.read_bytes()


def find(path: Path) -> bytes | None:
    """A file's contents, if there is one."""
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def size(path: Path) -> int | None:
    """None unless it is a file."""
    if not is_remote(path):
        return path.stat().st_size if path.is_file() else None
    with suppress(FileNotFoundError):
        described = buckets.describe(path)
        return int(described["size"]) if described["type"] == "file" else None
    return None


def is_file(path: Path) -> bool:
    return size(path) is not None


def exists(path: Path) -> bool:
    return bool(names(path)) or is_file(path) if is_remote(path) else path.exists()


def names(folder: Path) -> list[str]:
    """Of what a folder holds, if there is one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        local = (each.name for each in folder.iterdir()) if not is_remote(folder) else None
        return sorted(local or buckets.names(folder))
    return []


def modified(path: Path) -> float:
    if is_remote(path):
        return buckets.modified(path)
    with path.open("rb") as file:  # NFS may answer a bare `stat` from its cache
        return os.fstat(file.fileno()).st_mtime


def resolved(path: Path) -> Path:
    return Path(os.path.normpath(path)) if is_remote(path) else path.resolve()


def for_each[Item, Result](
    place: Path, task: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Like `map`, but several at a time in a bucket, where each request takes a while."""
    if not is_remote(place):
        return list(map(task, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(task, items))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A local file to write that then becomes `path` in one step. The caller is its only writer."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, path.name)
            buckets.upload(Path(scratch, path.name), path)
        return
    partial = _cleared_partial(path)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)  # a full disk's error names no file
        raise
    partial.replace(path)


def _cleared_partial(path: Path) -> Path:
    """One fixed name, so that the next attempt clears what a killed one left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(f".{path.name}.partial")).unlink(missing_ok=True)
    return partial


def write_atomically(path: Path, content: Content) -> None:
    if is_remote(path):
        buckets.write(path, bytes(content))
        return
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_if_changed(path: Path, content: bytes) -> None:
    if find(path) != content:
        write_atomically(path, content)


def touch(path: Path) -> None:
    if is_remote(path):
        buckets.write(path, b"\n")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def remove(path: Path) -> None:
    if is_remote(path):
        buckets.remove(path)
    else:
        path.unlink(missing_ok=True)


def share(source: Path, path: Path, *, source_stays: bool = False) -> None:
    """Give a file a second name, with no copy if the disk allows. Neither is ever edited."""
    if is_remote(source) and is_remote(path) and buckets.scheme(source) == buckets.scheme(path):
        buckets.copy(source, path)
        return
    if not is_remote(source) and not is_remote(path):
        partial = _cleared_partial(path)
        for link in [partial.hardlink_to, partial.symlink_to][: 1 + source_stays]:
            with suppress(OSError):
                link(source.resolve(strict=True))
                partial.replace(path)
                partial.unlink(missing_ok=True)  # it stays if both were one file already
                return
    write_atomically(path, read(source))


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
    return unsealed(find(path) or b"")


def unsealed(content: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(content)
    except ValueError:
        return None
    intact = isinstance(record, dict) and record.pop("seal", None) == digest(record)
    return record if intact else None


def require_space(out: Path, total_bytes: int) -> None:
    """`total_bytes` includes the shards that are under `out` already."""
    if is_remote(out):
        return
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
