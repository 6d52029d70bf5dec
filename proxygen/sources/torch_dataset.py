"""A dataset for other people's training loops."""

import os
from typing import Any

import numpy as np
import torch

from proxygen.sources.loader import open_images
from proxygen.store.reader import Reader


class ImageDataset(torch.utils.data.Dataset[Any]):
    """Items are (image, label): float32 C×H×W in [0, 1], and -1 where there are no labels."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.classes = reader.classes and reader.classes.titles

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        """A DataLoader fetches a whole batch through this."""
        positions = np.array(indices, np.int64)
        if np.any((positions < -len(self)) | (positions >= len(self))):
            raise IndexError(f"The dataset has {len(self):,} images.")
        pixels, labels = self._reader.read(positions % len(self))
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
        numbers = [-1] * len(images) if labels is None else labels.tolist()
        return list(zip(images.unbind(), numbers, strict=True))


def open_dataset(path: str | os.PathLike[str]) -> ImageDataset:
    """A map-style torch dataset of anything that `import` reads; with splits, the training one."""
    return ImageDataset(Reader([open_images(os.fspath(path))]))
