"""Terms that several methods share. Each gives a value for every image."""

from torch import Tensor


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """KL(p ‖ q), where p and q are the softmax of `reference` and of `logits`."""
    log_p, log_q = reference.log_softmax(dim=1), logits.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)
