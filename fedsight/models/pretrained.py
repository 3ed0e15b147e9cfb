"""Making an `Encoder` of a model from timm, torchvision or transformers.

Each library takes seconds to import, so it is imported only when one of its models is asked for.
"""

import inspect
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from PIL import Image
from torch import Tensor, nn

from fedsight.errors import InputError, did_you_mean
from fedsight.models.encoder import Encoder, Preprocessing

_CONVNEXT_SQUASHES_FROM = 384


def from_timm(source: str, image_size: int | None, pretrained: bool) -> Encoder:
    """Build a model by its name or from "local-dir:FOLDER", with its own or random weights."""
    import timm
    from timm.data.config import resolve_model_data_config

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


def timm_repository(name: str) -> str:
    """Return the hub repository of a timm model, such as "resnet18" or "resnet18.a1_in1k"."""
    import timm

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


def from_torchvision(name: str, image_size: int | None, pretrained: bool) -> Encoder:
    """Load a classification model, such as "resnet18" or "resnet50.IMAGENET1K_V1"."""
    import torchvision

    architecture, _, tag = name.partition(".")
    known = torchvision.models.list_models(module=torchvision.models)
    if architecture not in known:
        hint = did_you_mean(f"torchvision/{architecture}", (f"torchvision/{n}" for n in known))
        raise InputError(
            f'torchvision has no classifier "{architecture}".{hint} '
            "`torchvision.models.list_models()` names them all."
        )
    choices = torchvision.models.get_model_weights(architecture).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise InputError(
            f'torchvision has no weights "{tag}" for {architecture}. '
            f"Choose one of: {', '.join(choices)}."
        )
    try:
        with redirect_stdout(sys.stderr):  # A download announces itself, and stdout may be CSV.
            options = {"weights": weights} if pretrained else _as_pretrained(architecture, weights)
            network = torchvision.models.get_model(architecture, **options)
    except URLError as error:
        raise InputError(
            f'Cannot download the weights of "torchvision/{name}": {error.reason}. '
            f"Check the connection, or put {weights.url} in $TORCH_HOME/hub/checkpoints."
        ) from None
    _remove_classifiers(network)

    transform = weights.transforms()
    preprocessing = Preprocessing(
        size=transform.crop_size[0],
        resize=transform.resize_size[0],
        squash=False,
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    return Encoder(network, preprocessing.at_size(image_size))


def _as_pretrained(architecture: str, weights: Any) -> dict[str, Any]:
    """Return the options that torchvision's builders would take from the pretrained weights."""
    if architecture in ("googlenet", "inception_v3"):
        return {"transform_input": True, "aux_logits": False, "init_weights": False}
    return {"image_size": weights.meta["min_size"][0]} if architecture.startswith("vit_") else {}


def _remove_classifiers(network: nn.Module) -> None:
    if getattr(network, "aux_logits", False):
        # Inception's side classifier would turn the training output into a tuple.
        network.aux_logits = network.AuxLogits = None  # type: ignore[assignment]
    layers = [
        name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    network.set_submodule(layers[-1], nn.Identity())


def from_transformers(folder: Path, image_size: int | None) -> Encoder:
    """Load a vision model, or the vision half of an image-text model. Runs none of its code."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    network, report = transformers.AutoModel.from_pretrained(
        folder, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    network = getattr(network, "vision_model", network)

    missing = sorted(report["missing_keys"])
    if any("pooler" in key for key in missing):
        # Classification checkpoints such as ViT's lack the pooler, which would be left random.
        network.pooler = None
    if absent := [key for key in missing if "pooler" not in key]:
        raise ValueError(f"its weights lack {absent[0]}")

    native = _read_preprocessing(processor)
    preprocessing = native.at_size(image_size)
    options = {}
    if preprocessing.size != native.size and _can_interpolate_positions(network):
        options["interpolate_pos_encoding"] = True
    return Encoder(network, preprocessing, partial(_extract, options=options))


def _can_interpolate_positions(network: nn.Module) -> bool:
    return "interpolate_pos_encoding" in inspect.signature(network.forward).parameters


def _extract(network: nn.Module, images: Tensor, options: dict[str, bool]) -> Tensor:
    output = network(pixel_values=images, **options)
    features: Tensor | None = getattr(output, "pooler_output", None)
    if features is None:
        hidden: Tensor = output.last_hidden_state
        features = hidden[:, 0] if hidden.ndim == 3 else hidden.mean(dim=(2, 3))
    return features.flatten(1)


def _read_preprocessing(processor: Any) -> Preprocessing:
    shortest_edge = processor.size.get("shortest_edge")
    size = resize = shortest_edge or processor.size["height"]
    squash = shortest_edge is None
    if getattr(processor, "crop_pct", None) and shortest_edge:
        squash = size >= _CONVNEXT_SQUASHES_FROM
        resize = size if squash else int(size / processor.crop_pct)
    elif getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"]
    return Preprocessing(
        size=size,
        resize=resize,
        squash=squash,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        mean=tuple(processor.image_mean) if processor.do_normalize else (0.0, 0.0, 0.0),
        std=tuple(processor.image_std) if processor.do_normalize else (1.0, 1.0, 1.0),
    )
