"""Where a model runs, in which arithmetic, and how batches of images get there."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedsight.config import Device, Precision
from fedsight.errors import InputError

AUTO_VARIABLE = "FEDSIGHT_AUTO_PRECISION"

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# NVIDIA's generations whose tensor cores first took each type: Ampere and Volta.
_FIRST_GENERATION = {"bf16": 8, "fp16": 7}
_BATCHES_AHEAD = 4

# It runs in another thread, so it must not draw from a generator that anything else uses.
Reader = Callable[[], Image.Image]


def choose_device(wanted: Device) -> torch.device:
    """Return the device for a `device` setting."""
    for kind, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        if wanted in ("auto", kind) and backend.is_available():
            return torch.device(kind)
    if wanted not in ("auto", "cpu"):
        raise InputError(
            f"--device is {wanted}, but PyTorch finds no {wanted.upper()} device. "
            "Use --device auto."
        )
    return torch.device("cpu")


def arithmetic(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the type to compute in. `auto` is a 16-bit one only where the hardware has it."""
    chosen: str = precision
    if precision == "auto":
        chosen = os.environ.get(AUTO_VARIABLE) or _by_speed(device)[0]
    if chosen not in _TYPES:
        raise InputError(f'{AUTO_VARIABLE} cannot be "{chosen}": choose among {", ".join(_TYPES)}.')
    if chosen == "fp16" and device.type == "mps":
        raise InputError("fp16 needs loss scaling, which MPS lacks. Use --precision fp32 or bf16.")
    return _TYPES[chosen]


def name_of_arithmetic(precision: Precision, device: torch.device) -> str:
    """Return what a setting comes to on a device, as fp32, bf16 or fp16."""
    return next(name for name, dtype in _TYPES.items() if dtype == arithmetic(precision, device))


def unless_emulated(precision: Precision, device: torch.device) -> Precision:
    """Return a stored run's precision, or fp32 if this device would have to emulate it.

    `auto` does not become fp16 here, in which a model that was trained otherwise may overflow.
    """
    if precision == "auto":
        return "fp32" if arithmetic(precision, device) == torch.float16 else precision
    return precision if precision in _by_speed(device) else "fp32"


def _by_speed(device: torch.device) -> list[str]:
    """Return the precisions that a device has in hardware, the best first."""
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return [*(name for name, first in _FIRST_GENERATION.items() if generation >= first), "fp32"]
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return ["bf16", "fp32"]
    return ["fp32"]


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
    return to_device(stacked, device).permute(0, 3, 1, 2) / 255


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the CPU. A plain `to` would first wait for all of CUDA's queued work."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
