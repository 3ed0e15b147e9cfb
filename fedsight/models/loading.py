"""Encoders by name. Each library is imported only when one of its models is asked for."""

import hashlib
from pathlib import Path

from fedsight.config import Precision
from fedsight.errors import InputError, first_line
from fedsight.models import hub
from fedsight.models.encoder import Encoder


def load_encoder(
    name: str, image_size: int | None = None, precision: Precision = "fp32", blank: bool = False
) -> Encoder:
    """Return a pretrained encoder, on the CPU and in eval mode.

    Parameters
    ----------
    name
        `timm/NAME`, `torchvision/NAME`, a Hugging Face id, or the absolute path of a folder that
        timm or transformers saved.
    image_size
        Side of the input, if it is not the one that the model was trained at.
    precision
        The arithmetic of the forward pass. The weights stay float32.
    blank
        The caller brings all the weights, so none are fetched if `is_built_in(name)`.
    """
    try:
        encoder = _load(name, image_size, blank)
    except InputError:
        raise
    except Exception as error:  # Three libraries refuse a model with every kind of exception.
        if image_size is None:
            subject, mend = f'"{name}"', "Choose another image model"
        else:
            subject, mend = f'"{name}" at {image_size} px', "Change --image-size or the model"
        raise InputError(f"Cannot use {subject}: {first_line(error)}. {mend}.") from error
    encoder.precision = precision
    return encoder


def is_built_in(name: str) -> bool:
    """Tell whether an installed library knows a model's architecture and preprocessing."""
    return name.startswith(("timm/", "torchvision/"))


def _load(name: str, image_size: int | None, blank: bool) -> Encoder:
    library, _, model = name.partition("/")
    if library == "torchvision":
        from fedsight.models import from_torchvision

        encoder = from_torchvision.load(model, image_size, blank)
    elif library == "timm" and blank:
        from fedsight.models import from_timm

        encoder = from_timm.build_blank(model, image_size)
    else:
        return _load_folder(folder_of(source_of(name)), image_size)
    encoder.config_id = name  # One file of weights can fit two architectures.
    return encoder


def _load_folder(folder: Path, image_size: int | None) -> Encoder:
    if hub.saved_by_timm(folder):
        from fedsight.models.from_timm import load
    else:
        from fedsight.models.from_transformers import load

    encoder = load(folder, image_size)
    # The same weights give other features under, say, another pooling.
    encoder.config_id = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()
    return encoder


def source_of(name: str) -> str:
    """Return the hub repository or the folder that a model's name stands for."""
    if "/" not in name:
        raise InputError(f'The model name "{name}" lacks its source. {hub.NAMING}')
    if name.startswith("timm/"):
        from fedsight.models import from_timm

        return from_timm.repository_of(name.removeprefix("timm/"))
    return name


def folder_of(source: str) -> Path:
    """Return where a model's files are, downloading them if need be."""
    if not Path(source).is_absolute():
        return hub.model_folder(source)
    if not (Path(source) / "config.json").is_file():
        raise InputError(f"{source} is not a folder with a config.json. {hub.NAMING}")
    return Path(source)
