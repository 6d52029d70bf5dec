"""The processes that train one model together under torchrun, or the single one that does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from proxygen.errors import Refused, Stopped
from proxygen.progress import log


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes."""
        return self.rank == 0

    @property
    def rows(self) -> slice:
        """This rank's rows of a global batch. Taking turns spreads each source evenly."""
        return slice(self.rank, None, self.count)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace tensors of one type by their sums over all ranks, in one exchange."""
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _peers_may_be_gone():
            distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    def any_of(self, *flags: bool) -> list[bool]:
        """Which flags hold on some rank. This goes through the CPU and waits for no GPU."""
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        self.add_up([counts])
        return [count > 0 for count in counts.tolist()]

    def leaders(self, value: int) -> int:
        """The leader's value, on every rank."""
        total = torch.tensor(value if self.leads else 0)
        self.add_up([total])
        return int(total)


@contextmanager
def _peers_may_be_gone() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        log.error(f"Lost contact with another rank: {str(error).splitlines()[0]}")
        raise Stopped from error


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Join the launcher's other processes, unless the caller already has or there are none."""
    joining = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if joining:
        _join(device)
    active = distributed.is_initialized()
    yield Ranks(distributed.get_rank(), distributed.get_world_size()) if active else Ranks()
    # Not after an error: it would wait on an exchange with a rank that may be gone.
    if joining:
        distributed.destroy_process_group()


def _join(device: torch.device) -> None:
    """A group that cannot make its first exchange is set up wrongly, and retrying will not help."""
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        distributed.all_reduce(torch.zeros(1, device=device))
    except (RuntimeError, ValueError) as error:
        raise Refused(
            f"The ranks cannot work together: {error}\n"
            "Check that each has a GPU of its own and can reach the others."
        ) from None
