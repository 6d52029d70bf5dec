"""Training batches. Their images, order and augmentation follow from the seed and their number."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from proxygen.backend import Backend, to_images
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.noise import derive_seed
from proxygen.progress import log
from proxygen.ranks import Ranks
from proxygen.store.background import prefetched
from proxygen.store.records import Images, Integers
from proxygen.store.splits import Subset, shuffled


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

    def apply(self, images: Tensor, draws: Tensor, real_rows: Tensor) -> Tensor:
        """Pad with black, crop and mirror as one gather, by N×3×1 uniform draws."""
        (count, _, height, width), device = images.shape, images.device
        top, left = (draws[:, :2] * (2 * self.crop + 1)).long().clamp_max(2 * self.crop).unbind(1)
        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        if self.flip:
            columns = columns.where(draws[:, 2] < 0.5, columns.flip(1))
        padded = functional.pad(images, [self.crop] * 4).permute(0, 2, 3, 1)
        each = torch.arange(count, device=device)[:, None, None]
        moved = padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
        if self.augment_synthetic:
            return moved
        return moved.where(real_rows.view(-1, 1, 1, 1) >= 0, images)


def epoch_order(places: Integers, size: int, seed: int) -> Integers:
    """The rows at `places` of an endless sequence of passes, each in an order of its own."""
    epochs, within = np.divmod(places, size)
    rows = np.empty_like(places)
    for epoch in np.unique(epochs).tolist():
        chosen = epochs == epoch
        rows[chosen] = shuffled(within[chosen], size, key=derive_seed(seed, epoch))
    return rows


class ByRealShares:
    """A pool's rows in an endless order whose classes have the shares of the real images.

    A round has a place for each real image, and fills it with the pool's next image of that class.
    """

    def __init__(self, real: Subset, pool: Subset, seed: int) -> None:
        assert real.reader.classes
        self._seed, classes = seed, real.reader.classes
        members, labels = [], pool.labels()
        for label in range(classes.count):
            rows = np.flatnonzero(labels == label).astype(np.min_scalar_type(len(pool)))
            order = shuffled(np.arange(len(rows)), len(rows), key=derive_seed(seed, "class", label))
            members.append(rows[order])
        self._sizes = np.array([len(each) for each in members])
        self._rows = np.concatenate(members)

        wanted = np.bincount(real.labels(), minlength=classes.count)
        self._places = np.where(self._sizes, wanted, 0)
        if not self._places.any():
            raise Refused(
                "The synthetic images are all of classes that have no real training image. "
                "Give --synthetic-shares pool."
            )
        if absent := [classes.titles[each] for each in np.flatnonzero(self._places < wanted)]:
            log.warning(f"{len(absent):,} classes have no synthetic image, such as {absent[0]!r}.")

    def rows(self, places: Integers) -> Integers:
        ends = np.cumsum(self._places)
        within = epoch_order(places, int(ends[-1]), self._seed)
        labels = np.searchsorted(ends, within, side="right")
        taken = (places // ends[-1] + 1) * self._places[labels] + within - ends[labels]
        starts = np.cumsum(self._sizes) - self._sizes
        return self._rows[starts[labels] + taken % self._sizes[labels]].astype(np.int64)


class Loaded(NamedTuple):
    """A rank's rows of a batch, as they come from the disk."""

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
    real_shares: bool = False  # whether the synthetic part has the real images' class shares

    @cached_property
    def _synthetic_rows(self) -> Callable[[Integers], Integers]:
        assert self.synthetic
        seed = derive_seed(self.seed, "synthetic")
        if self.real_shares:
            return ByRealShares(self.real, self.synthetic, seed).rows
        return partial(epoch_order, size=len(self.synthetic), seed=seed)

    def check_all(self, ranks: Ranks) -> None:
        """Hash every shard, which the ranks share among them, and index the pool."""

        def add_up(values: Integers) -> None:
            ranks.add_up([torch.from_numpy(values)])

        if self.mixture.size < 2 * ranks.count:
            raise Refused(f"{ranks.count} ranks need a --batch-size of at least {2 * ranks.count}.")
        for subset in filter(None, [self.real, self.synthetic]):
            subset.reader.check_all(ranks.rows, add_up)
        if self.synthetic and self.mixture.synthetic:
            _ = self._synthetic_rows  # the pool's classes may be refused

    def stream(self, numbers: Iterable[int], ranks: Ranks) -> Generator[Loaded, None, None]:
        return prefetched(lambda number: self.load(number, ranks), numbers)

    def load(self, number: int, ranks: Ranks) -> Loaded:
        slots = np.arange(self.mixture.size)[ranks.rows]
        is_real = slots < self.mixture.real
        places = number * self.mixture.real + slots[is_real]
        rows = epoch_order(places, len(self.real), derive_seed(self.seed, "real"))
        images = self.real.read(rows)
        if self.synthetic and self.mixture.synthetic:
            places = number * self.mixture.synthetic + slots[~is_real] - self.mixture.real
            images = Images.join([images, self.synthetic.read(self._synthetic_rows(places))])
        return Loaded(number, images, np.pad(rows, (0, len(slots) - len(rows)), constant_values=-1))


class BatchBuffers:
    """The place on the device through which every batch passes, so that no address changes."""

    def __init__(self, batches: Batches, backend: Backend, ranks: Ranks) -> None:
        self._batches, self._backend = batches, backend
        weights = backend.tensor(batches.mixture.weights()[ranks.rows].copy())
        channels, height, width = batches.real.reader.shape
        self._pixels = weights.new_zeros(len(weights), height, width, channels, dtype=torch.uint8)
        labels, real_rows = (torch.zeros_like(weights, dtype=torch.long) for _ in range(2))
        self.generator = torch.Generator(backend.device)
        self._batch = Batch(
            self._pixels, labels, weights, real_rows, batches.mixture.size, self.generator, ranks
        )

    def fill(self, loaded: Loaded) -> None:
        self.generator.manual_seed(derive_seed(self._batches.seed, "batch", loaded.number))
        self._backend.upload(loaded.images.pixels, self._pixels)
        self._backend.upload(loaded.real_rows, self._batch.real_rows)
        if loaded.images.labels is not None:
            self._backend.upload(loaded.images.labels, self._batch.labels)

    def batch(self) -> Batch:
        """What was filled in last, augmented."""
        batch, augmentation = self._batch, self._batches.augmentation
        if not (augmentation.crop or augmentation.flip):
            return replace(batch, images=to_images(self._pixels))
        apply = self._backend.compile(Augmentation.apply)
        images = apply(augmentation, to_images(self._pixels), batch.uniform(3, 1), batch.real_rows)
        return replace(batch, images=images)
