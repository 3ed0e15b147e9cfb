"""Where a model runs, in which arithmetic, and how batches of images get there."""

import logging
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import version
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedsight.config import Device, Precision
from fedsight.core.errors import InputError, first_line
from fedsight.models.memory import is_out_of_gpu_memory, is_out_of_memory

AUTO_VARIABLE = "FEDSIGHT_AUTO_PRECISION"

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# NVIDIA's generations whose tensor cores first took each type: Ampere and Volta.
_FIRST_GENERATION = {"bf16": 8, "fp16": 7}
_BATCHES_AHEAD = 4
# More would wait for Python's lock, so beyond this a task gets several cores.
_MOST_THREADS = 16
_WHEELS = "https://download.pytorch.org/whl"
_BUILDS = "https://pytorch.org/get-started/locally"

# The frames of a clip or a volume, or the one of a still image.
Case = Sequence[Image.Image]
# It runs in another thread, so it must not draw from a generator that anything else uses.
Reader = Callable[[], Case]
T = TypeVar("T")

logger = logging.getLogger(__name__)


def choose_device(wanted: Device) -> torch.device:
    """Return the device for a `device` setting. `auto` passes over a GPU that cannot compute."""
    if wanted in ("auto", "cuda") and torch.cuda.is_available():
        if not (fault := _cuda_fault()):
            return torch.device("cuda")
        if wanted == "cuda":
            raise InputError(f"--device is cuda, but {fault} To do without it, use --device cpu.")
        _warn_once(f"Warning: computing on the CPU, because {fault}")
    if wanted in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if wanted not in ("auto", "cpu"):
        raise InputError(
            f"--device is {wanted}, but PyTorch finds no {wanted.upper()} device. "
            f"{_what_cuda_needs() if wanted == 'cuda' else ''}Use --device auto to do without it."
        )
    return torch.device("cpu")


@cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


@cache
def _cuda_fault() -> str:
    """Return why a kernel fails and what to do, or "". `is_available` only counts the GPUs."""
    try:
        torch.ones(1, device="cuda").item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        if is_out_of_memory(error):  # That may pass, so it is not remembered.
            raise
        lacks_kernels = "no kernel image" in str(error)
        advice = _wheel_for_this_gpu() if lacks_kernels else _what_cuda_needs()
        cause = first_line(error)
        return f"PyTorch {torch.__version__} cannot use the GPU ({cause}). {advice}".rstrip()
    return ""


def _wheel_for_this_gpu() -> str:
    major, minor = torch.cuda.get_device_capability()
    found = f"It was not built for compute capability {major}.{minor}."
    # Recent versions list what each of their wheels was built for, the oldest CUDA first.
    for cuda, by_host in getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {}).items():
        built_for = (divmod(code, 10) for code in by_host.get(platform.machine(), ()))
        fits = any((major, 0) <= code <= (major, minor) for code in built_for)
        if fits and torch.version.cuda not in (cuda, None):
            tag = f"cu{cuda.replace('.', '')}"
            # With the tag, or pip would take the installed wheels for the ones that are wanted.
            pins = (f"{n}=={version(n).partition('+')[0]}+{tag}" for n in ("torch", "torchvision"))
            return f"{found} Run `pip install {' '.join(pins)} --index-url {_WHEELS}/{tag}`."
    return f"{found} Install a build that was, from {_BUILDS}."


def _what_cuda_needs() -> str:
    if torch.version.hip:
        return ""
    if not torch.version.cuda:
        return f"This PyTorch was built without CUDA, and {_BUILDS} has builds with it. "
    return (
        f"Check that nvidia-smi shows a free GPU and CUDA {torch.version.cuda} or newer. If its "
        f"CUDA is older, update the driver, or install a build for that CUDA from {_BUILDS}. "
    )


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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of any GPUs for a while."""
    gpus = range(0)
    if count := torch.cuda.device_count():
        # Nothing can draw on a GPU whose driver fails.
        with suppress(RuntimeError, torch.cuda.DeferredCudaCallError):
            torch.cuda.init()
            gpus = range(count)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Make fp32 mean fp32 for a while. By default, CUDA's convolutions keep 10 of its 23 bits."""
    return _tf32_off if device.type == "cuda" else nullcontext()


class _Tf32Off:
    """PyTorch's switch is the whole process's, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        # Reading it fails once a program has chosen with `fp32_precision`. That choice stands.
        with self._lock, suppress(RuntimeError):
            self._users += 1
            if torch.backends.cudnn.allow_tf32:
                torch.backends.cudnn.allow_tf32, self._was_on = False, True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._was_on and not self._users:
                torch.backends.cudnn.allow_tf32, self._was_on = True, False


_tf32_off = _Tf32Off()


class BatchLimit:
    """How many images a GPU takes at once: a whole batch, and half as many whenever it is full.

    The machine's own memory is left out, since a CPU's results must repeat bit for bit.
    """

    def __init__(self) -> None:
        self._most: int | None = None

    def fit(self, work: Callable[[int], T], count: int) -> T:
        """Return `work(size)`, which takes a batch of `count` in parts of that size."""
        while True:
            size = min(count, self._most or count)
            try:
                return work(size)
            except RuntimeError as error:
                if size <= 1 or not is_out_of_gpu_memory(error):
                    raise
            # The next try begins out here, where no traceback holds on to the last one's tensors.
            self._most = (size + 1) // 2
            _warn_once(f"Warning: the GPU is full, so batches go in parts of {self._most}.")

    def map(self, network: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Return the outputs of a network that takes each input by itself.

        They are a copy, since a transformer's may be a view that keeps all its tokens in memory.
        """
        return self.fit(lambda size: torch.cat(list(map(network, batch.split(size)))), len(batch))


def feed(batches: Iterable[Iterable[Reader]], device: torch.device) -> Iterator[list[Case]]:
    """Read cases in threads, and yield them a batch at a time.

    An accelerator's next batches are read while it works. A CPU's are not, because the readers
    would take cores from the network's threads, which wait for each other.
    """
    return read_in_threads(batches, 0 if device.type == "cpu" else _BATCHES_AHEAD)


def read_in_threads(batches: Iterable[Iterable[Reader]], ahead: int) -> Iterator[list[Case]]:
    """Yield each batch's images in order, once this many later batches have been begun."""
    begun: deque[list[Future[Case]]] = deque()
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


def map_on_each_core(work: Callable[[T], Tensor], tasks: Iterable[T]) -> Iterator[Tensor]:
    """Yield the results in order, with each task on one core, so that no core waits for another."""

    def take_a_share() -> None:
        torch.get_num_threads()  # A thread's first call takes over the whole process's number.
        torch.set_num_threads(cores // count)

    cores = torch.get_num_threads()
    count = min(cores, _MOST_THREADS)
    try:
        with ThreadPoolExecutor(count, initializer=take_a_share) as threads:
            yield from threads.map(work, tasks)
    finally:
        torch.set_num_threads(cores)  # Later threads begin with the number that was set last.


def as_pixels(frames: Iterable[Image.Image], device: torch.device) -> Tensor:
    """Return frames as one channels-last batch. They travel as bytes, a quarter of the size."""
    stacked = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))
    return to_device(stacked, device).permute(0, 3, 1, 2).float().div_(255)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the CPU. A plain `to` would first wait for all of CUDA's queued work."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
