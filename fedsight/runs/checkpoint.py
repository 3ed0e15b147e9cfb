"""All that the server needs to go on after a round, as one file.

It is a safetensors file, but is written and read an array at a time, since it has every site's.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import ConfigDict

from fedsight.core.array_file import ArrayFile, Place, StoredArrays, bytes_of
from fedsight.core.errors import InputError
from fedsight.runs import migrations
from fedsight.runs.formats import RoundRecord, TrainedRound, Versioned
from fedsight.runs.resuming import ResumeKey

_FORMAT_VERSION = 2

# What safetensors calls each type, and the key and the length field of its header.
_TYPE_NAMES = (
    {np.dtype(bool): "BOOL"}
    | {
        np.dtype(code): f"{code[0].upper()}{8 * int(code[1])}"
        for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
    }
    | {np.dtype("c8"): "C64"}
)
_METADATA, _LENGTH_BYTES = "__metadata__", 8


class Progress(Versioned):
    """The checkpoint's figures. The fields' names are stored keys.

    `enlistments` has the partner sites' registrations. `latest` is the round whose model is not yet
    validated.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")  # A site's loss may be NaN.

    terms: ResumeKey
    enlistments: dict[str, dict[str, Any]]
    records: list[RoundRecord]
    latest: TrainedRound
    best_round: int | None
    best_reports: dict[str, dict[str, Any]]
    local_losses: dict[str, float]
    base_weights: dict[str, float]
    largest_upload: dict[str, int]
    total_upload: dict[str, int]
    missed: dict[str, list[str]]


@dataclass(frozen=True)
class Checkpoint:
    """The figures, and sets of arrays under names that have no slash."""

    progress: Progress
    models: Mapping[str, Mapping[str, NDArray[Any]]]

    def to_parts(self) -> Iterator[bytes | memoryview]:
        """Yield the file's content: the header, and then each array."""
        header: dict[str, Any] = {}
        end, progress = 0, self.progress.model_dump_json()
        digest = hashlib.sha256(progress.encode())
        for key, array in _in_order(self.models):
            start, end = end, end + array.nbytes
            dtype = _TYPE_NAMES[array.dtype]
            header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
            _add_to_checksum(digest, key, array)
        header[_METADATA] = {
            "format_version": str(_FORMAT_VERSION),
            "progress": progress,
            "sha256": digest.hexdigest(),
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
        for _, array in _in_order(self.models):
            yield bytes_of(array)


def read_checkpoint(path: Path) -> Checkpoint:
    """Check a checkpoint file, and return its content. The arrays are read when they are used."""
    try:
        with safetensors.safe_open(path, "numpy") as file:  # This checks the header.
            metadata = file.metadata()
        if (version := int(metadata["format_version"])) <= _FORMAT_VERSION:
            models = _models_in(path)
            if "sha256" in metadata or not migrations.may_lack_checksum(version):
                digest = hashlib.sha256(metadata["progress"].encode())
                for key, array in _in_order(models):
                    _add_to_checksum(digest, key, array)
                if metadata["sha256"] != digest.hexdigest():
                    raise ValueError("wrong checksum")
            return Checkpoint(Progress.model_validate_json(metadata["progress"]), models)
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        raise InputError(
            f"{path} is damaged. Copy it again, or start anew with --overwrite and no --resume."
        ) from None
    raise InputError(f"{path} has a newer format than this fedsight reads. Upgrade fedsight.")


def _models_in(path: Path) -> dict[str, StoredArrays]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start = file.tell()
    del header[_METADATA]
    types = {name: dtype for dtype, name in _TYPE_NAMES.items()}
    places: dict[str, dict[str, Place]] = defaultdict(dict)
    for key, entry in header.items():
        model, _, name = key.partition("/")
        offset = start + entry["data_offsets"][0]
        places[model][name] = Place(offset, types[entry["dtype"]], tuple(entry["shape"]))
    arrays = ArrayFile(path)
    return {model: StoredArrays(arrays, own) for model, own in places.items()}


def _in_order(
    models: Mapping[str, Mapping[str, NDArray[Any]]],
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the arrays with their keys in the file, in the order of the checksum."""
    keys = {f"{model}/{name}": (model, name) for model in models for name in models[model]}
    for key, (model, name) in sorted(keys.items()):
        yield key, np.asarray(models[model][name])


def _add_to_checksum(digest: "hashlib._Hash", key: str, array: NDArray[Any]) -> None:
    digest.update(f"{key} {array.dtype} {array.shape}".encode())
    digest.update(bytes_of(array))
