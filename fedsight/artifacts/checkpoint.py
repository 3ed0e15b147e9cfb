"""All that the server needs to go on after a round, as one file."""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import ConfigDict

from fedsight.arrays import Arrays
from fedsight.artifacts import layout
from fedsight.artifacts.formats import RoundRecord, TrainedRound, Versioned
from fedsight.artifacts.resume_key import ResumeKey
from fedsight.errors import InputError

# Version 1 has no checksum.
_FORMAT_VERSION = 2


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
    models: dict[str, Arrays]

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        arrays = {
            f"{model}/{name}": np.asarray(array, order="C")  # safetensors assumes this order.
            for model, arrays in self.models.items()
            for name, array in arrays.items()
        }
        progress = self.progress.model_dump_json()
        metadata = {
            "format_version": str(_FORMAT_VERSION),
            "progress": progress,
            "sha256": _checksum(progress, arrays),
        }
        return safetensors.numpy.save(arrays, metadata)


def has_checkpoint(folder: Path) -> bool:
    """Tell whether a run folder holds a run that can be resumed."""
    return os.path.exists(folder / layout.DRAFT / layout.CHECKPOINT)  # noqa: PTH110 (never raises)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint file."""
    models: dict[str, Arrays] = defaultdict(dict)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        if (version := int(metadata["format_version"])) <= _FORMAT_VERSION:
            arrays = safetensors.numpy.load_file(path)
            has_checksum = version > 1 or "sha256" in metadata
            if has_checksum and metadata["sha256"] != _checksum(metadata["progress"], arrays):
                raise ValueError("wrong checksum")
            for key, array in arrays.items():
                model, _, name = key.partition("/")
                models[model][name] = array
            return Checkpoint(Progress.model_validate_json(metadata["progress"]), dict(models))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        raise InputError(
            f"{path} is damaged. Copy it again, or start anew with --overwrite and no --resume."
        ) from None
    raise InputError(f"{path} has a newer format than this fedsight reads. Upgrade fedsight.")


def _checksum(progress: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(progress.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
