"""Where and how networks run: the device, half precision, memory layout and compilation."""

import ctypes
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.errors import Refused
from proxygen.noise import derive_seed
from proxygen.progress import log
from proxygen.settings.common import Accelerated

Network = Callable[..., Tensor]

# Compiling takes about a minute, and saves a little on every activation. These many repay it:
# on a CPU 250,000 passes through a ResNet-18, and on a GPU a million.
_ACTIVATIONS_WORTH_COMPILING = {"cpu": 5e11, "cuda": 2e12}
_DEVICE_FILES = Path("/dev")


def choose_device(name: str | None) -> torch.device:
    if not name and not torch.cuda.is_available():
        _warn_of_idle_gpu()
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = name.partition(":")
    if name == "cpu":
        _keep_freed_memory()
        return torch.device(name)
    if kind != "cuda" or not (number or "0").isdecimal():
        raise Refused(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if not torch.cuda.is_available():
        raise Refused(
            f"--device {name} finds no GPU that works. {_gpu_needs()} Or try --device cpu."
        )
    index, present = int(number or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= present:
        raise Refused(f"There is no cuda:{index}: torch sees {present} GPUs. Try --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@cache
def _warn_of_idle_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        log.warning(f"Running on the CPU: torch cannot use this machine's GPU. {_gpu_needs()}")


def _gpu_needs() -> str:
    if not torch.version.cuda:
        return "This torch was built without CUDA: install one that has it."
    return (
        f"This torch needs a driver for CUDA {torch.version.cuda} (`nvidia-smi` shows yours), "
        "with libcuda.so.1 on the library path."
    )


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so every step would fault them in again."""
    if sys.platform != "linux":
        return
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def fastest_dtype(device: torch.device, half: torch.dtype = torch.bfloat16) -> torch.dtype:
    """`half` on a GPU and bfloat16 on a CPU, if there are instructions for it; or else float32."""
    if device.type == "cuda":
        native = half == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
        return half if native else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def activations_to_compile(settings: Accelerated, device: torch.device) -> float:
    """A job with at least these many is compiled."""
    if settings.compile is None:
        return _ACTIVATIONS_WORTH_COMPILING[device.type]
    return 0 if settings.compile else math.inf


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype = torch.float32
    compiled: bool = False

    @classmethod
    def choose(cls, settings: Accelerated, *, half: torch.dtype, activations: float) -> Self:
        """`half` suits the job on a GPU. `activations` are those of all its network passes."""
        device = choose_device(settings.device)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        asked = settings.precision
        dtype = getattr(torch, asked) if asked else fastest_dtype(device, half)
        compiled = activations >= activations_to_compile(settings, device)
        return cls(device, dtype, compiled and _can_compile(device))

    def __str__(self) -> str:
        if self.device.type == "cuda":
            place = f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        else:
            threads = torch.get_num_threads()
            place = f"the CPU ({threads} thread{'s' * (threads > 1)})"
        precision = str(self.dtype).removeprefix("torch.")
        return f"{place} in {precision}, {'compiled' if self.compiled else 'uncompiled'}"

    def announce(self) -> None:
        log.info(f"Running on {self}.")

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        """The function as it runs here. Give it one shape of input: each is compiled anew."""
        return _compiled(function) if self.compiled else function

    def compile_gradients(self, network: Network) -> Network:
        """One compilation for batches of every size, used where their gradient is wanted."""
        compiled = self.compile(_call)

        def run(images: Tensor) -> Tensor:
            if not images.requires_grad or len(images) == 1:  # each would compile again
                return network(images)
            images = images.clone(memory_format=torch.channels_last)
            torch._dynamo.maybe_mark_dynamic(images, 0)
            return compiled(network, images)

        return run if self.compiled else network

    def compiled_for(self, activations: float) -> Self:
        worth = activations >= _ACTIVATIONS_WORTH_COMPILING[self.device.type]
        return replace(self, compiled=worth and _can_compile(self.device))

    def prepare(self, module: nn.Module, *, constant: bool = False) -> Network:
        """Move a module here, and return it as a function with float32 inputs and outputs.

        `constant` promises that its weights never change, so the compiler may rearrange them.
        """
        module.to(self.device)
        if getattr(module, "accepts_channels_last", True):
            module.to(memory_format=torch.channels_last)
        network = partial(self.compile(_forward), module, self.device.type, self.dtype)
        return self.freezing()(network) if constant and self.compiled else network

    def freezing(self) -> Any:
        """A context or decorator in which the compiler takes weights for constants."""
        # Not as an option of torch.compile: tracing must know too, to tell two networks apart.
        return torch._inductor.config.patch(freezing=True) if self.compiled else nullcontext()

    def store_weights_halved(self, module: nn.Module) -> None:
        """Do ahead of time the casts that autocast would repeat at every call."""
        for layer in module.modules():
            if type(layer) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
                layer.to(self.dtype)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array here without waiting for the device's queue to drain."""
        return self._staged(array).to(self.device, non_blocking=True)

    def upload(self, array: np.ndarray, buffer: Tensor) -> None:
        """The same, into a tensor that is here already."""
        buffer.copy_(self._staged(array), non_blocking=True)

    def _staged(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def images(self, pixels: np.ndarray) -> Tensor:
        return to_images(self.tensor(pixels))


def to_images(pixels: Tensor) -> Tensor:
    """8-bit N×H×W×C pixels as float32 N×C×H×W images in [0, 1], channels-last."""
    return pixels.permute(0, 3, 1, 2) / 255


def _forward(module: nn.Module, device: str, dtype: torch.dtype, *inputs: Tensor | None) -> Tensor:
    if dtype == torch.float32:
        return module(*inputs)
    with torch.autocast(device, dtype):
        return module(*inputs).float()


def _call(network: Network, images: Tensor) -> Tensor:
    return network(images)


@cache
def _compiled[Function: Callable[..., Any]](function: Function) -> Function:
    # All networks share one `_forward`, and so would share the default limit of eight.
    torch._dynamo.config.recompile_limit = 64
    return cast(Function, torch.compile(function, dynamic=False))


@cache
def _can_compile(device: torch.device) -> bool:
    try:
        _compiled(lambda x: x.sin() + 1)(torch.zeros(64, device=device))
    except Exception as error:  # the compiler's errors share no narrower base
        log.warning(
            "torch.compile does not work here, so this job goes on uncompiled. It needs a C++ "
            f"compiler and Python's headers, and said: {str(error).strip().splitlines()[0]}"
        )
        return False
    return True


@contextmanager
def measuring() -> Iterator[None]:
    """Conditions for reported accuracies: true float32, in batches whose size keeps changing.

    TF32 would round to 10 bits inside a GPU's convolutions, and cuDNN would tune for each size.
    """
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, False
    try:
        with _true_float32():
            yield
    finally:
        cudnn.benchmark = before


@contextmanager
def _true_float32() -> Iterator[None]:
    """torch has old and new switches for this, and reading an old one raises if they disagree."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    precisions = [switch.fp32_precision for switch in switches]

    def turn_off() -> None:
        for switch in switches:
            switch.fp32_precision = "ieee"

    turn_off()
    old_matmul = torch.get_float32_matmul_precision()
    try:
        old_cudnn = cudnn.allow_tf32
    except RuntimeError:  # it disagrees, so it is on
        old_cudnn = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    turn_off()  # the old switches have just moved the new ones
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_matmul)
        cudnn.allow_tf32 = old_cudnn
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = "none"  # one that followed the general setting goes on doing so
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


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
