"""Settings of the commands that need no network."""

from pathlib import Path
from typing import Literal

from proxygen.errors import Refused
from proxygen.settings.base import Settings, setting
from proxygen.settings.common import Sharded, WritesFolder


class Import(WritesFolder):
    """Convert a dataset to WebDataset shards."""

    source: str = setting("A dataset's name, or a path.", positional=True, recorded=False)
    size: int | None = setting(
        "Resize and centre-crop to this many pixels a side.", default=None, at_least=4, at_most=1024
    )
    max_size: int = setting(
        "Without --size, images of one size are kept as they are up to this many pixels a side.",
        default=256,
        at_least=4,
        at_most=1024,
    )


class Filter(Sharded):
    """Keep the images that the classifiers agree on with confidence."""

    labels: Path = setting("A folder that `label` wrote.", positional=True, recorded=False)
    min_confidence: float = setting("The confidence asked for.", default=0.9, at_least=0, at_most=1)
    confident: Literal["any", "all"] = setting(
        "Whether one classifier must reach it, or all.", default="any"
    )
    agreement: bool = setting(
        "Drop images on which the votes differ. Without it the surest classifier decides.",
        default=True,
    )
    per_class: int | None = setting("Keep only the best N of each class.", default=None, at_least=1)
    rank: Literal["confidence", "realism"] = setting(
        "What --per-class goes by.", default="confidence"
    )
    min_realism: float = setting(
        "The realism asked for, from `label --discriminator`.", default=0.0, at_least=0, at_most=1
    )
    drop_copies: bool = setting(
        "Drop what `label --copies` found near a real image.", default=False
    )
    dry_run: bool = setting(
        "Write nothing, and count what each threshold keeps.", default=False, recorded=False
    )
    out: Path | None = setting("The folder to write, or to finish.", default=None, recorded=False)

    def check(self) -> None:
        super().check()
        if self.out is None and not self.dry_run:
            raise Refused("Give --out, or --dry-run to see the counts only.")


class Export(Settings):
    """Write a dataset as .npz or .parquet, or a classifier as .pt2."""

    dir: str = setting("A dataset or a classifier.", positional=True)
    out: Path = setting("The file to write. Its ending chooses the format.")

    def check(self) -> None:
        super().check()
        if self.out.suffix not in (".npz", ".parquet", ".pt2"):
            raise Refused(f"--out must end in .npz, .parquet or .pt2, unlike {self.out}.")


class Report(Settings):
    """Write DIR/report.html: one self-contained page for a stage or a whole run."""

    dir: Path = setting("A folder that proxygen wrote.", positional=True)


class Status(Settings):
    """Show how far a stage or a whole run has come."""

    dir: Path = setting("A folder that proxygen wrote.", positional=True)


class Verify(Settings):
    """Check every file of a stage or a whole run against its SHA-256."""

    dir: Path = setting("A folder that proxygen wrote.", positional=True)
    repair: bool = setting("Set damaged shards to be redone by the next run.", default=False)
