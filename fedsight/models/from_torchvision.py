"""Encoders from torchvision."""

import sys
from contextlib import redirect_stdout
from typing import Any
from urllib.error import URLError

import torchvision
from torch import nn

from fedsight.errors import InputError, did_you_mean
from fedsight.models.encoder import Encoder
from fedsight.models.preprocessing import Preprocessing


def load(name: str, image_size: int | None, blank: bool = False) -> Encoder:
    """Load a classification model, such as "resnet18" or "resnet50.IMAGENET1K_V1"."""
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
            options = _as_pretrained(architecture, weights) if blank else {"weights": weights}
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
