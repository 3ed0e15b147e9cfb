"""Running out of memory, and giving it back. Importing this does not import torch."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedsight.core.errors import OutOfMemoryError, RunError

# Only CUDA's own allocator has an exception class. MPS, the CPU and CUDA's libraries use words.
_GPU_SIGNS = ("out of memory", "_alloc_failed")
_SIGNS = (*_GPU_SIGNS, "can't allocate memory", "not enough memory", "bad_alloc")
# The numbers of glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, and their bytes.
_MALLOC_OPTIONS = {-1: 2**30, -3: 2**25}


def keep_freed_memory() -> None:
    """Have the process keep the memory that it frees, where glibc would give it back at once.

    Each step of training frees its tensors, and getting their pages again takes a fifth of a step.
    """
    for option, size in _MALLOC_OPTIONS.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(option, size)


def is_out_of_gpu_memory(error: RuntimeError) -> bool:
    """Tell whether one of PyTorch's errors says that a GPU is full."""
    import torch

    has_a_sign = any(sign in str(error).lower() for sign in _GPU_SIGNS)
    return has_a_sign or isinstance(error, torch.OutOfMemoryError)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether the memory of a GPU or of the machine ran out, here or in the error's cause."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@contextmanager
def memory_guard() -> Iterator[None]:
    """Say what to lower if memory runs out, and afterwards hand a GPU's spare memory back."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, RunError):
            raise OutOfMemoryError(_advice()) from None
        raise
    finally:
        _release_device_memory()


def _advice() -> str:
    """Blame a model's settings only if a model can have been loaded."""
    if "torch" not in sys.modules:
        return (
            "Memory ran out before any model was loaded. Give fedsight more memory, or look for "
            "a very large file among its inputs."
        )
    return (
        "Memory ran out. Lower --image-size, or choose a smaller model. When fine-tuning, "
        "lower --batch-size, and in a simulation --sites-at-once."
    )


def _release_device_memory() -> None:
    """Empty PyTorch's pool, which other processes on the same GPU cannot draw from."""
    if (torch := sys.modules.get("torch")) is None:
        return
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
