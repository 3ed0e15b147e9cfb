"""Loading the encoder that a run or a site chose, and downloading it if need be."""

import hashlib
import json
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import constants, errors

from fedsight.config.site_file import EncoderOptions, is_model_file
from fedsight.core.errors import InputError, first_line
from fedsight.models.confinement import confined_to
from fedsight.models.device import seeded
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.pretrained import (
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    from_open_clip,
    from_timm,
    from_torchvision,
    timm_repository,
)
from fedsight.models.spec import EncoderSpec
from fedsight.models.transformers_models import from_transformers
from fedsight.models.weights import load_weights

_FACTORY_IMAGE_SIZE = 224
_NAMING = (
    "Name a model as timm/resnet18.a1_in1k, torchvision/resnet18, "
    "a Hugging Face id such as facebook/dinov2-small, or ./folder."
)
_CONFIG = "config.json"
_CONFIGS = (_CONFIG, OPEN_CLIP_CONFIG)
_WEIGHTS_BY_PREFERENCE = ("model*.safetensors", "pytorch_model*.bin")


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
        framing, mean=choice.mean or usual.mean, std=choice.std or usual.std, scales=spec.scales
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
        return _load(name, image_size, blank, options or EncoderOptions())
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
        raise InputError(f'The model name "{name}" lacks its source. {_NAMING}')
    if name.startswith("timm/"):
        return timm_repository(name.removeprefix("timm/"))
    return name


def folder_of(source: str) -> Path:
    """Return where a model's files are, downloading them if need be."""
    if not Path(source).is_absolute():
        return model_folder(source)
    if is_model_file(source):
        raise InputError(
            f"{source} is a model file, which only --model and --site-file take. Under fedq, put "
            "its lines in a site's site.toml."
        )
    if not any((Path(source) / name).is_file() for name in _CONFIGS):
        raise InputError(f"{source} is not a folder with a config.json. {_NAMING}")
    return Path(source)


def model_folder(repository: str, revision: str | None = None) -> Path:
    """Return a folder with the model's configuration and weights, downloading them if need be.

    A model that is already cached is used without asking the hub, so that a run does not wait on
    a missing network, and its sites cannot end up with different revisions.
    """
    try:
        return _cached_folder(repository, revision) or _download(repository, revision)
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(_explain_download(repository, error)) from None


def _load(name: str, image_size: int | None, blank: bool, options: EncoderOptions) -> Encoder:
    library, _, model = name.partition("/")
    if library == "torchvision":
        _refuse_options(options, "a torchvision model", "arguments", "pooling")
        encoder = from_torchvision(model, image_size, pretrained=not blank)
    elif library == "timm" and blank:
        timm_repository(model)  # Refuses a name that is not one of timm's own.
        encoder = from_timm(model, image_size, False, options)
    else:
        folder = folder_of(source_of(name))
        with confined_to(folder):
            encoder = _load_folder(folder, image_size, options)
        # The Hub's cache names a model's folder after its commit.
        encoder.revision = None if Path(name).is_absolute() else folder.name
        return encoder
    encoder.config_id = name  # One file of weights can fit two architectures.
    return encoder


def _load_folder(folder: Path, image_size: int | None, options: EncoderOptions) -> Encoder:
    config = folder / _CONFIG
    if _saved_by_open_clip(folder):
        _refuse_options(options, "an open_clip model", "arguments", "pooling")
        encoder, config = from_open_clip(folder, image_size), folder / OPEN_CLIP_CONFIG
    elif _saved_by_timm(folder):
        encoder = from_timm(f"local-dir:{folder}", image_size, True, options)
    else:
        _refuse_options(options, "a transformers model", "arguments")
        encoder = from_transformers(folder, image_size, options.pooling)
    # The same weights give other features under, say, another pooling.
    encoder.config_id = hashlib.sha256(config.read_bytes()).hexdigest()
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


def _cached_folder(repository: str, revision: str | None) -> Path | None:
    """Return the cached model unless it lacks a file, as after a download by another program."""
    for name in _CONFIGS:
        config = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(config, str) and _is_whole(folder := Path(config).parent):
            return folder
    return None


def _is_whole(folder: Path) -> bool:
    if _saved_by_open_clip(folder):
        return _has_weights(folder, OPEN_CLIP_WEIGHTS)
    has_preprocessing = _saved_by_timm(folder) or any(folder.glob("*processor_config.json"))
    return has_preprocessing and _has_weights(folder, _WEIGHTS_BY_PREFERENCE)


def _download(repository: str, revision: str | None) -> Path:
    # Asked for singly, because this fails at once and clearly for a model that does not exist.
    try:
        huggingface_hub.hf_hub_download(repository, _CONFIG, revision=revision)
    except errors.RemoteEntryNotFoundError:
        huggingface_hub.hf_hub_download(repository, OPEN_CLIP_CONFIG, revision=revision)
    for weights in (*_WEIGHTS_BY_PREFERENCE, *OPEN_CLIP_WEIGHTS):
        files = ["*.json", weights]
        folder = Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=files)
        )
        if _is_whole(folder) or _has_weights(folder, [weights]):
            return folder
    raise InputError(_no_model_in(repository))


def _no_model_in(repository: str) -> str:
    return (
        f'"{repository}" holds no model that timm, transformers or open_clip saved. If it has a '
        "checkpoint, download that, give it as --weights, and name its architecture as --model."
    )


def _explain_download(repository: str, error: Exception) -> str:
    # The hub's client reports some refusals as a failure to connect, with the refusal as cause.
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(answer, errors.GatedRepoError):
        return (
            f'The model "{repository}" is gated. Ask for access at https://huggingface.co/'
            f"{repository}. Once you have it, sign in on this machine with `hf auth login`, or "
            "set HF_TOKEN."
        )
    if isinstance(answer, errors.RemoteEntryNotFoundError):
        return _no_model_in(repository)
    if constants.HF_HUB_OFFLINE:
        return (
            f'The model "{repository}" is not on this machine, and HF_HUB_OFFLINE is set. '
            "Check its name, and unset the variable to download it."
        )
    if isinstance(answer, errors.RevisionNotFoundError):
        return f'The Hugging Face Hub no longer has that revision of "{repository}".'
    refused = isinstance(answer, errors.HfHubHTTPError) and answer.response.is_client_error
    if refused or isinstance(error, errors.HFValidationError):
        return f'The Hugging Face Hub offers no model "{repository}". {_NAMING}'
    return (
        f'Cannot download the model "{repository}": {first_line(answer or error)}. '
        "Check its name, the connection and the free space under HF_HOME."
    )


def _has_weights(folder: Path, patterns: Iterable[str]) -> bool:
    for pattern in patterns:
        names = [path.name for path in folder.glob(pattern)]
        shard = re.search(r"-of-(\d+)\.", names[0]) if names else None
        if len(names) >= (int(shard[1]) if shard else 1):
            return True
    return False


def _saved_by_open_clip(folder: Path) -> bool:
    """Tell open_clip's folders from the others. One that also holds another library's is that."""
    is_another = (folder / _CONFIG).is_file() and _has_weights(folder, _WEIGHTS_BY_PREFERENCE)
    return (folder / OPEN_CLIP_CONFIG).is_file() and not is_another


def _saved_by_timm(folder: Path) -> bool:
    """Tell timm's folders from those of transformers."""
    return "architecture" in json.loads((folder / _CONFIG).read_bytes())


def load_choice(*given: Any) -> Encoder:
    """TEMPORARY, until cli/ has landed."""
    return load_encoder(EncoderSpec(given[0], given[1], given[3], given[4]))
