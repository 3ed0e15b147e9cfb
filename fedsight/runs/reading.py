"""Reading the files of a finished run."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import spelled_as
from fedsight.evaluation.figures import OperatingPoint
from fedsight.runs import layout, migrations
from fedsight.runs.formats import (
    FORMAT_VERSION,
    Evaluation,
    ModelInfo,
    QuotientInfo,
    RoundRecord,
    RunResult,
    SavedModel,
    StoredSettings,
    TrainedInfo,
)
from fedsight.runs.sharing import is_hidden, with_places

_Document = TypeVar("_Document")


def read_result(folder: Path) -> RunResult:
    """Return result.json."""
    return _read_json(folder, layout.RESULT, TypeAdapter(RunResult))


def read_origin(folder: Path) -> RunResult:
    """Return the result of a model's run or, with only the model at hand, the little it tells."""
    if (folder / layout.RESULT).is_file():
        return read_result(folder)
    info, method = read_info(folder), read_stored_settings(folder)["method"]
    findings = {name: OperatingPoint(positive=name) for name in info.classes}
    return RunResult(
        method=method,
        classes=info.classes,
        sites=[],
        cautions=[],
        accuracy=None,
        findings=findings if info.task.has_findings else None,
        bytes_per_site=0,
        per_site={},
    )


def read_info(folder: Path) -> ModelInfo:
    """Return the model's description."""
    if not (folder / layout.MODEL_INFO).is_file() and read_result(folder).made_by == "evaluate":
        raise InputError(f"{folder} holds scores, and no model. Name the run that was evaluated.")
    info: ModelInfo = _read_json(folder, layout.MODEL_INFO, TypeAdapter(ModelInfo))
    return with_places(info, find_private(folder))


def read_model(folder: Path) -> SavedModel:
    """Return the model's two files."""
    info, path = read_info(folder), folder / layout.MODEL
    tensors = read_tensors(path)
    with path.open("rb") as file:
        if info.checksum not in (None, hashlib.file_digest(file, "sha256").hexdigest()):
            raise InputError(
                f"{path} is damaged, or is another run's: it does not have the checksum that is in "
                f"{layout.MODEL_INFO}. Copy both files again."
            )
    source, prefix = pretrained_weights(folder, info)
    start = tensors if source == path else read_tensors(source) if source else {}
    pretrained = {n.removeprefix(prefix): start[n] for n in start if n.startswith(prefix)}
    return SavedModel(info, without_pretrained(tensors), pretrained)


def without_pretrained(tensors: Arrays) -> Arrays:
    """Return the tensors of model.safetensors that the run made."""
    return {name: tensors[name] for name in tensors if not name.startswith(layout.PRETRAINED)}


def pretrained_weights(folder: Path, info: ModelInfo) -> tuple[Path | None, str]:
    """Return the file with the weights that the run started from, if any, and their prefix."""
    if isinstance(info, TrainedInfo) and info.brings_weights:
        return folder / layout.MODEL, layout.PRETRAINED
    return migrations.former_pretrained(folder), ""


def find_private(folder: Path, name: str = "") -> Path | None:
    """Return a file of a finished run's private folder, or that folder, if this user has it.

    A private folder that another run left under the same name does not count.
    """
    stored, private = stored_settings_in(folder), layout.private_folder(folder)
    if not (stored and stored.run_id):
        path = migrations.private_file(folder, name)
    elif (own := stored_settings_in(private)) and own.run_id == stored.run_id:
        path = private / name
    else:
        return None
    return path if os.access(path, os.R_OK) else None


def where_private(folder: Path) -> str:
    """Return the sentence for a user who lacks a run's private folder."""
    place = layout.private_folder(folder)
    return f"If the run was moved or renamed, move its private folder to {place}."


def read_own_head(folder: Path, site: str) -> Arrays:
    """Return the head of a site that took part in a run."""
    heads = read_own_heads(folder)
    if not heads:
        raise InputError(
            f"{folder} holds no site's own head. A simulation keeps them in its private folder, "
            f"and a partner site has its own beside its copy of the run. {where_private(folder)} "
            "Leave the site out to use the shared model."
        )
    if (site := spelled_as(site, heads)) not in heads:
        raise InputError(
            f'{folder} has no head for the site "{site}", only for {listed(heads)}.'
            f"{did_you_mean(site, heads)} A site that took no part gets one from `fedsight adapt`."
        )
    return heads[site]


def read_own_heads(folder: Path) -> dict[str, Arrays]:
    """Return the own heads in a run's private folder, by site. There may be none."""
    heads: dict[str, Arrays] = {}
    path = find_private(folder, layout.OWN_HEADS)
    for key, tensor in sorted(read_tensors(path).items()) if path else ():
        owner, _, name = key.rpartition("/")
        heads.setdefault(owner, {})[name] = tensor
    return heads


def read_tensors(path: Path) -> Arrays:
    """Return one of a run's files of tensors."""
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise layout.damaged(path) from None


def read_stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings by run-config key, with their paths if this user has those."""
    if (folder / layout.SETTINGS).exists():
        return with_paths(read_settings_file(folder), folder)
    info = read_info(folder)
    method = "fedq" if isinstance(info, QuotientInfo) else "ga"
    return info.settings or {"method": method, "positive": info.positive}


def with_paths(stored: StoredSettings, folder: Path) -> dict[str, Any]:
    """Return a run's settings as its private folder has them, or else as they are shared."""
    private = layout.private_folder(folder)
    for whole in map(stored_settings_in, (private / layout.DRAFT, private)):
        if whole and whole.run_id == stored.run_id:
            hidden = (key for key, value in stored.settings.items() if is_hidden(value))
            return stored.settings | {key: whole.settings.get(key) for key in hidden}
    return stored.settings


def read_settings_file(folder: Path) -> StoredSettings:
    """Return settings.json."""
    return _read_json(folder, layout.SETTINGS, TypeAdapter(StoredSettings))


def stored_settings_in(folder: Path) -> StoredSettings | None:
    """Return a folder's settings.json, if a run wrote it."""
    try:
        stored = StoredSettings.model_validate_json((folder / layout.SETTINGS).read_bytes())
    except (OSError, ValueError):
        return None
    return stored if "format_version" in stored.model_fields_set else None


def read_evaluation(folder: Path, result: RunResult) -> Evaluation:
    """Return the test's figures, which a run has if it has an accuracy."""
    figures = _read_json(folder, layout.EVALUATION, TypeAdapter(Evaluation))
    if figures.by_class and len(figures.by_class.classes) != len(result.classes):
        raise layout.damaged(folder / layout.EVALUATION)
    return figures


def read_rounds(folder: Path) -> list[RoundRecord]:
    """Return the rounds of a `ga` or `plain` run."""
    try:
        lines = (folder / layout.ROUNDS).read_bytes().splitlines()
        return [RoundRecord.model_validate_json(line) for line in lines]
    except (OSError, ValueError):
        raise layout.damaged(folder / layout.ROUNDS) from None


def read_quotient_info(folder: Path) -> QuotientInfo:
    """Return the description of a `fedq` run's model."""
    info = read_info(folder)
    if not isinstance(info, QuotientInfo):
        raise InputError(f"{folder} is not a fedq run. Name one that was made with --method fedq.")
    return info


def read_geometry(folder: Path) -> tuple[list[str], NDArray[Any]]:
    """Return a `fedq` run's classes, and their (C, C) similarities."""
    classes, geometry = (
        read_quotient_info(folder).classes,
        read_model(folder).tensors.get("geometry"),
    )
    if geometry is None or geometry.shape != (len(classes), len(classes)):
        raise layout.damaged(folder / layout.MODEL)
    return classes, geometry


def _read_json(folder: Path, name: str, schema: TypeAdapter[_Document]) -> _Document:
    if not any((folder / mark).is_file() for mark in (layout.RESULT, layout.MODEL_INFO)):
        cause = f"holds no {layout.RESULT}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Name the --out folder of a run that has finished.")
    try:
        document = json.loads((folder / name).read_bytes())
        if document["format_version"] <= FORMAT_VERSION:
            return schema.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError):
        raise layout.damaged(folder / name) from None
    raise InputError(
        f"{folder} has format {document['format_version']}, and this fedsight reads up to "
        f"{FORMAT_VERSION}. Upgrade fedsight."
    )
