"""Running a finished network over many images, in batches that suit it and the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from proxygen.backend import Backend, Network
from proxygen.progress import Progress, log

# A CPU is fastest with about 32 images of a ResNet-18 at once, which stay in its cache.
_CPU_ACTIVATIONS = 64_000_000
# With fewer images it spends its time reading weights, so larger networks get up to this many.
_CPU_IMAGES = 16
_GPU_BYTES_AN_ACTIVATION = 8
# For a network whose operations cannot be seen, such as a C++ extension.
_MIN_ACTIVATIONS_AN_INPUT = 32
# The backward pass computes as many again.
WITH_GRADIENTS = 2


@torch.no_grad()
def count_activations(network: Network, images: Tensor) -> int:
    """The numbers that a pass computes for each image: 2 million in a ResNet-18."""
    total = 0

    class Counter(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal total
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result._base is None:
                total += result.numel()
            return result

    with Counter():
        network(images)
    return max(total, _MIN_ACTIVATIONS_AN_INPUT * images.numel()) // len(images)


class Batcher:
    """Runs a function over an array in batches. An automatic size is halved if memory runs out."""

    def __init__(self, backend: Backend, size: int | None, *, activations: int, rows: int) -> None:
        """Size batches for arrays of `rows` images, with so many activations for each."""
        self._automatic, self._pad = size is None, backend.compiled
        if backend.device.type == "cuda":
            memory = torch.cuda.get_device_properties(backend.device).total_memory
            limit = memory / _GPU_BYTES_AN_ACTIVATION / activations
        else:
            cached = _CPU_ACTIVATIONS / activations
            limit = max(cached, min(_CPU_IMAGES, _CPU_IMAGES * cached))
        # Equal batches, so that the last one wastes little on padding.
        self.size = min(rows, size or math.ceil(rows / math.ceil(rows / max(1, int(limit)))))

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
