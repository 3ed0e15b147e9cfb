"""The file of the members' own heads. A simulation's has all of them, and a partner's its own."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy

from fedsight.arrays import Arrays
from fedsight.artifacts import layout
from fedsight.artifacts.formats import FORMAT_VERSION
from fedsight.artifacts.reading import read_tensors
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.names import composed


def to_bytes(heads: Mapping[str, Arrays]) -> bytes:
    """Return the file's content, in which a tensor is named SITE/TENSOR."""
    tensors = {f"{site}/{name}": head[name] for site, head in heads.items() for name in head}
    return safetensors.numpy.save(tensors, {"format_version": str(FORMAT_VERSION)})


def read_own_head(folder: Path, site: str) -> Arrays:
    """Return the head of a site that took part in a run."""
    if not (folder / layout.OWN_HEADS).exists():
        raise InputError(
            f"{folder} holds no site's own head. A simulation of ga or plain keeps them in "
            f"{layout.PRIVATE}/, and a partner site has its own in its copy of the run. "
            "Leave the site out to use the shared model."
        )
    heads: dict[str, Arrays] = {}
    for key, tensor in sorted(read_tensors(folder / layout.OWN_HEADS).items()):
        owner, _, name = key.rpartition("/")
        heads.setdefault(owner, {})[name] = tensor
    if composed(site) not in heads:
        raise InputError(
            f'{folder} has no head for the site "{site}", only for {listed(heads)}.'
            f"{did_you_mean(site, heads)} A site that took no part gets one from `fedsight adapt`."
        )
    return heads[composed(site)]
