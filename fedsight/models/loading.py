"""Loading the encoder that a run or a site chose.

`load_choice` takes a site's whole choice, with its own weights or code. `load_encoder` takes a
pretrained model's name, and downloads the model if need be.
"""

import hashlib
import json
import pkgutil
import re
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub import constants, errors
from torch import nn

from fedsight.config import Precision
from fedsight.errors import InputError, first_line
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.pretrained import (
    from_timm,
    from_torchvision,
    from_transformers,
    timm_repository,
)
from fedsight.site_file import EncoderChoice

_FACTORY_IMAGE_SIZE = 224
_NAMING = (
    "Name a model as timm/resnet18.a1_in1k, torchvision/resnet18, "
    "a Hugging Face id such as facebook/dinov2-small, or ./folder."
)
_CONFIG = "config.json"
_WEIGHTS_BY_PREFERENCE = ("model*.safetensors", "pytorch_model*.bin")


def load_choice(
    choice: EncoderChoice, image_size: int | None, precision: Precision, whole_image: bool = False
) -> Encoder:
    """Return the chosen encoder. The choice's image size overrides the run's."""
    size = choice.image_size or image_size
    if choice.encoder:
        encoder = load_encoder(choice.encoder, size, blank=choice.weights is not None)
    else:
        encoder = _from_factory(choice.factory or "", size or _FACTORY_IMAGE_SIZE)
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
    if not (Path(source) / _CONFIG).is_file():
        raise InputError(f"{source} is not a folder with a config.json. {_NAMING}")
    return Path(source)


def model_folder(repository: str) -> Path:
    """Return a folder with the model's configuration and weights, downloading them if need be.

    A model that is already cached is used without asking the hub, so that a run does not wait on
    a missing network, and its sites cannot end up with different revisions.
    """
    try:
        return _cached_folder(repository) or _download(repository)
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(_explain_download(repository, error)) from None


def _load(name: str, image_size: int | None, blank: bool) -> Encoder:
    library, _, model = name.partition("/")
    if library == "torchvision":
        encoder = from_torchvision(model, image_size, pretrained=not blank)
    elif library == "timm" and blank:
        timm_repository(model)  # Refuses a name that is not one of timm's own.
        encoder = from_timm(model, image_size, pretrained=False)
    else:
        return _load_folder(folder_of(source_of(name)), image_size)
    encoder.config_id = name  # One file of weights can fit two architectures.
    return encoder


def _load_folder(folder: Path, image_size: int | None) -> Encoder:
    if _saved_by_timm(folder):
        encoder = from_timm(f"local-dir:{folder}", image_size, pretrained=True)
    else:
        encoder = from_transformers(folder, image_size)
    # The same weights give other features under, say, another pooling.
    encoder.config_id = hashlib.sha256((folder / _CONFIG).read_bytes()).hexdigest()
    return encoder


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


def _cached_folder(repository: str) -> Path | None:
    """Return the cached model unless it lacks a file, as after a download by another program."""
    config = huggingface_hub.try_to_load_from_cache(repository, _CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_preprocessing = _saved_by_timm(folder) or any(folder.glob("*processor_config.json"))
    return folder if has_preprocessing and _has_weights(folder) else None


def _download(repository: str) -> Path:
    # Asked for singly, because this fails at once and clearly for a model that does not exist.
    huggingface_hub.hf_hub_download(repository, _CONFIG)
    for weights in _WEIGHTS_BY_PREFERENCE:
        files = ["*.json", weights]
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=files))
        if _has_weights(folder):
            break
    return folder


def _explain_download(repository: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f'The model "{repository}" is gated. Accept its terms on huggingface.co, '
            "then sign in with `hf auth login`."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f'The model "{repository}" is not on this machine, and HF_HUB_OFFLINE is set. '
            "Check its name, and unset the variable to download it."
        )
    # The hub's client reports some refusals as a failure to connect, with the refusal as cause.
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    refused = isinstance(answer, errors.HfHubHTTPError) and answer.response.is_client_error
    if refused or isinstance(error, errors.HFValidationError):
        return f'The Hugging Face Hub offers no model "{repository}". {_NAMING}'
    return (
        f'Cannot download the model "{repository}": {first_line(answer or error)}. '
        "Check its name, the connection and the free space under HF_HOME."
    )


def _has_weights(folder: Path) -> bool:
    for pattern in _WEIGHTS_BY_PREFERENCE:
        names = [path.name for path in folder.glob(pattern)]
        shard = re.search(r"-of-(\d+)\.", names[0]) if names else None
        if len(names) >= (int(shard[1]) if shard else 1):
            return True
    return False


def _saved_by_timm(folder: Path) -> bool:
    """Tell timm's folders from those of transformers."""
    return "architecture" in json.loads((folder / _CONFIG).read_bytes())
