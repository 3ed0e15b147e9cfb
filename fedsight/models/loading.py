"""Loading the encoder that a run or a site chose.

`load_choice` takes a site's whole choice, with its own weights or code. `load_encoder` takes a
pretrained model's name, and downloads the model if need be.
"""

import hashlib
import json
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub import constants, errors

from fedsight.config import Precision
from fedsight.config.site_file import EncoderChoice, EncoderOptions, is_model_file
from fedsight.core.errors import InputError, first_line
from fedsight.datasets.images.scales import Scales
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


def load_choice(
    choice: EncoderChoice,
    image_size: int | None,
    precision: Precision,
    whole_image: bool = False,
    scales: Scales | None = None,
    part: str = "",
) -> Encoder:
    """Return the chosen encoder, on the CPU. The choice's image size overrides the run's.

    Of a file of weights, only the tensors whose names begin with `part` count.
    """
    size = choice.image_size or image_size
    if choice.encoder:
        encoder = load_encoder(
            choice.encoder, size, blank=choice.weights is not None, options=choice
        )
    else:
        _refuse_options(choice, "a factory", "arguments", "pooling")
        encoder = _from_factory(choice.factory or "", size or _FACTORY_IMAGE_SIZE)
    if choice.weights:
        load_weights(encoder.network, choice.weights, encoder.width, part)
    if choice.factory:
        encoder.has_own_code = True
        # The site's code can change while its weights do not, and cached features must not stay.
        encoder.code_id = (
            choice.factory + hashlib.sha256(encoder.probe().numpy().tobytes()).hexdigest()
        )
    usual = encoder.preprocessing
    encoder.preprocessing = replace(
        usual, mean=choice.mean or usual.mean, std=choice.std or usual.std, scales=scales
    )
    if whole_image:
        encoder.preprocessing = encoder.preprocessing.of_whole_image()
    encoder.precision = precision
    return encoder


def make_comparable(encoder: Encoder, choice: EncoderChoice) -> None:
    """Give a factory's encoder a fingerprint that all machines agree on, as `ga` and `plain` need.

    Its features differ in their last bits from one CPU to another, so its layers stand for its
    code. The feature cache still goes by the features.
    """
    if choice.factory:
        layers = sorted({type(layer).__name__ for layer in encoder.network.modules()})
        encoder.config_id, encoder.code_id = encoder.code_id, " ".join(layers)


def load_encoder(
    name: str,
    image_size: int | None = None,
    precision: Precision = "fp32",
    blank: bool = False,
    options: EncoderOptions | None = None,
) -> Encoder:
    """Return a pretrained encoder, on the CPU and in eval mode.

    Parameters
    ----------
    name
        `timm/NAME`, `torchvision/NAME`, a Hugging Face id, or the absolute path of a folder that
        timm, transformers or open_clip saved.
    image_size
        Side of the input, if it is not the one that the model was trained at.
    precision
        The arithmetic of the forward pass. The weights stay float32.
    blank
        The caller brings all the weights, so none are fetched if `is_built_in(name)`.
    options
        Its arguments and its pooling. `load_choice` applies the mean and the deviation.
    """
    try:
        encoder = _load(name, image_size, blank, options or EncoderOptions())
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
    encoder.precision = precision
    return encoder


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
