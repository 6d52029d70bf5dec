"""The `.pkl` snapshots of NVlabs' EDM and of SiD, read without running anything in them.

Each module in one is a call that would execute its class's source, which the file holds too.
Here that call makes an inert record.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from proxygen.errors import Refused
from proxygen.generators.ddpmpp import Architecture
from proxygen.generators.edm import EDM
from proxygen.generators.generator import OTHER_WAYS
from proxygen.pickles import TensorUnpickler

_MAX_BYTES, _MAX_SIDE, _MAX_DEPTH = 4 * 2**30, 1024, 5
_MAX_MODULES = 10_000
# Theirs, and ours.
_NAMES = {"map_layer0": "embed.0", "map_layer1": "embed.2"}
_IN_A_BLOCK = {
    "norm0": "first_norm",
    "conv0": "first",
    "affine": "shift",
    "norm1": "second_norm",
    "conv1": "second",
    "skip": "shortcut",
    "norm2": "attention.norm",
    "proj": "attention.output",
}


class _Record:
    """What a module would have been built from."""

    kind: str | None
    state: Any

    def __init__(self, meta: Any = None, *ignored: object) -> None:
        if isinstance(meta, dict):
            self.kind, self.state = meta.get("class_name"), meta.get("state")

    def __setstate__(self, state: Any) -> None:
        self.kind, self.state = None, state

    def modules(self, path: str = "") -> Iterator[tuple[str, "_Record"]]:
        if path.count(".") > _MAX_DEPTH:
            raise ValueError("its modules are nested too deeply")
        yield path.rstrip("."), self
        for name, child in self.state["_modules"].items():
            if child is not None:
                yield from child.modules(f"{path}{name}.")


class _Unpickler(TensorUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}".replace("numpy.core", "numpy._core"):
            case "dnnlib.util.EasyDict":
                return type("EasyDict", (dict,), {})
            case (
                "torch_utils.persistence._reconstruct_persistent_obj"
                | "torch.nn.modules.container.ModuleDict"
                | "numpy.dtype"
                | "numpy._core.multiarray.scalar"
            ):
                return type("Record", (_Record,), {})
        return super().find_class(module, name)


def read_snapshot(path: Path, family: str | None = None, dropout: float = 0.0) -> EDM:
    """`family` is edm or sid, for a file that does not show which."""
    if not path.is_file():
        raise Refused(f"{path} does not exist. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise Refused(f"{path} is over the limit of 4 GiB for a snapshot.")
    try:
        with path.open("rb") as file:
            snapshot = _Unpickler(file).load()
        if not isinstance(snapshot, dict) or not isinstance(snapshot.get("ema"), _Record):
            raise ValueError("it has no network under `ema`")
        modules = dict(zip(range(_MAX_MODULES), snapshot["ema"].modules(), strict=False)).values()
        generator = _generator(dict(modules), dropout)
    except Exception as error:  # a pickle may fail in any way
        raise Refused(
            f"{path} is not a whole EDM or SiD snapshot of DDPM++: {error}. {OTHER_WAYS}"
        ) from None
    generator.distilled = (family or _family(path, snapshot)) == "sid"
    return generator


def _family(path: Path, snapshot: dict[str, object]) -> str:
    """The two have one network. EDM's training also saves its loss, and SiD's nothing else."""
    if "loss_fn" in snapshot or path.name.startswith("edm-"):
        return "edm"
    if re.fullmatch(r"network-snapshot-[\d.]+-\d+\.pkl", path.name):
        return "sid"
    raise Refused(
        f"{path} could be a diffusion model or one distilled to one step. "
        "Give `proxygen import` --family edm or --family sid."
    )


def _generator(modules: dict[str, _Record], dropout: float) -> EDM:
    for name, wanted in [
        ("", "EDMPrecond"),
        ("model", "SongUNet"),
        ("model.map_noise", "PositionalEmbedding"),
    ]:
        kind = modules[name].kind if name in modules else "nothing"
        if kind != wanted:
            ncsn = ", as NCSN++ does" * (kind == "FourierEmbedding")
            raise ValueError(f"it has {kind} in place of {wanted}{ncsn}")
    weights: dict[str, Tensor] = {}
    for name, module in modules.items():
        smoothing = module.state["_buffers"].get("resample_filter")
        if smoothing is not None and smoothing.shape[-1] != 2:
            raise ValueError("it resamples with a wider filter than [1, 1], as NCSN++ does")
        for kind, tensor in module.state["_parameters"].items():
            if tensor is not None:
                weights[f"{name.removeprefix('model.')}.{kind}"] = tensor.float()

    top, places = modules[""].state, _places(modules)
    architecture = _architecture(top, places, weights)
    renamed = {name: each.contiguous().clone() for name, each in _renamed(weights, places)}
    return EDM.with_weights(
        vars(architecture), renamed, dropout, sigma_data=float(top["sigma_data"])
    )


def _places(modules: dict[str, _Record]) -> dict[str, str]:
    """Our name for each of their layers, such as enc.16x16_block0. They are in the same order."""
    places, counts = {}, {"encoder": 0, "middle": 0, "decoder": 0}
    for half in ("enc", "dec"):
        for name in modules[f"model.{half}"].state["_modules"]:
            role = name.partition("_")[2]
            if role in ("conv", "aux_norm", "aux_conv"):
                places[f"{half}.{name}"] = {"conv": "stem", "aux_norm": "head.0"}.get(
                    role, "head.2"
                )
            elif role.startswith("aux"):
                raise ValueError(f"it has the layer {name}, as NCSN++ does")
            else:
                part = (
                    "encoder" if half == "enc" else "middle" if role.startswith("in") else "decoder"
                )
                places[f"{half}.{name}"] = f"{part}.{counts[part]}"
                counts[part] += 1
    return places


def _architecture(
    top: dict[str, Any], places: dict[str, str], weights: dict[str, Tensor]
) -> Architecture:
    side = int(top["img_resolution"])
    if side > _MAX_SIDE or top["img_channels"] not in (1, 3):
        raise ValueError(
            f"its images must have 1 or 3 channels and up to {_MAX_SIDE} pixels a side"
        )
    levels = {
        each: name
        for each in (side >> n for n in range(side.bit_length()))
        if (name := f"enc.{each}x{each}_block0") in places
    }
    return Architecture(
        side=side,
        channels=int(top["img_channels"]),
        classes=int(top["label_dim"]),
        stem=len(weights[f"enc.{side}x{side}_conv.weight"]),
        embedding=len(weights["map_layer0.weight"]),
        widths=[len(weights[f"{name}.conv0.weight"]) for name in levels.values()],
        blocks=sum(name.startswith(f"enc.{side}x{side}_block") for name in places),
        attention_sides=[each for each, name in levels.items() if f"{name}.qkv.weight" in weights],
    )


def _renamed(weights: dict[str, Tensor], places: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights.items():
        *path, kind = name.split(".")
        place = _NAMES.get(path[0]) or places.get(".".join(path[:2]))
        if name == "map_label.weight":
            # They multiply a one-hot row by the root of its length.
            yield "labels.weight", tensor.T * tensor.shape[1] ** 0.5 + weights["map_label.bias"]
        elif path[0] in ("map_label", "map_augment"):
            continue  # sampling gives no augmentation labels
        elif path[-1] == "qkv":
            rows = tensor.flatten(1) if kind == "weight" else tensor
            for offset, role in enumerate(["query", "key", "value"]):
                yield f"{place}.attention.{role}.{kind}", rows[offset::3]
        elif len(path) == 3:
            flat = path[2] == "proj" and kind == "weight"
            yield f"{place}.{_IN_A_BLOCK[path[2]]}.{kind}", tensor.flatten(1) if flat else tensor
        else:
            yield f"{place}.{kind}", tensor
