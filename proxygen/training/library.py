"""`proxygen.open_dataset` and `proxygen.batches`: a training's images, for a user's own loop."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, distributed

from proxygen.backend import Backend, choose_device
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.methods.natural import Natural
from proxygen.ranks import Ranks
from proxygen.settings.parsing import Given, as_reference
from proxygen.settings.training import Train
from proxygen.sources.loader import (
    as_real,
    cache_dataset,
    open_images,
    open_real,
    open_splits,
    training_split,
)
from proxygen.sources.source import WHOLE
from proxygen.store.ledger import Ledger
from proxygen.store.reader import Reader
from proxygen.store.splits import Subset
from proxygen.training.batches import Augmentation, BatchBuffers, Batches, Mixture
from proxygen.training.defaults import ROBUST_EPOCHS, with_classifier_defaults
from proxygen.training.partition import partition


class ImageDataset(torch.utils.data.Dataset[Any]):
    """Items are (image, label): float32 C×H×W in [0, 1], and -1 where there are no labels."""

    def __init__(
        self, images: Subset, ledger: Ledger, transform: Callable[[Tensor], Any] | None
    ) -> None:
        self._images, self.ledger, self.transform = images, ledger, transform
        self.classes = images.reader.classes and images.reader.classes.titles

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Any, int]]:
        """A DataLoader fetches a whole batch through this."""
        rows = np.array(indices, np.int64)
        if np.any((rows < -len(self)) | (rows >= len(self))):
            raise IndexError(f"The dataset has {len(self):,} images.")
        pixels, labels = self._images.read(rows % len(self))
        images = (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255).unbind()
        numbers = [-1] * len(images) if labels is None else labels.tolist()
        transformed = map(self.transform, images) if self.transform else images
        return list(zip(transformed, numbers, strict=True))


def open_dataset(
    path: object,
    split: Literal["train", "validation", "test"] | None = None,
    transform: Callable[[Tensor], Any] | None = None,
) -> ImageDataset:
    """A map-style torch dataset of anything that `import` reads.

    Args:
        path: A dataset's name, a path or a URL.
        split: The images that `train` would learn from, validate on or leave for testing.
            Default: all of the training split, or of data that has no splits.
        transform: Applied to each image, a float32 C×H×W tensor in [0, 1].
    """
    reference = _on_disk(path)
    if split not in (None, "train", "validation", "test"):
        raise Refused(f"`split` must be train, validation or test, not {split!r}.")
    own = open_splits(reference)
    if split is None or (split != "train" and split in own):
        dataset = own[split] if split else training_split(own, reference)
        like = own.get("train") or own.get(WHOLE)
        images = Subset.whole(Reader([dataset], like=like if dataset.classes else None))
    else:
        dataset = (data := as_real(own, reference)).dataset
        images = partition(data, None).train if split == "train" else getattr(data, split)
    return ImageDataset(images, Ledger.of(dataset.folder), transform)


def batches(
    real: object,
    synthetic: object | Sequence[object] = (),
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    start: int = 0,
    synthetic_fraction: float = 0.5,
    gamma: float | None = None,
    synthetic_shares: Literal["real", "pool"] = "real",
    crop: int | None = None,
    flip: bool | None = None,
    augment_synthetic: bool = True,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Iterator[Batch]:
    """The batches that `train` would take, with its defaults, and without held-out images.

    Each has augmented `images` in [0, 1] and `labels` on the device, real ones first.
    `batch.mean(losses)` is γ · (mean on real) + (1 − γ) · (mean on synthetic). In a process group,
    each rank gets its share of the rows. The other keywords are those of `train`.

    Args:
        steps: The number of the batch before which to stop. Default: never.
        start: The number of the first batch, to go on from a checkpoint.
    """
    sets = synthetic if isinstance(synthetic, list | tuple) else [synthetic]
    settings = Train.from_mapping(
        {"real": _on_disk(real), "synthetic": list(map(_on_disk, sets)), "out": "."}
        | {"batch_size": batch_size, "synthetic_fraction": synthetic_fraction, "gamma": gamma}
        | {"crop": crop, "flip": flip, "augment_synthetic": augment_synthetic, "seed": seed}
        | {"synthetic_shares": synthetic_shares}
    )
    data, pools = open_real(settings.real), list(map(open_images, settings.synthetic))
    settings = with_classifier_defaults(settings, data, Natural(), epochs=ROBUST_EPOCHS)
    assert settings.batch_size
    mixture = Mixture.of(settings.batch_size, settings.synthetic_fraction * bool(pools), gamma)
    images, augmentation = partition(data, None, pools), settings.build(Augmentation)
    by_real = settings.synthetic_shares == "real"
    source = Batches(images.train, images.synthetic, mixture, augmentation, settings.seed, by_real)
    active = distributed.is_available() and distributed.is_initialized()
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size()) if active else Ranks()
    buffers = BatchBuffers(source, Backend(choose_device(str(device) if device else None)), ranks)

    def stream() -> Iterator[Batch]:
        numbers = itertools.count(start) if steps is None else range(start, steps)
        with closing(source.stream(numbers, ranks)) as loaded:
            for each in loaded:
                buffers.fill(each)
                batch = buffers.batch()
                # The buffers are filled again, and the caller's network may call `view`.
                yield replace(
                    batch,
                    images=batch.images.clone(memory_format=torch.contiguous_format),
                    labels=batch.labels.clone(),
                    real_rows=batch.real_rows.clone(),
                )

    return stream()


def _on_disk(data: object) -> str:
    try:
        reference = as_reference(data)
    except ValueError:
        raise Refused(f"Give a name, a path or a Dataset, not {data!r:.200}.") from None
    return str(cache_dataset(reference.value)) if isinstance(reference, Given) else reference
