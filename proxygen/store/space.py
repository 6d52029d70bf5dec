"""Refusing a job at its start when its shards cannot fit on the disk."""

import shutil
from contextlib import suppress
from pathlib import Path

from proxygen.errors import Refused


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
