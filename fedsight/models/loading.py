"""Loading the encoder that a run or a site chose, and downloading it if need be."""

import hashlib
import pkgutil
from dataclasses import replace
from pathlib import Path

import torch

from fedsight.config.site_file import EncoderOptions
from fedsight.core.errors import InputError, first_line
from fedsight.models.device import seeded
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.hub import (
    CONFIG,
    NAMING,
    OPEN_CLIP_CONFIG,
    confined_to,
    library_of,
    model_folder,
)
from fedsight.models.pretrained import from_open_clip, from_timm, from_torchvision, timm_repository
from fedsight.models.spec import EncoderSpec
from fedsight.models.transformers_models import from_transformers
from fedsight.models.weights import load_weights

_FACTORY_IMAGE_SIZE = 224


def load_encoder(spec: EncoderSpec, part: str = "") -> Encoder:
    """Return a new encoder, on the CPU and in eval mode.

    Of a file of weights, only the tensors whose names begin with `part` count.
    """
    choice = spec.choice
    size = choice.image_size or spec.image_size
    # Building a network draws random numbers, and no result may depend on when it is built.
    with torch.random.fork_rng(devices=[]):
        if choice.encoder:
            encoder = load_by_name(choice.encoder, size, choice.weights is not None, choice)
        else:
            _refuse_options(choice, "a factory", "arguments", "pooling")
            encoder = _from_factory(choice.factory or "", size or _FACTORY_IMAGE_SIZE)
    if choice.weights:
        load_weights(encoder.network, choice.weights, encoder.width, part)
    if choice.factory:
        _identify_own_code(encoder, choice.factory, spec.comparable)
    usual = encoder.preprocessing
    framing = usual.of_whole_image() if spec.whole_image else usual
    encoder.preprocessing = replace(
        framing,
        mean=choice.mean or usual.mean,
        std=choice.std or usual.std,
        scales=spec.scales,
        frames=spec.frames,
    )
    encoder.precision = spec.precision
    return encoder


def _identify_own_code(encoder: Encoder, factory: str, comparable: bool) -> None:
    """Note what the code computes, since it can change while its weights do not."""
    encoder.has_own_code = True
    encoder.code_id = factory + hashlib.sha256(encoder.probe().numpy().tobytes()).hexdigest()
    if comparable:
        # Features differ in their last bits from one CPU to another, so the layers stand for the
        # code in the fingerprint. The feature cache still goes by the features.
        layers = sorted({type(layer).__name__ for layer in encoder.network.modules()})
        encoder.config_id, encoder.code_id = encoder.code_id, " ".join(layers)


def load_by_name(
    name: str,
    image_size: int | None = None,
    blank: bool = False,
    options: EncoderOptions | None = None,
) -> Encoder:
    """Return a pretrained model with its own preprocessing.

    The name is `timm/NAME`, `torchvision/NAME`, a Hugging Face id, or the absolute path of a
    folder. If `blank`, the caller brings the weights, so none are fetched if `is_built_in(name)`.
    """
    try:
        return _build(name, image_size, blank, options or EncoderOptions())
    except InputError:
        raise
    except Exception as error:  # The libraries refuse a model with every kind of exception.
        if options and options.arguments:
            subject, hint = f'"{name}" with these arguments', "Compare them with its model card"
        elif image_size is None:
            subject, hint = f'"{name}"', "Choose another image model"
        else:
            subject, hint = f'"{name}" at {image_size} px', "Change --image-size or the model"
        raise InputError(f"Cannot use {subject}: {first_line(error)}. {hint}.") from error


def is_built_in(name: str) -> bool:
    """Tell whether an installed library knows a model's architecture and preprocessing."""
    return name.startswith(("timm/", "torchvision/"))


def source_of(name: str) -> str:
    """Return the hub repository or the folder that a model's name stands for."""
    if "/" not in name:
        raise InputError(f'The model name "{name}" lacks its source. {NAMING}')
    if name.startswith("timm/"):
        return timm_repository(name.removeprefix("timm/"))
    return name


def _build(name: str, image_size: int | None, blank: bool, options: EncoderOptions) -> Encoder:
    library, _, model = name.partition("/")
    if library == "torchvision":
        _refuse_options(options, "a torchvision model", "arguments", "pooling")
        encoder = from_torchvision(model, image_size, pretrained=not blank)
    elif library == "timm" and blank:
        timm_repository(model)  # Refuses a name that is not one of timm's own.
        encoder = from_timm(model, image_size, False, options)
    else:
        return _from_folder(name, image_size, options)
    encoder.config_id = name  # One file of weights can fit two architectures.
    return encoder


def _from_folder(name: str, image_size: int | None, options: EncoderOptions) -> Encoder:
    folder, config = model_folder(source_of(name)), CONFIG
    with confined_to(folder):
        match library_of(folder):
            case "open_clip":
                _refuse_options(options, "an open_clip model", "arguments", "pooling")
                encoder, config = from_open_clip(folder, image_size), OPEN_CLIP_CONFIG
            case "timm":
                encoder = from_timm(f"local-dir:{folder}", image_size, True, options)
            case "transformers":
                _refuse_options(options, "a transformers model", "arguments")
                encoder = from_transformers(folder, image_size, options.pooling)
    # The same weights give other features under, say, another pooling.
    encoder.config_id = hashlib.sha256((folder / config).read_bytes()).hexdigest()
    # The Hub's cache names a model's folder after its commit.
    encoder.revision = None if Path(name).is_absolute() else folder.name
    return encoder


def _refuse_options(options: EncoderOptions, kind: str, *keys: str) -> None:
    for key in keys:
        if key in options.options:
            raise InputError(f"The key {key} does not apply to {kind}. Remove it.")


def _from_factory(factory: str, size: int) -> Encoder:
    try:
        build = pkgutil.resolve_name(factory)
    except Exception as error:  # Importing runs the site's code, which may raise anything.
        raise InputError(
            f'Cannot import the factory "{factory}": {first_line(error)}. '
            "Install its package, or add its folder to PYTHONPATH."
        ) from error
    try:
        unnormalised = Preprocessing(size, size, False, "bicubic", (0.0,) * 3, (1.0,) * 3)
        with seeded(0):  # Any random weights are the same in each process.
            return Encoder(_on_the_cpu(build()), unnormalised)
    except Exception as error:
        raise InputError(
            f'Cannot use the factory "{factory}": {first_line(error)}. It must take no argument, '
            f"and return a torch module that maps (n, 3, {size}, {size}) pixels to (n, d) "
            "features, on whichever device it is moved to."
        ) from error


def _on_the_cpu(network: torch.nn.Module) -> torch.nn.Module:
    """Start where every encoder does, so that its fingerprint does not depend on a GPU."""
    for layer in network.modules():
        for name, value in list(vars(layer).items()):
            # `to` leaves a plain attribute behind. This kind of buffer is not stored or hashed.
            if isinstance(value, torch.Tensor) and not (value.is_cpu or value.requires_grad):
                delattr(layer, name)
                layer.register_buffer(name, value, persistent=False)
    return network.cpu()
