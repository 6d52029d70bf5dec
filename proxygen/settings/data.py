"""Settings of the commands that need no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from proxygen.errors import Refused
from proxygen.settings.base import Settings, setting
from proxygen.settings.common import Sharded


class Import(Settings):
    """Convert a dataset to WebDataset shards, or an EDM or SiD snapshot to a generator."""

    source: str = setting(
        "A dataset's name, or a path.", positional=True, recorded=False, takes="data"
    )
    size: int | None = setting(
        "Resize and centre-crop to this many pixels a side.",
        default=None,
        at_least=4,
        at_most=1024,
        group="Pixels",
    )
    max_size: int = setting(
        "Without --size, images of one size are kept as they are up to this many pixels a side.",
        default=256,
        at_least=4,
        at_most=1024,
        group="Pixels",
    )
    labels: str | None = setting(
        "Where the classes are: a column's or array's title, folders, subfolders, files or none.",
        default=None,
        group="Reading",
    )
    splits: str | None = setting(
        "Where train, validation and test are: a column's title, folders, files or none.",
        default=None,
        group="Reading",
    )
    images: str | None = setting(
        "The column or array of images, if there are several.", default=None, group="Reading"
    )
    ignore: Sequence[str] = setting(
        "A file, a folder or a pattern such as '*_mask.png' to leave out. May be repeated.",
        default=(),
        group="Reading",
    )
    layout: Literal["hwc", "chw", "cwh"] | None = setting(
        "The order of height, width and channels in an array or a .bin.",
        default=None,
        group="Pixels",
    )
    black: float | None = setting(
        "The value that becomes black. Default: 0.", default=None, group="Pixels"
    )
    white: float | None = setting(
        "The value that becomes white, in images of more than 8 bits. "
        "Default: the largest of as many bits as the set uses.",
        default=None,
        group="Pixels",
    )
    background: Literal["white", "black", "grey"] | None = setting(
        "The ground under transparency. Default: the first that hides nothing.",
        default=None,
        group="Pixels",
    )
    family: Literal["edm", "sid"] | None = setting(
        "What a .pkl snapshot is, if it does not show.", default=None
    )
    dry_run: bool = setting(
        "Say how it would be read, and write nothing.", default=False, recorded=False
    )
    out: Path | None = setting("The folder to write, or to finish.", default=None, recorded=False)

    def check(self) -> None:
        super().check()
        if self.out is None and not self.dry_run:
            raise Refused("Give --out, or --dry-run to see how the source is read.")
        if self.black is not None and self.white is None:
            raise Refused("--black needs --white.")
        if self.white is not None and self.white <= (self.black or 0):
            raise Refused("--white must be above --black.")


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
    min_share: float | None = setting(
        "Keep this share of each class, its best, even if the classifiers would drop them.",
        default=None,
        at_least=0,
        at_most=1,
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

    def require_scores(self, *, copies: object, realism: object) -> None:
        """Each is true if `label` measured it."""
        if self.drop_copies and not copies:
            raise Refused(
                f"{self.labels} has no distances for --drop-copies. Run `label --copies`."
            )
        if (self.min_realism or self.rank == "realism") and not realism:
            raise Refused(f"{self.labels} has no realism scores. Run `label --discriminator`.")


class Export(Settings):
    """Write a dataset as .npz or .parquet, or a classifier as .pt2 or RobustBench's .pt."""

    dir: str = setting("A dataset or a classifier.", positional=True, takes="either")
    out: Path = setting("The file to write. Its ending chooses the format.")
    evaluation: Path | None = setting(
        "For .pt: the folder of its AutoAttack evaluation, to fill in the submission.", default=None
    )

    def check(self) -> None:
        super().check()
        if self.out.suffix not in (".npz", ".parquet", ".pt2", ".pt"):
            raise Refused(f"--out must end in .npz, .parquet, .pt2 or .pt, unlike {self.out}.")
        if self.evaluation and self.out.suffix != ".pt":
            raise Refused("--evaluation is for a RobustBench submission. End --out in .pt.")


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
