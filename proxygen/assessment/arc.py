"""ARC (Sehwag et al. 2021): how robustly real and synthetic images can be told apart.

It is the area between ½ and A(ε), the held-out robust accuracy of the best discriminator at ε.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from proxygen.assessment.robustness import margins
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend
from proxygen.classifiers.frozen import for_inference
from proxygen.classifiers.loading import load_classifier
from proxygen.evaluation.intervals import Estimate
from proxygen.labelling.labellers import DISCRIMINATED
from proxygen.settings.common import Norm
from proxygen.settings.training import FitClassifier
from proxygen.sources.importer import convert
from proxygen.sources.source import WHOLE, Choices, Piece, Source, Split
from proxygen.store import files
from proxygen.store.dataset import Dataset
from proxygen.store.records import Bytes, Images, Shape
from proxygen.store.splits import RealData
from proxygen.training.classifier import set_up_classifier
from proxygen.training.loop import run_training

# Training radii, as shares of the Wasserstein distance. At half of it, none can beat chance.
_RADII = (0.015, 0.05, 0.15, 0.4)
DISCRIMINATORS = [f"discriminator-{number}" for number in range(len(_RADII))]
_RESAMPLES = 100


def arc(
    real: Bytes,
    proxy: Bytes,
    norm: Norm,
    distance: float,
    backend: Backend,
    *,
    out: Path,
    steps: int,
    seed: int,
) -> Estimate:
    """Train the discriminators into `out`. `distance` is the Wasserstein distance."""
    count = min(len(real), len(proxy))
    pairs = Images(
        np.stack([proxy[:count], real[:count]], 1).reshape(-1, *real.shape[1:]),
        np.arange(2 * count) % 2,
    )
    cut = 2 * (count * 2 // 3)
    held_out, found = pairs.select(slice(cut, None)), []
    recipe: dict[str, Any] = {"arch": "small", "batch_size": 64, "crop": 0, "flip": False}
    recipe |= {"steps": steps, "seed": seed, "device": str(backend.device)}
    with TemporaryDirectory() as scratch:
        dataset = _as_dataset(pairs.select(slice(cut)), Path(scratch))
        # Naming a test split keeps another from being held out.
        data = RealData(dataset, test_dataset=dataset)
        for name, share in zip(DISCRIMINATORS, _RADII, strict=True):
            settings = FitClassifier(data=scratch, out=out / name, **recipe)
            run_training(
                set_up_classifier(settings, data, Threat(norm, round(share * distance, 6)))
            )
            network = for_inference(load_classifier(out / name), backend)
            found.append(margins(network, held_out, norm, backend))

    # One row a discriminator, one column a pair of a synthetic and a real image.
    by_pair = np.stack(found).reshape(len(found), -1, 2).clip(max=distance)
    generator = np.random.default_rng(seed)
    resamples = generator.integers(by_pair.shape[1], size=(_RESAMPLES, by_pair.shape[1]))
    error = np.std([area(by_pair[:, rows]) for rows in resamples])
    return Estimate.with_error(area(by_pair), float(error), len(held_out.pixels))


def area(margins_by_discriminator: np.ndarray) -> float:
    """Accuracy at ε is the share of margins above ε, so each curve is a staircase."""
    rows = np.sort(margins_by_discriminator.reshape(len(margins_by_discriminator), -1))
    edges = np.union1d(rows, [0.0])
    broken = np.min([np.searchsorted(row, edges[:-1], side="right") for row in rows], axis=0)
    return float(np.maximum(0.5 - broken / rows.shape[1], 0) @ np.diff(edges))


def _as_dataset(images: Images, out: Path) -> Dataset:
    count, height, width, channels = images.pixels.shape
    shape, counts = Shape(channels, height, width), [count // 2] * 2
    split = Split(shape, DISCRIMINATED, counts, lambda _: iter([Piece(images)]))
    source = Source(lambda: files.sha256(images.pixels.tobytes()), lambda: {WHOLE: split})
    return Dataset.open(convert(source, Choices(), out).path)
