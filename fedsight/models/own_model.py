"""An encoder that a site chose, built or trained itself."""

import hashlib
import pkgutil
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from fedsight.config import Precision
from fedsight.errors import InputError, first_line
from fedsight.models.encoder import Encoder
from fedsight.models.loading import load_encoder
from fedsight.models.preprocessing import Preprocessing
from fedsight.site_file import EncoderChoice

_FACTORY_IMAGE_SIZE = 224


def load_choice(
    choice: EncoderChoice, image_size: int | None, precision: Precision, whole_image: bool = False
) -> Encoder:
    """Return the chosen encoder. The choice's image size goes before the run's."""
    size = choice.image_size or image_size
    if choice.encoder:
        encoder = load_encoder(choice.encoder, size, blank=choice.weights is not None)
    else:
        encoder = _build(choice.factory or "", size or _FACTORY_IMAGE_SIZE)
    if choice.weights:
        _load_weights(encoder.network, choice.weights)
    if choice.factory:
        # The site's code can change while its weights do not, and cached features must not stay.
        encoder.code_id = (
            choice.factory + hashlib.sha256(encoder.probe().numpy().tobytes()).hexdigest()
        )
    if whole_image:
        encoder.preprocessing = encoder.preprocessing.of_whole_image()
    encoder.precision = precision
    return encoder


def _build(factory: str, size: int) -> Encoder:
    try:
        build = pkgutil.resolve_name(factory)
    except Exception as error:  # Importing runs the site's code, which may raise anything.
        raise InputError(
            f'Cannot import the factory "{factory}": {first_line(error)}. '
            "Install its package, or add its folder to PYTHONPATH."
        ) from error
    try:
        unnormalised = Preprocessing(size, size, False, "bicubic", (0.0,) * 3, (1.0,) * 3)
        return Encoder(build(), unnormalised)
    except Exception as error:
        raise InputError(
            f'Cannot use the factory "{factory}": {first_line(error)}. It must take no argument, '
            f"and return a torch module that maps (n, 3, {size}, {size}) pixels to (n, d) features."
        ) from error


def _load_weights(network: nn.Module, path: Path) -> None:
    """Load a state dict, which may have a prefix such as "module." and a classifier to spare."""
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            stored = stored.get("state_dict", stored)
    except Exception as error:
        cause = "it does not exist" if not path.exists() else "it is not a plain state dict"
        raise InputError(
            f"Cannot read the weights {path}: {cause}. Save the model's state_dict() there, "
            "with safetensors or torch.save."
        ) from error

    wanted = list(network.state_dict())
    if not wanted:
        raise InputError(f"The model has no tensors to load {path} into. Leave weights out.")
    for prefix in [key.removesuffix(wanted[0]) for key in stored if key.endswith(wanted[0])]:
        if all(prefix + name in stored for name in wanted):
            try:
                network.load_state_dict({name: stored[prefix + name] for name in wanted})
            except RuntimeError:
                continue
            return
    raise InputError(
        f'The weights {path} do not fit the model, whose tensors start with "{wanted[0]}". '
        "Name the architecture that they were trained in."
    )
