"""Weights as people save them, read without running anything."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from proxygen.errors import Refused
from proxygen.pickles import read_unzipped


def read_weights(path: Path, reference: str) -> dict[str, Tensor]:
    if not path.is_file():
        raise Refused(f"{reference} does not exist. Check the path.")
    try:
        saved = _load(path)
    except Exception as error:  # a pickle may fail in any way
        cause = re.search(r"(?:GLOBAL|it calls) ([\w.]+)", str(error))
        what = f"calls {cause[1]}, which proxygen will not run" if cause else "is not whole"
        raise Refused(f"{reference} {what}. Give a file of a state_dict.") from None
    for key in ("last", "state_dict", "model_state_dict", "model"):  # RobustBench takes the last
        saved = saved.get(key, saved) if isinstance(saved, dict) else saved
    if not isinstance(saved, dict) or not all(isinstance(each, Tensor) for each in saved.values()):
        raise Refused(f"{reference} holds no state_dict. Give the model as file.py:function.")
    return {unwrapped(str(name)): saved[name] for name in saved}


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        return torch.load(path, "cpu", weights_only=True) if zipped else read_unzipped(file)


def unwrapped(name: str) -> str:
    """A weight's name without those of DataParallel, torch.compile or a normalising wrapper."""
    return re.sub(r"^((module|model|_orig_mod)\.)+", "", name)
