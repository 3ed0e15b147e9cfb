"""Encoders from timm."""

from pathlib import Path

import timm
from timm.data.config import resolve_model_data_config

from fedsight.errors import InputError, did_you_mean
from fedsight.models.encoder import Encoder
from fedsight.models.preprocessing import Preprocessing


def repository_of(name: str) -> str:
    """Return the hub repository of a timm model, such as "resnet18" or "resnet18.a1_in1k"."""
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        hint = did_you_mean(f"timm/{name}", (f"timm/{known}" for known in timm.list_pretrained()))
        raise InputError(
            f'timm has no pretrained model "{name}".{hint} `timm.list_pretrained()` names them all.'
        )
    return str(config.hf_hub_id)


def load(folder: Path, image_size: int | None) -> Encoder:
    """Load a model that timm saved."""
    return _create(f"local-dir:{folder}", image_size, pretrained=True)


def build_blank(name: str, image_size: int | None) -> Encoder:
    """Build a pretrained model's architecture and preprocessing, with random weights."""
    repository_of(name)  # Refuses a name that is not one of timm's own.
    return _create(name, image_size, pretrained=False)


def _create(source: str, image_size: int | None, pretrained: bool) -> Encoder:
    network = timm.create_model(source, pretrained=pretrained, num_classes=0)
    config = resolve_model_data_config(network)
    native_size = config["input_size"][-1]
    size_is_fixed = getattr(network, "pretrained_cfg", {}).get("fixed_input_size")
    if size_is_fixed and image_size not in (None, native_size):
        network = timm.create_model(source, pretrained, num_classes=0, img_size=image_size)
    preprocessing = Preprocessing(
        size=native_size,
        resize=int(native_size / config["crop_pct"]),
        squash=config["crop_mode"] == "squash",
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
    return Encoder(network, preprocessing.at_size(image_size))
