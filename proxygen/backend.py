"""Where and how networks run: the device, half precision, memory layout and compilation."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.errors import Refused
from proxygen.noise import derive_seed
from proxygen.progress import Progress, log
from proxygen.settings.common import Accelerated

Network = Callable[..., Tensor]

# Compiling takes about a minute. This many pixels through a network take longer than that.
_PIXELS_WORTH_COMPILING = 1_000_000 * 32 * 32


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (number or "0").isdecimal():
        raise Refused(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    index, present = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= present:
        raise Refused(f"There is no cuda:{index}: torch sees {present} GPUs. Try --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype = torch.float32
    compiled: bool = False

    @classmethod
    def choose(cls, settings: Accelerated, *, half: torch.dtype, pixel_passes: int) -> Self:
        """`half` suits the job on a GPU. `pixel_passes` is its pixels times its network passes."""
        device = choose_device(settings.device)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.backends.cudnn.benchmark = True
        else:
            # glibc returns any block larger than the largest yet freed to the kernel, and a small
            # network then spends a quarter of its time on page faults. It counts up to 32 MiB.
            np.empty(31 * 2**20, np.uint8)
        lacks_half = not on_gpu or (
            half == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
        )
        dtype = torch.float32 if lacks_half else half
        compiled = on_gpu and pixel_passes >= _PIXELS_WORTH_COMPILING
        return cls(
            device,
            getattr(torch, settings.precision) if settings.precision else dtype,
            compiled if settings.compile is None else settings.compile,
        )

    def prepare(self, module: nn.Module) -> Network:
        """Move a module here, and return it as a function with float32 inputs and outputs."""
        module.to(self.device)
        if getattr(module, "accepts_channels_last", True):
            module.to(memory_format=torch.channels_last)
        inner: Network = module
        if self.compiled:
            # All classifiers share one `forward`, and so would share the default limit of eight.
            torch._dynamo.config.recompile_limit = 64
            inner = torch.compile(module, dynamic=False)
        if self.dtype == torch.float32:
            return inner

        def network(*inputs: Tensor | None) -> Tensor:
            with torch.autocast(self.device.type, self.dtype):
                output: Tensor = inner(*inputs)
            return output.float()

        return network

    def store_weights_halved(self, module: nn.Module) -> None:
        """Do ahead of time the casts that autocast would repeat at every call."""
        for layer in module.modules():
            if type(layer) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
                layer.to(self.dtype)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array here without waiting for the device's queue to drain."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def images(self, pixels: np.ndarray) -> Tensor:
        """8-bit N×H×W×C pixels as float32 N×C×H×W images in [0, 1], channels-last."""
        return self.tensor(pixels).permute(0, 3, 1, 2) / 255


class Batcher:
    """Runs a function over an array in batches. An automatic size is halved if memory runs out."""

    def __init__(
        self, backend: Backend, size: int | None, *, pixels: int, rows: int, cost: int = 1
    ) -> None:
        """Size batches for arrays of `rows` images of `pixels` each.

        `cost` is the network's memory for each pixel, as a multiple of a ResNet-18's.
        """
        self._automatic, self._pad = size is None, backend.compiled
        if backend.device.type == "cuda":
            budget = torch.cuda.get_device_properties(backend.device).total_memory // 16_000
        else:
            budget = 32 * 1024  # what stays in a processor's cache
        limit = max(1, budget // (pixels * cost))
        # Equal batches, so that the last one wastes little on padding.
        self.size = min(rows, size or math.ceil(rows / math.ceil(rows / limit)))

    def collect(
        self,
        function: Callable[[np.ndarray], Tensor],
        array: np.ndarray,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The function's rows for all of `array`. They leave the device together, at the end."""
        results = []
        start = 0
        while start < len(array):
            batch = array[start : start + self.size]
            count = len(batch)
            if self._pad and count < self.size:
                # Another shape would compile the network again.
                batch = np.concatenate([batch, batch[-1:].repeat(self.size - count, axis=0)])
            try:
                result = function(batch)
            except torch.OutOfMemoryError:
                if not self._automatic or self.size == 1:
                    raise
                self.size //= 2
                log.warning(f"Out of memory. Going on with batches of {self.size:,}.")
                continue
            results.append(result[:count])
            start += count
            if progress:
                progress.advance(count)
        return torch.cat(results).cpu().numpy()


@contextmanager
def measuring() -> Iterator[None]:
    """Conditions for reported accuracies: true float32, in batches whose size keeps changing.

    TF32 would round to 10 bits inside a GPU's convolutions, and cuDNN would tune for each size.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark = cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Leave torch's global generators as the caller had them."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


@contextmanager
def first_weights(seed: int) -> Iterator[None]:
    """Networks that are built in this block start from weights that the seed alone decides."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        yield


def seed_globally(device: torch.device, seed: int) -> None:
    """Like `torch.manual_seed`, but cheap enough to call at every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def weights_digest(module: nn.Module) -> str:
    running = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        running.update(name.encode())
        running.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return running.hexdigest()
