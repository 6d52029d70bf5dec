"""Tensors in pickles, read without running anything in them.

torch's own safe reader takes only its zip format. The format before it is that of models from
before torch 1.6, and of each tensor in a plain pickle to this day.
"""

import io
import math
import pickle
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_DTYPES = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}


class TensorUnpickler(pickle.Unpickler):
    """Gives only plain containers and tensors. A storage is a flat tensor."""

    def find_class(self, module: str, name: str) -> Any:
        """Whatever is handed out is made anew or fixed, since a pickle can set attributes on it."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "builtins.set" | "__builtin__.set":
                return set
            case "torch.storage._load_from_bytes":
                return lambda content: read_unzipped(io.BytesIO(content))
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *ignored: tensor
            case storage if storage in _DTYPES:
                return _DTYPES[storage]
        raise pickle.UnpicklingError(f"it calls {module}.{name}, which proxygen will not run")


def read_unzipped(file: IO[bytes]) -> Any:
    """Three pickles of a header, the object's, and one of the order in which storages follow."""
    room, storages = file.seek(0, io.SEEK_END), dict[str, Tensor]()
    file.seek(0)

    class Reader(TensorUnpickler):
        def persistent_load(self, saved: Any) -> Tensor:
            nonlocal room
            kind, dtype, key, _device, count, view = saved
            if kind != "storage" or view is not None:
                raise ValueError("it holds more than tensors")
            if key not in storages:
                if (room := room - count * dtype.itemsize) < 0:
                    raise ValueError("a tensor claims more than the file holds")
                storages[key] = torch.empty(count, dtype=dtype)
            return storages[key]

    if Reader(file).load() != _MAGIC:
        raise ValueError("torch did not write it")
    _version, _system, saved, order = (Reader(file).load() for _ in range(4))
    if sorted(order) != sorted(storages):
        raise ValueError("a tensor has no contents")
    for flat in map(storages.__getitem__, order):
        count, content = int.from_bytes(file.read(8), "little"), file.read(flat.nbytes)
        if (count, len(content)) != (len(flat), flat.nbytes):
            raise ValueError("a tensor is cut short")
        flat.view(torch.uint8).numpy().data[:] = content
    return saved


def _tensor(flat: Tensor, offset: int, size: Any, stride: Any, *ignored: object) -> Tensor:
    if math.prod(size) > len(flat):
        raise ValueError("a tensor claims more than the file holds")
    return flat.as_strided(size, stride, offset)
