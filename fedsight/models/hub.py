"""A model's files: finding or downloading them, and keeping them from fetching or running more."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub import constants, errors

from fedsight.config.site_file import is_model_file
from fedsight.core.errors import InputError, first_line

CONFIG, OPEN_CLIP_CONFIG = "config.json", "open_clip_config.json"
OPEN_CLIP_WEIGHTS = ("open_clip*.safetensors", "open_clip*.bin")
NAMING = (
    "Name a model as timm/resnet18.a1_in1k, torchvision/resnet18, "
    "a Hugging Face id such as facebook/dinov2-small, or ./folder."
)

_CONFIGS = (CONFIG, OPEN_CLIP_CONFIG)
_PROCESSOR_CONFIGS = "*processor_config.json"
_WEIGHTS_BY_PREFERENCE = ("model*.safetensors", "pytorch_model*.bin")
_PEFT_CONFIG = "adapter_config.json"
# Any other, even flash_attention_2, may be taken from the Hub as a kernel.
_BUILT_IN = (None, "eager", "sdpa")
# The first makes transformers import other packages and kernels, and the second read another file.
_REFUSED_KEYS = ("quantization_config", "configuration_files")
# The tables that timm, transformers and open_clip pass on to `timm.create_model`.
_TIMM_TABLES = ("model_args", "backbone_kwargs", "timm_model_kwargs")
_HUB_KERNELS = "USE_HUB_KERNELS"


def model_folder(source: str, revision: str | None = None) -> Path:
    """Return where the files of a Hub repository or of a folder are, downloading them if need be.

    A model that is already cached is used without asking the Hub, so that a run does not wait on
    a missing network, and its sites cannot end up with different revisions.
    """
    if not Path(source).is_absolute():
        try:
            return _cached_folder(source, revision) or _download(source, revision)
        except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
            raise InputError(_explain_download(source, error)) from None
    if is_model_file(source):
        raise InputError(
            f"{source} is a model file, which only --model and --site-file take. Under fedq, put "
            "its lines in a site's site.toml."
        )
    if not any((Path(source) / name).is_file() for name in _CONFIGS):
        raise InputError(f"{source} is not a folder with a config.json. {NAMING}")
    return Path(source)


def library_of(folder: Path) -> Literal["open_clip", "timm", "transformers"]:
    """Return which library saved a folder. If open_clip and another both did, it is the other."""
    is_another = (folder / CONFIG).is_file() and _has_weights(folder, _WEIGHTS_BY_PREFERENCE)
    if (folder / OPEN_CLIP_CONFIG).is_file() and not is_another:
        return "open_clip"
    is_timm = "architecture" in json.loads((folder / CONFIG).read_bytes())
    return "timm" if is_timm else "transformers"


def _cached_folder(repository: str, revision: str | None) -> Path | None:
    """Return the cached model unless it lacks a file, as after a download by another program."""
    for name in _CONFIGS:
        config = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(config, str) and _is_whole(folder := Path(config).parent):
            return folder
    return None


def _is_whole(folder: Path) -> bool:
    if (library := library_of(folder)) == "open_clip":
        return _has_weights(folder, OPEN_CLIP_WEIGHTS)
    has_preprocessing = library == "timm" or any(folder.glob(_PROCESSOR_CONFIGS))
    return has_preprocessing and _has_weights(folder, _WEIGHTS_BY_PREFERENCE)


def _download(repository: str, revision: str | None) -> Path:
    # Asked for singly, because this fails at once and clearly for a model that does not exist.
    try:
        huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision)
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
    if isinstance(answer, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f'The Hugging Face Hub offers no model "{repository}". {NAMING}'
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


@contextmanager
def confined_to(folder: Path) -> Iterator[None]:
    """Have a model built from its folder alone: its configuration is checked, and the Hub is off.

    Some families look up a backbone or a list of classes by a name in their configuration, each
    under a key of its own, so no list of keys would do.
    """
    _require_only_a_description(folder)
    was_offline, kernels = constants.HF_HUB_OFFLINE, os.environ.get(_HUB_KERNELS, "YES")
    constants.HF_HUB_OFFLINE, os.environ[_HUB_KERNELS] = True, "NO"
    try:
        yield
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        raise InputError(
            f"The configuration in {folder} asks for files from elsewhere, which fedsight never "
            "fetches. Save the whole model in that folder, or choose another."
        ) from None
    finally:
        constants.HF_HUB_OFFLINE, os.environ[_HUB_KERNELS] = was_offline, kernels


def tells_timm_what_to_load(argument: str) -> bool:
    """Tell the arguments of `timm.create_model` that name a file or an address."""
    return argument.startswith("pretrained") or argument in ("checkpoint_path", "cache_dir")


def _require_only_a_description(folder: Path) -> None:
    if (folder / _PEFT_CONFIG).exists():
        raise InputError(
            f"{folder} has an {_PEFT_CONFIG}, which can name another model and code to load. "
            "Merge the adapter into its model with peft, and save that in a new folder."
        )
    patterns = (*_CONFIGS, _PROCESSOR_CONFIGS)
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern))):
        for key in _unsafe_keys(json.loads(path.read_bytes())):
            raise InputError(
                f'{path} sets "{key}", which can make a library fetch files or run other code. '
                "Remove that key from a copy of the folder, or choose another model."
            )


def _unsafe_keys(value: Any, table: str = "") -> Iterator[str]:
    """Search at any depth, since the parts of a model have configurations of their own."""
    for item in value if isinstance(value, list) else ():
        yield from _unsafe_keys(item, table)
    for key, inner in value.items() if isinstance(value, dict) else ():
        if (
            ("_implementation" in key and isinstance(inner, str | dict) and inner not in _BUILT_IN)
            or (key in _REFUSED_KEYS and inner is not None)
            or (table in _TIMM_TABLES and tells_timm_what_to_load(key) and inner)
        ):
            yield key
        yield from _unsafe_keys(inner, key)
