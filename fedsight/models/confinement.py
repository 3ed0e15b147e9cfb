"""Keeping a model's configuration from making a library fetch or run anything."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors

from fedsight.core.errors import InputError

_CONFIGS = ("config.json", "open_clip_config.json", "*processor_config.json")
_PEFT_CONFIG = "adapter_config.json"
# Any other, even flash_attention_2, may be taken from the Hub as a kernel.
_BUILT_IN = (None, "eager", "sdpa")
# The first makes transformers import other packages and kernels, and the second read another file.
_REFUSED_KEYS = ("quantization_config", "configuration_files")
# The tables that timm, transformers and open_clip pass on to `timm.create_model`.
_TIMM_TABLES = ("model_args", "backbone_kwargs", "timm_model_kwargs")
_HUB_KERNELS = "USE_HUB_KERNELS"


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
    for path in (path for pattern in _CONFIGS for path in sorted(folder.glob(pattern))):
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
