"""Where a model runs, and the way there."""

import torch
from torch import Tensor

from fedsight.config import Device
from fedsight.errors import InputError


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
