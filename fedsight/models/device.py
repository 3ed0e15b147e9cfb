"""Where a model runs, and in which arithmetic."""

import os

import torch
from torch import Tensor

from fedsight.config import Device, Precision
from fedsight.errors import InputError

AUTO_VARIABLE = "FEDSIGHT_AUTO_PRECISION"

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# NVIDIA's generations whose tensor cores first took each type: Ampere and Volta.
_FIRST_GENERATION = {"bf16": 8, "fp16": 7}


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


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the CPU. A plain `to` would first wait for all of CUDA's queued work."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
