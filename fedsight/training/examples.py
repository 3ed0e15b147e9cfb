"""Labelled inputs for a network: images when it is fine-tuned, features when it is a head."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from fedsight.config import Augmentation
from fedsight.datasets.catalogue import ImageSet, Indices
from fedsight.datasets.images.decoding import file_state, with_image
from fedsight.datasets.images.scales import among
from fedsight.models.device import Reader, feed, to_device
from fedsight.models.encoder import Preprocessing
from fedsight.models.feature_cache import Features
from fedsight.training.augmentation import augment_batch, random_crop, side_for_cropping


class DecodedImages:
    """Keeps the first images that fit, and takes no more.

    Rounds go through all the images in turn, so a cache that dropped its oldest would always have
    dropped the next one.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._kept: dict[Hashable, Image.Image] = {}
        self._lock = threading.Lock()

    def get(self, path: Path, form: Hashable, decode: Callable[[], Image.Image]) -> Image.Image:
        """Return what `decode` makes of a file as it is now. `form` tells its ways apart."""
        key = (path, file_state(path), form)
        if (image := self._kept.get(key)) is None:
            image = decode()
            size = 4 * image.width * image.height
            with self._lock:
                if size <= self._room and key not in self._kept:
                    self._kept[key], self._room = image, self._room - size
        return image


_decoded = DecodedImages(max_bytes=2**29)


@dataclass(frozen=True)
class Examples:
    """Labels, and a way to bring the inputs at some batches of positions to a device."""

    labels: Tensor
    load: Callable[[Sequence[Tensor], torch.device], Iterator[Tensor]]

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def of_images(
        cls, images: ImageSet, preprocessing: Preprocessing, augment: Collection[Augmentation] = ()
    ) -> Self:
        """Decode the images a batch at a time, and change them anew each time."""

        def reader(position: int) -> Reader:
            seed = int(torch.randint(2**62, ())) if "crop" in augment else None
            return partial(_frame, images.paths[position], preprocessing, seed)

        def load(batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
            for pixels in feed((map(reader, batch.tolist()) for batch in batches), device):
                yield preprocessing.normalise(augment_batch(pixels, augment))

        return cls(torch.from_numpy(images.labels), load)

    @classmethod
    def of_features(cls, features: Features, labels: Indices) -> Self:
        """Serve features that are already in memory."""
        rows = torch.from_numpy(features)
        return cls(
            torch.from_numpy(labels),
            lambda batches, device: (to_device(rows[batch], device) for batch in batches),
        )

    def batches(
        self, size: int, device: torch.device, shuffle: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield every example once, in batches of inputs and labels that are as even as can be.

        A last batch of one or two would take a full-sized step on little evidence.
        """
        if len(self) == 0:
            return
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        yield from self._serve(order.tensor_split(-(-len(self) // size)), device)

    def draws(
        self, weights: Tensor, count: int, size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `count` batches, in which each example is as likely as its weight."""
        return self._serve(torch.multinomial(weights, count * size, True).split(size), device)

    def _serve(
        self, batches: Sequence[Tensor], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, positions in zip(self.load(batches, device), batches, strict=True):
            yield inputs, to_device(self.labels[positions], device)


def _frame(path: Path, preprocessing: Preprocessing, crop_seed: int | None) -> Image.Image:
    form = (preprocessing, crop_seed is not None)
    image = _decoded.get(path, form, partial(_reduced, path, *form))
    return image if crop_seed is None else random_crop(image, preprocessing.size, crop_seed)


def _reduced(path: Path, preprocessing: Preprocessing, for_cropping: bool) -> Image.Image:
    if not for_cropping:
        return preprocessing.read(path)
    side = side_for_cropping(preprocessing.size)
    return with_image(
        path, partial(_no_larger_than, side), math.ceil(side), among(preprocessing.scales)
    )


def _no_larger_than(side: float, image: Image.Image) -> Image.Image:
    scale = side / min(image.size)
    if scale >= 1:
        return image
    reduced = (round(image.width * scale), round(image.height * scale))
    return image.resize(reduced, Image.Resampling.BICUBIC)
