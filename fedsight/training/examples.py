"""Labelled inputs for a network: images when it is fine-tuned, features when it is a head."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from fedsight.config import Augmentation
from fedsight.core.arrays import Features
from fedsight.datasets.catalogue import ImageSet, Indices
from fedsight.datasets.images.decoding import file_state, with_frames
from fedsight.datasets.images.scales import among
from fedsight.models.device import Case, Reader, as_pixels, feed, to_device
from fedsight.models.encoder import Preprocessing
from fedsight.training.augmentation import (
    RESCALE_DETAIL,
    augment_batch,
    random_crop,
    side_for_cropping,
)

# A step trains on so many frames of each clip or volume, which bounds its memory.
_FRAMES_IN_A_STEP = 4


class DecodedImages:
    """Keeps the first images that fit, and takes no more.

    Rounds go through all the images in turn, so a cache that dropped its oldest would always have
    dropped the next one.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._kept: dict[Hashable, Case] = {}
        self._lock = threading.Lock()

    def get(self, path: Path, form: Hashable, decode: Callable[[], Case]) -> Case:
        """Return what `decode` makes of a file as it is now. `form` tells its ways apart."""
        key = (path, file_state(path), form)
        if (case := self._kept.get(key)) is None:
            case = decode()
            size = sum(4 * frame.width * frame.height for frame in case)
            with self._lock:
                if size <= self._room and key not in self._kept:
                    self._kept[key], self._room = case, self._room - size
        return case


_decoded = DecodedImages(max_bytes=2**29)


@dataclass(frozen=True)
class Examples:
    """Labels, and a way to bring the inputs at some batches of positions to a device.

    `load` is told whether they are to be trained on. If not, it may yield a batch in parts.
    """

    labels: Tensor
    load: Callable[[Sequence[Tensor], torch.device, bool], Iterator[Tensor]]

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def of_images(
        cls, images: ImageSet, preprocessing: Preprocessing, augment: Collection[Augmentation] = ()
    ) -> Self:
        """Decode the images a batch at a time, and change them anew each time."""
        if "rescale" in augment:
            preprocessing = preprocessing.at_size(RESCALE_DETAIL * preprocessing.size)

        def reader(position: int) -> Reader:
            seed = int(torch.randint(2**62, ())) if "crop" in augment else None
            return partial(_frames, images.paths[position], preprocessing, seed)

        def load(batches: Sequence[Tensor], device: torch.device, trains: bool) -> Iterator[Tensor]:
            def inputs(cases: Sequence[Case]) -> Tensor:
                pixels = augment_batch(as_pixels(chain(*cases), device), augment)
                frames = preprocessing.normalise(pixels)
                return frames.unflatten(0, (len(cases), -1)) if len(cases[0]) > 1 else frames

            for cases in feed((map(reader, batch.tolist()) for batch in batches), device):
                if (most := max(map(len, cases))) == 1:
                    yield inputs(cases)
                elif trains:
                    yield inputs([_some(case, min(most, _FRAMES_IN_A_STEP)) for case in cases])
                else:
                    yield from (inputs([case]) for case in cases)

        return cls(torch.from_numpy(images.labels), load)

    @classmethod
    def of_features(cls, features: Features, labels: Indices) -> Self:
        """Serve features that are already in memory."""
        rows = torch.from_numpy(features)
        return cls(
            torch.from_numpy(labels),
            lambda batches, device, _: (to_device(rows[batch], device) for batch in batches),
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
        yield from self._serve(order.tensor_split(-(-len(self) // size)), device, trains=shuffle)

    def draws(
        self, weights: Tensor, count: int, size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `count` batches, in which each example is as likely as its weight."""
        return self._serve(torch.multinomial(weights, count * size, True).split(size), device, True)

    def _serve(
        self, batches: Sequence[Tensor], device: torch.device, trains: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        labels = self.labels[torch.cat(list(batches))]
        for inputs in self.load(batches, device, trains):
            yield inputs, to_device(labels[: len(inputs)], device)
            labels = labels[len(inputs) :]


def _some(case: Case, count: int) -> Case:
    """Draw a frame from each of `count` equal parts of a case."""
    places = (torch.arange(count) * len(case) + torch.randint(len(case), (count,))) // count
    return [case[place] for place in places.tolist()]


def _frames(path: Path, preprocessing: Preprocessing, crop_seed: int | None) -> Case:
    form = (preprocessing, crop_seed is not None)
    case = _decoded.get(path, form, partial(_reduced, path, *form))
    if crop_seed is None:
        return case
    return [random_crop(frame, preprocessing.size, crop_seed) for frame in case]


def _reduced(path: Path, preprocessing: Preprocessing, for_cropping: bool) -> Case:
    if not for_cropping:
        return preprocessing.read(path)
    side, rescale = side_for_cropping(preprocessing.size), among(preprocessing.scales)
    reduce = partial(_no_larger_than, side)
    return with_frames(path, reduce, preprocessing.frames, math.ceil(side), rescale)


def _no_larger_than(side: float, image: Image.Image) -> Image.Image:
    scale = side / min(image.size)
    if scale >= 1:
        return image
    reduced = (round(image.width * scale), round(image.height * scale))
    return image.resize(reduced, Image.Resampling.BICUBIC)
