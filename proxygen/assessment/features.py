"""Distances between sets of images in a classifier's features."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from proxygen.backend import Backend, measuring
from proxygen.batching import Batcher, count_activations
from proxygen.classifiers.classifier import Classifier
from proxygen.errors import Refused
from proxygen.evaluation.intervals import Estimate
from proxygen.store.records import Bytes

_NEIGHBOURS = 3
_RESAMPLES = 10


def features_and_logits(
    model: Classifier, pixels: Bytes, backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """The features are what the last dense layer takes in, or the logits if there is none."""
    network, taken = backend.prepare(model), list[Tensor]()
    assert model.classes
    activations = count_activations(network, backend.images(pixels[:2]))
    batcher = Batcher(backend, None, activations=activations, rows=len(pixels))

    @torch.no_grad()
    def on_batch(batch: Bytes) -> Tensor:
        logits = network(backend.images(batch))
        return torch.cat([taken.pop().flatten(1) if taken else logits, logits], dim=1)

    dense = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0]))
        for layer in dense
    ]
    try:
        with measuring():
            both = batcher.collect(on_batch, pixels)
    finally:
        for hook in hooks:
            hook.remove()
    return both[:, : -model.classes.count].astype(np.float64), both[:, -model.classes.count :]


def frechet(first: np.ndarray, second: np.ndarray) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of rows."""
    a, b = ((each - each.mean(axis=0)) / np.sqrt(len(each) - 1) for each in (first, second))
    # With covariances AᵀA and BᵀB, the trace of their product's root is the nuclear norm of ABᵀ.
    cross = np.linalg.norm(np.linalg.qr(a).R @ np.linalg.qr(b).R.T, "nuc")
    shift = np.sum((first.mean(axis=0) - second.mean(axis=0)) ** 2)
    return max(0.0, float(shift + np.sum(a**2) + np.sum(b**2) - 2 * cross))


def covered(points: np.ndarray, by: np.ndarray) -> int:
    """The points as near to one of `by` as its third neighbour (Kynkäänniemi et al. 2019)."""
    queries, centres = torch.from_numpy(points), torch.from_numpy(by)
    rank = min(_NEIGHBOURS + 1, len(centres))
    radii = torch.cat(
        [torch.cdist(part, centres).kthvalue(rank).values for part in centres.split(1024)]
    )
    return sum(
        int((torch.cdist(part, centres) <= radii + 1e-6).any(1).sum())
        for part in queries.split(1024)
    )


def compare(real: np.ndarray, proxy: np.ndarray, seed: int) -> dict[str, Estimate]:
    """Half of the real rows stand in for the proxy to give each floor, at the same sample size."""
    size = min(len(real) // 2, len(proxy))
    real, others, proxy = real[:size], real[size : 2 * size], proxy[:size]
    resamples = np.random.default_rng(seed).integers(size, size=(_RESAMPLES, 2, size))
    error = float(np.std([frechet(real[mine], proxy[theirs]) for mine, theirs in resamples]))
    return {
        "feature_frechet": Estimate.with_error(
            frechet(real, proxy), error, size, frechet(real, others)
        ),
        "precision": Estimate.of_share(covered(proxy, real), size, covered(others, real) / size),
        "recall": Estimate.of_share(covered(real, proxy), size, covered(real, others) / size),
    }


class _ColourImages(torch.utils.data.Dataset[Tensor]):
    def __init__(self, pixels: Bytes) -> None:
        self._images = torch.from_numpy(pixels).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Tensor:
        return self._images[index]


def standard_fid(real: Bytes, proxy: Bytes, backend: Backend, weights: Path | None) -> float:
    try:
        import torch_fidelity
    except ImportError:
        raise Refused(
            "--fid needs torch-fidelity. Install proxygen with its `fid` extra."
        ) from None
    metrics: Any = torch_fidelity.calculate_metrics(
        input1=_ColourImages(real),
        input2=_ColourImages(proxy),
        fid=True,
        cuda=backend.device.type == "cuda",
        feature_extractor_weights_path=weights and str(weights),
        save_cpu_ram=True,  # no worker processes, which would run the caller's script again
        verbose=False,
    )
    return float(metrics["frechet_inception_distance"])
