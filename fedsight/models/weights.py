"""Filling a network from a file of weights, wholly or not at all.

A load that passes over what does not fit leaves an encoder that runs and is wrong. So each of the
network's tensors must be filled, and each of the file's used, unless it belongs to a head.
"""

import argparse
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedsight.core.errors import InputError, listed

USE_A_FACTORY = "To use it anyway, build it in a factory of your own (docs/training.md)."

# Of several state dicts in a checkpoint that fit alike, the first of these is taken.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "teacher", "net")
# What NumPy's numbers and arrays are pickled as, before and since its version 2.
_NUMPY_NAMES = (
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
)
# DenseNet's "norm1" was "norm.1" while PyTorch allowed a dot in a layer's name.
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
# What follows an encoder: a classifier, or what served only in pretraining.
_HEAD = re.compile(
    r"(fc|heads?|head_\w+|\w+_head|\w*classif\w*|last_linear|logits|aux\w*|pooler"
    r"|decoder\w*|mask_token)(\.|$)",
    re.IGNORECASE,
)
# Whatever lies beside these in an image-text model is its text half.
_IMAGE_HALVES = ("visual.", "vision_model.")
_MOST_NAMES = 4
_NAME_THE_ARCHITECTURE = (
    "Name the architecture that they were trained in. If it is timm's and takes arguments, such "
    "as init_values, give those in a model file (docs/training.md)."
)

logger = logging.getLogger(__name__)


class WrongEncoderError(InputError):
    """The encoder could be made to run, but would not be the model that was asked for."""


def load_weights(network: nn.Module, path: Path, width: int | None = None, part: str = "") -> None:
    """Load a state dict, which may have a prefix such as "module." and a head to spare.

    With the `width` of the features, a linear classifier is known whatever its name.
    """
    found, wanted = _read(path), network.state_dict()
    if not wanted:
        raise InputError(f"The model has no tensors to load {path} into. Leave weights out.")
    found = {place: {k: own[k] for k in own if k.startswith(part)} for place, own in found.items()}
    fits = {place: _best_prefix(tensors, wanted) for place, tensors in found.items()}
    place = max(fits, key=lambda place: fits[place][1])
    stored, (prefix, fitting) = found[place], fits[place]
    own = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    # Files from before BatchNorm counted its batches lack the count, which nothing reads.
    missing = [key for key in wanted if key not in own and not key.endswith("num_batches_tracked")]
    misshapen = [key for key in wanted if key in own and own[key].shape != wanted[key].shape]
    # A buffer that the network works out for itself may still be in an older file.
    known = wanted.keys() | dict(network.named_buffers()).keys()
    unused = _beyond_the_head({key: own[key] for key in own if key not in known}, width)
    require_fit(f"The weights {path}", missing, unused, misshapen)
    network.load_state_dict(wanted | {key: own[key] for key in wanted if key in own})

    if place not in _USUAL_KEYS and sum(count == fitting for _, count in fits.values()) > 1:
        logger.warning('Warning: %s has several models that fit, and "%s" is used.', path, place)
    beside = _beyond_the_head({k: t for k, t in stored.items() if not k.startswith(prefix)}, width)
    if beside and not prefix.endswith(_IMAGE_HALVES):
        logger.warning(
            'Warning: the encoder is the part "%s" of %s. Its other parts are not used: %s.',
            *(prefix.rstrip("."), path, listed(beside, _MOST_NAMES)),
        )


def is_head(name: str) -> bool:
    """Tell by its name whether a tensor belongs to a head, which an encoder does without."""
    return bool(_HEAD.match(name))


def require_fit(
    subject: str,
    missing: Collection[str],
    unused: Collection[str],
    misshapen: Collection[str],
    hint: str = _NAME_THE_ARCHITECTURE,
) -> None:
    """Refuse weights that lack some tensors, have some to spare, or have some in other shapes."""
    faults = {
        "They lack": missing,
        "The model has no place for": unused,
        "The model has another shape for": misshapen,
    }
    if found := [
        f"{fault} {listed(names, _MOST_NAMES)}." for fault, names in faults.items() if names
    ]:
        raise WrongEncoderError(f"{subject} do not fit the model. {' '.join(found)} {hint}")


@contextmanager
def strictly(subject: str) -> Iterator[None]:
    """Hold to `require_fit` a library that builds and fills a network in one call.

    timm adapts a file's tensors to the architecture, which is worth keeping, but it then only
    logs those that do not fit.
    """
    reports: list[Any] = []

    def check(misshapen: Collection[str]) -> None:
        for report in reports[-1:]:
            unused = [name for name in report.unexpected_keys if not is_head(name)]
            require_fit(subject, report.missing_keys, unused, misshapen)

    with ExitStack() as hooks:

        def watch(parent: nn.Module, *_: object) -> None:
            hook = parent.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))
            hooks.enter_context(hook)

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        try:
            yield
        except RuntimeError as error:
            check(re.findall(r"size mismatch for (\S+):", str(error)))
            raise
    if not reports:
        raise WrongEncoderError(f"{subject} were not loaded. Give their file with --weights.")
    check(())


class _Unread:
    """Stands in for a score or the like beside the weights, so that none of its code is run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _read(path: Path) -> dict[str, dict[str, Tensor]]:
    """Return each state dict in a file, by its key."""
    cause = "it is not a plain state dict" if path.exists() else "it does not exist"
    refusal = InputError(
        f"Cannot read the weights {path}: {cause}. Save the model's state_dict() there, "
        "with safetensors or torch.save."
    )
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            # Many scripts store their options beside the weights. A Namespace runs no code.
            unread = ((_Unread, name) for name in _NUMPY_NAMES)
            with torch.serialization.safe_globals([argparse.Namespace, *unread]):
                stored = torch.load(path, map_location="cpu", weights_only=True)
        found = dict(_state_dicts(stored))
    except Exception as error:
        raise refusal from error
    if not found:
        raise refusal
    return {key: found[key] for key in (*_USUAL_KEYS, *found) if key in found}


def _state_dicts(
    stored: Mapping[Any, Any], place: str = ""
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    named = {key: value for key, value in stored.items() if isinstance(key, str)}
    tensors = {
        _OLD_DENSENET_NAME.sub(r"\1\2", key): value
        for key, value in named.items()
        if isinstance(value, Tensor)
    }
    if tensors:
        yield place, tensors
    for key, value in named.items():
        if isinstance(value, Mapping):
            yield from _state_dicts(value, f"{place}/{key}" if place else key)


def _best_prefix(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> tuple[str, int]:
    """Return the first prefix with the most wanted tensors in their shapes, and their number."""

    def fitting(prefix: str) -> int:
        found = (name for name in wanted if prefix + name in stored)
        return sum(stored[prefix + name].shape == wanted[name].shape for name in found)

    names = list(wanted)
    ends = (names[0], names[-1])
    prefixes = [key.removesuffix(end) for end in ends for key in stored if key.endswith(end)]
    best = max(dict.fromkeys([*prefixes, ""]), key=fitting)
    return best, fitting(best)


def _beyond_the_head(tensors: Mapping[str, Tensor], width: int | None) -> list[str]:
    """Return the names of spare tensors, but for a head's."""
    names = [name for name in tensors if not is_head(name)]
    matrices = [name for name in names if tensors[name].shape[1:] == (width,)]
    if len(matrices) == 1 and matrices[0].endswith(".weight"):
        layer = matrices[0].removesuffix("weight")
        return [name for name in names if name not in (f"{layer}weight", f"{layer}bias")]
    return names
