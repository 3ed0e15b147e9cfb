"""Making an `Encoder` of a model from timm, torchvision or open_clip.

Each library takes seconds to import, so it is imported only when one of its models is asked for.
"""

import inspect
import json
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from torch import Tensor, nn

from fedsight.config.site_file import EncoderOptions, Pooling
from fedsight.core.errors import InputError, did_you_mean, require_extra
from fedsight.models.encoder import Encoder, Preprocessing, check_pooling, pool_tokens
from fedsight.models.hub import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS, tells_timm_what_to_load
from fedsight.models.weights import USE_A_FACTORY, WrongEncoderError, load_weights, strictly

# open_clip builds no image half alone. The model's own text half might need a download.
_SMALLEST_TEXT_HALF = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


def from_timm(
    source: str, image_size: int | None, pretrained: bool, options: EncoderOptions
) -> Encoder:
    """Build a model by its name or from "local-dir:FOLDER", with its own or random weights."""
    import timm
    from timm.data.config import resolve_model_data_config

    arguments = {name: _timm_argument(name, value) for name, value in options.arguments or ()}

    def build(**changes: Any) -> nn.Module:
        keywords: dict[str, Any] = {**arguments, **changes, "num_classes": 0}
        subject = f"The weights in {source.removeprefix('local-dir:')}"
        with strictly(subject) if pretrained else nullcontext():
            return timm.create_model(source, pretrained, **keywords)

    network = build()
    config = resolve_model_data_config(network)
    native_size = config["input_size"][-1]
    built_size = arguments.get("img_size", native_size)
    size_is_fixed = getattr(network, "pretrained_cfg", {}).get("fixed_input_size")
    if size_is_fixed and image_size not in (None, built_size):
        network = build(img_size=image_size)
    preprocessing = Preprocessing(
        size=native_size,
        resize=int(native_size / config["crop_pct"]),
        squash=config["crop_mode"] == "squash",
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    ).at_size(image_size or arguments.get("img_size"))

    check_pooling(options.pooling, getattr(network, "cls_token", None) is not None)
    encoder = Encoder(network, preprocessing, partial(_timm_features, pooling=options.pooling))
    if options.arguments or options.pooling:
        encoder.code_id = f"{options.arguments} {options.pooling}"
    return encoder


def _timm_argument(name: str, value: Any) -> Any:
    """Turn a layer's name, as a model card has it, into timm's or torch's class of that name."""
    import timm

    # A run folder stores the arguments, so none may make timm open a file or an address.
    if name in inspect.signature(timm.create_model).parameters or tells_timm_what_to_load(name):
        raise InputError(f"arguments describe the architecture, and {name} does not. Remove it.")
    for library in (timm.layers, nn) if name.endswith("_layer") else ():
        layer = getattr(library, str(value).rpartition(".")[2], None)
        kind = layer.func if isinstance(layer, partial) else layer  # As SwiGLUPacked is.
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            return layer
    return value


def _timm_features(network: Any, images: Tensor, pooling: Pooling | None) -> Tensor:
    if pooling:
        extra_tokens = getattr(network, "num_prefix_tokens", 0)
        return pool_tokens(network.forward_features(images), pooling, extra_tokens)
    features: Tensor = network(images)
    if features.ndim == 3:
        raise InputError(
            "This model gives a vector for each token, and does not say how to pool them. Set "
            'pooling in a model file, to "class", "mean" or "class+mean" (docs/training.md).'
        )
    return features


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


def from_open_clip(folder: Path, image_size: int | None) -> Encoder:
    """Load the image half of a model, whose features are those of `encode_image`."""
    require_extra("open-clip", "open_clip", "This model")
    import open_clip

    config = json.loads((folder / OPEN_CLIP_CONFIG).read_bytes())
    model, stated = config["model_cfg"], config.get("preprocess_cfg", {})
    vision = model["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    quick_gelu = model.get("quick_gelu", False)
    network = open_clip.CLIP(model["embed_dim"], vision, _SMALLEST_TEXT_HALF, quick_gelu).visual
    files = [file for pattern in OPEN_CLIP_WEIGHTS for file in sorted(folder.glob(pattern))]
    if not files:
        raise InputError(f"{folder} has no open_clip_model.safetensors. Copy the whole folder.")
    load_weights(network, files[0])

    size = int(torch.tensor(network.image_size).max())
    if image_size not in (None, size):
        raise InputError(f"This open_clip model takes only {size} px. Leave the image size out.")
    if (mode := stated.get("resize_mode", "shortest")) not in ("shortest", "squash"):
        raise WrongEncoderError(
            f'The model resizes images by "{mode}", which fedsight cannot repeat. {USE_A_FACTORY}'
        )
    preprocessing = Preprocessing(
        size=size,
        resize=size,
        squash=mode == "squash",
        interpolation="bilinear" if stated.get("interpolation") == "bilinear" else "bicubic",
        mean=tuple(stated.get("mean", open_clip.OPENAI_DATASET_MEAN)),
        std=tuple(stated.get("std", open_clip.OPENAI_DATASET_STD)),
    )
    encoder = Encoder(network, preprocessing)
    encoder.code_id = "quick_gelu" if quick_gelu else ""
    return encoder
