"""Encoders by name. Each library is imported only when one of its models is asked for."""

import hashlib
import json
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from fedsight.config import Precision
from fedsight.errors import InputError, first_line
from fedsight.models.encoder import Encoder

NAMING = (
    "Name a model as timm/resnet18.a1_in1k, torchvision/resnet18, "
    "a Hugging Face id such as facebook/dinov2-small, or ./folder."
)
_CONFIG = "config.json"
_WEIGHTS_BY_PREFERENCE = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(repository: str) -> Path:
    """Return a folder with the model's configuration and weights, downloading them if need be.

    A model that is already cached is used without asking the hub, so that a run does not wait on
    a missing network, and its sites cannot end up with different revisions.
    """
    try:
        return _cached_folder(repository) or _download(repository)
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(_explain(repository, error)) from None


def _explain(repository: str, error: Exception) -> str:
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
        return f'The Hugging Face Hub offers no model "{repository}". {NAMING}'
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


def saved_by_timm(folder: Path) -> bool:
    """Tell timm's folders from those of transformers."""
    return "architecture" in json.loads((folder / _CONFIG).read_bytes())


def _cached_folder(repository: str) -> Path | None:
    """Return the cached model unless it lacks a file, as after a download by another program."""
    config = huggingface_hub.try_to_load_from_cache(repository, _CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_preprocessing = saved_by_timm(folder) or any(folder.glob("*processor_config.json"))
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
    if saved_by_timm(folder):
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
        raise InputError(f'The model name "{name}" lacks its source. {NAMING}')
    if name.startswith("timm/"):
        from fedsight.models import from_timm

        return from_timm.repository_of(name.removeprefix("timm/"))
    return name


def folder_of(source: str) -> Path:
    """Return where a model's files are, downloading them if need be."""
    if not Path(source).is_absolute():
        return model_folder(source)
    if not (Path(source) / "config.json").is_file():
        raise InputError(f"{source} is not a folder with a config.json. {NAMING}")
    return Path(source)
