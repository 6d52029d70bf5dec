"""Each image's distance to a mistake, and its mean, split as in Sehwag et al. 2021:

on real images = empirical + generalisation penalty + distribution-shift penalty.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from proxygen.attacks.pgd import ascend, wrong_class_odds
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend, Network, measuring
from proxygen.batching import WITH_GRADIENTS, Batcher, count_activations
from proxygen.classifiers.classifier import Classifier
from proxygen.classifiers.frozen import for_inference
from proxygen.evaluation.intervals import Estimate
from proxygen.noise import ImageNoise
from proxygen.progress import log
from proxygen.settings.common import Norm
from proxygen.sources.loader import open_images
from proxygen.store.dataset import Dataset
from proxygen.store.folder import Folder
from proxygen.store.inputs import follow, is_present, synthetic_as_started
from proxygen.store.reader import Reader
from proxygen.store.records import Images, Integers
from proxygen.store.splits import RealData, Subset, copies

_MAX_IMAGES = 500
_STEPS = 15
# Bisecting the logarithm this often, over this range, finds a radius to within 1%.
_ROUNDS, _RANGE = 10, 1e-4


def margins(network: Network, images: Images, norm: Norm, backend: Backend) -> np.ndarray:
    """Upper bounds, by PGD and bisection of each image's radius.

    They are 0 for an image that is wrong already, and the largest if it never is.
    """
    pixels, labels = images
    assert labels is not None
    unit = Threat(norm, 1.0)

    @torch.no_grad()
    def on_batch(rows: Integers) -> Tensor:
        clean, truth = backend.images(pixels[rows]), backend.tensor(labels[rows])
        noise = ImageNoise(0, backend.tensor(rows))
        broken = unit.size(torch.maximum(clean, 1 - clean)).flatten()
        safe, found = broken * _RANGE, None
        for _ in range(_ROUNDS):
            radii = (safe * broken).sqrt()
            threat = unit.stretched(radii)
            start = threat.start(clean, noise) if found is None else threat.project(found, clean)
            found = ascend(network, clean, start, wrong_class_odds(truth), threat, _STEPS)
            wrong = network(found).argmax(dim=1) != truth
            safe, broken = safe.where(wrong, radii), radii.where(wrong, broken)
        return broken * (network(clean).argmax(dim=1) == truth)

    activations = WITH_GRADIENTS * count_activations(network, backend.images(pixels[:2]))
    batcher = Batcher(backend, None, activations=activations, rows=len(pixels))
    with measuring():
        return batcher.collect(on_batch, np.arange(len(pixels)))


def decompose(
    model: Classifier, proxy: Images, real: RealData, norm: Norm, backend: Backend
) -> dict[str, Estimate]:
    """The terms that can be measured. `model`'s classes are in `real`'s order."""
    network = for_inference(model, backend)

    def robustness(images: Images) -> Estimate:
        found = margins(network, images.select(slice(_MAX_IMAGES)), norm, backend)
        return Estimate.of_mean(found.tolist())

    on_real = robustness(real.validation.first(_MAX_IMAGES))
    terms = {"average_robustness": on_real}
    seen = _trained_on(model.name, real.dataset)
    if seen:
        terms["empirical_robustness"] = robustness(seen.drawn(_MAX_IMAGES, key=0))
        proxy = proxy.select(np.setdiff1d(np.arange(len(proxy.pixels)), copies([proxy], seen)))
    if not len(proxy.pixels):
        log.warning(
            "The model was trained on all these images. The penalties need others of their kind."
        )
        return terms
    on_unseen = robustness(proxy)
    if seen:
        terms["generalisation_penalty"] = on_unseen.minus(terms["empirical_robustness"])
    return terms | {"distribution_shift_penalty": on_real.minus(on_unseen)}


def _trained_on(model: str, like: Dataset) -> Subset | None:
    """The synthetic images that a model was trained on, if they are still there."""
    folder = Folder.find(Path(model))
    if not folder or not folder.facts.get("synthetic"):
        return None
    references = [follow(folder.path, recorded) for recorded in folder.facts["synthetic"]]
    datasets = []
    for reference, dataset, digest in zip(
        references,
        synthetic_as_started(folder, references),
        folder.fingerprint["synthetic"],
        strict=True,
    ):
        if dataset is None and is_present(reference):
            dataset = open_images(reference)
        if dataset is None or dataset.digest != digest:
            log.warning(f"{reference} is gone or changed, so all images count as new to the model.")
            return None
        datasets.append(dataset)
    return Subset.whole(Reader(datasets, like=like))
