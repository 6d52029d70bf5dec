"""Training batches. Their images, order and augmentation follow from the seed and their number."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from proxygen.backend import Backend
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.ranks import Ranks
from proxygen.store.background import prefetched
from proxygen.store.records import Images, Integers
from proxygen.store.shuffle import shuffled
from proxygen.store.splits import Subset


@dataclass(frozen=True)
class Mixture:
    """What each batch holds, over all ranks. Real images come first."""

    real: int
    synthetic: int = 0
    gamma: float = 1.0

    @classmethod
    def of(cls, size: int, synthetic_fraction: float, gamma: float | None) -> "Mixture":
        if synthetic_fraction == 0.5 and size % 2:
            raise Refused(f"A batch of {size} cannot be half synthetic. Make --batch-size even.")
        synthetic = round(size * synthetic_fraction)
        if 0 < synthetic_fraction < 1 and synthetic in (0, size):
            raise Refused(
                f"--synthetic-fraction {synthetic_fraction:g} leaves a batch of {size} with one "
                "kind of image only. Raise --batch-size."
            )
        real = size - synthetic
        return cls(
            real, synthetic, gamma if gamma is not None and real and synthetic else real / size
        )

    @property
    def size(self) -> int:
        return self.real + self.synthetic

    def weights(self) -> np.ndarray:
        shares = [self.gamma / max(self.real, 1), (1 - self.gamma) / max(self.synthetic, 1)]
        return np.repeat(np.array(shares, np.float32), [self.real, self.synthetic])


@dataclass(frozen=True)
class Augmentation:
    crop: int = 0
    flip: bool = False
    augment_synthetic: bool = True

    def apply(self, batch: Batch) -> Tensor:
        """Pad with black, crop and mirror, each image in its own way, as one gather."""
        if not (self.crop or self.flip):
            return batch.images
        count, _, height, width = batch.images.shape
        device, draws = batch.images.device, batch.uniform(3, 1)
        top, left = (draws[:, :2] * (2 * self.crop + 1)).long().clamp_max(2 * self.crop).unbind(1)
        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        if self.flip:
            columns = columns.where(draws[:, 2] < 0.5, columns.flip(1))
        padded = functional.pad(batch.images, [self.crop] * 4).permute(0, 2, 3, 1)
        each = torch.arange(count, device=device)[:, None, None]
        moved = padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
        if self.augment_synthetic:
            return moved
        return moved.where(batch.real_rows.view(-1, 1, 1, 1) >= 0, batch.images)


def epoch_order(places: Integers, size: int, seed: int) -> Integers:
    """The rows at `places` of an endless sequence of passes, each in an order of its own."""
    epochs, within = np.divmod(places, size)
    rows = np.empty_like(places)
    for epoch in np.unique(epochs).tolist():
        chosen = epochs == epoch
        rows[chosen] = shuffled(within[chosen], size, key=derive_seed(seed, epoch))
    return rows


class _Loaded(NamedTuple):
    number: int
    images: Images
    real_rows: Integers


@dataclass(frozen=True)
class Batches:
    real: Subset
    synthetic: Subset | None
    mixture: Mixture
    augmentation: Augmentation
    seed: int

    def check_all(self) -> None:
        for subset in filter(None, [self.real, self.synthetic]):
            subset.reader.check_all()

    def stream(
        self, numbers: Iterable[int], backend: Backend, ranks: Ranks
    ) -> Generator[Batch, None, None]:
        if self.mixture.size < 2 * ranks.count:
            raise Refused(f"{ranks.count} ranks need a --batch-size of at least {2 * ranks.count}.")
        weights = backend.tensor(self.mixture.weights()[ranks.rows].copy())
        generator = torch.Generator(backend.device)
        for loaded in prefetched(lambda number: self.load(number, ranks), numbers):
            generator.manual_seed(derive_seed(self.seed, "batch", loaded.number))
            pixels, labels = loaded.images
            batch = Batch(
                backend.images(pixels),
                backend.tensor(np.zeros(len(pixels), np.int64) if labels is None else labels),
                weights,
                backend.tensor(loaded.real_rows),
                self.mixture.size,
                generator,
                ranks,
            )
            yield replace(batch, images=self.augmentation.apply(batch))

    def load(self, number: int, ranks: Ranks) -> _Loaded:
        slots = np.arange(self.mixture.size)[ranks.rows]
        is_real = slots < self.mixture.real
        places = number * self.mixture.real + slots[is_real]
        rows = epoch_order(places, len(self.real), derive_seed(self.seed, "real"))
        images = self.real.read(rows)
        if self.synthetic and self.mixture.synthetic:
            places = number * self.mixture.synthetic + slots[~is_real] - self.mixture.real
            order = epoch_order(places, len(self.synthetic), derive_seed(self.seed, "synthetic"))
            images = Images.join([images, self.synthetic.read(order)])
        return _Loaded(
            number, images, np.pad(rows, (0, len(slots) - len(rows)), constant_values=-1)
        )
