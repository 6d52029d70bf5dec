"""Replaying a step as a CUDA graph: one launch, where Python would make thousands."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

# They make the optimiser's state, compile, and let cuDNN time its kernels.
_PLAIN_RUNS = 2


class StepGraphs:
    """A graph for each variant of some work, which keeps all results in tensors that outlive it."""

    def __init__(self, generator: torch.Generator) -> None:
        """A replay draws from `generator`, and from torch's own, as they are seeded by then."""
        self._generator, self._stream = generator, torch.cuda.Stream(generator.device)
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._runs = Counter[Hashable]()

    def __contains__(self, variant: Hashable) -> bool:
        return variant in self._graphs

    def run(self, work: Callable[[], None], variant: Hashable) -> None:
        self._runs[variant] += 1
        if self._runs[variant] <= _PLAIN_RUNS:
            self._run_plainly(work)
            return
        if variant not in self:
            self._graphs[variant] = self._captured(work)
        self._graphs[variant].replay()

    def _run_plainly(self, work: Callable[[], None]) -> None:
        # Autograd remembers streams, and the default one cannot take part in a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)

    def _captured(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        # A caller's other threads may go on using the GPU.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            work()
        return graph
