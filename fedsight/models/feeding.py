"""Getting batches of images to a device, so that it does not wait for them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedsight.models.device import send

# It runs in another thread, so it must not draw from a generator that anything else uses.
Reader = Callable[[], Image.Image]

_BATCHES_AHEAD = 4


def feed(batches: Iterable[Iterable[Reader]], device: torch.device) -> Iterator[Tensor]:
    """Read frames of one size in threads, and yield (n, 3, h, w) pixels between 0 and 1.

    An accelerator's next batches are read while it works. A CPU's are not, because the readers
    would take cores from the network's threads, which wait for each other.
    """
    ahead = 0 if device.type == "cpu" else _BATCHES_AHEAD
    for frames in read_in_threads(batches, ahead):
        yield as_pixels(frames, device)


def read_in_threads(batches: Iterable[Iterable[Reader]], ahead: int) -> Iterator[list[Image.Image]]:
    """Yield each batch's images in order, once this many later batches have been begun."""
    begun: deque[list[Future[Image.Image]]] = deque()
    threads = ThreadPoolExecutor(torch.get_num_threads())
    try:
        for batch in batches:
            begun.append([threads.submit(read) for read in batch])
            if len(begun) > ahead:
                yield [image.result() for image in begun.popleft()]
        while begun:
            yield [image.result() for image in begun.popleft()]
    finally:
        threads.shutdown(cancel_futures=True)


def as_pixels(frames: Iterable[Image.Image], device: torch.device) -> Tensor:
    """Return frames as one channels-last batch. They travel as bytes, a quarter of the size."""
    stacked = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))
    return send(stacked, device).permute(0, 3, 1, 2) / 255
