"""Encoders that stay loaded, for a process that plays many sites for many rounds."""

from functools import lru_cache

import torch

from fedsight.config import Precision, Settings
from fedsight.models.deferred import load_deferred
from fedsight.models.encoder import Encoder
from fedsight.models.own_model import load_choice
from fedsight.site_file import EncoderChoice


def warm_encoder(
    choice: EncoderChoice, settings: Settings, device: torch.device, frozen: bool
) -> Encoder:
    """Return a shared encoder. Unless it is frozen, the caller must first set all its weights."""
    # The server of a fine-tuning run asks for a frozen one too, to read its weights.
    only_encodes = frozen and (settings.freeze_encoder or settings.method == "fedq")
    arguments = (choice, settings.image_size, settings.precision, settings.whole_image)
    return _load(*arguments, device, frozen, only_encodes)


@lru_cache(maxsize=8)
def _load(
    choice: EncoderChoice,
    image_size: int | None,
    precision: Precision,
    whole_image: bool,
    device: torch.device,
    frozen: bool,
    only_encodes: bool,
) -> Encoder:
    load = load_deferred if only_encodes else load_choice
    encoder = load(choice, image_size, precision, whole_image)
    return encoder.requires_grad_(not frozen).place_on(device)
