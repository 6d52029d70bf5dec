"""How a manifest points to its inputs. Paths are relative, so that folders can move together."""

import os
from pathlib import Path

from proxygen.settings.common import DATASET_NAMES


def link(folder: Path, reference: str) -> str:
    if reference in DATASET_NAMES:
        return reference
    return "./" + os.path.relpath(Path(reference).resolve(), folder.resolve())


def follow(folder: Path, recorded: str) -> str:
    return recorded if recorded in DATASET_NAMES else str((folder / recorded).resolve())


def is_present(reference: str) -> bool:
    return reference in DATASET_NAMES or Path(reference).exists()
