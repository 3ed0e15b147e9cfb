"""Reading the files of a finished run."""

import hashlib
import json
import logging
import os
import shlex
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import spelled_as
from fedsight.runs import layout
from fedsight.runs.formats import (
    FORMAT_VERSION,
    Evaluation,
    ModelCard,
    QuotientCard,
    RoundRecord,
    RunResult,
    StoredSettings,
    TrainedCard,
)
from fedsight.runs.sharing import card_with_places, is_hidden

logger = logging.getLogger(__name__)


def read_result(folder: Path) -> RunResult:
    """Return result.json."""
    result: RunResult = _read_json(folder, layout.RESULT, TypeAdapter(RunResult))
    return result


def read_origin(folder: Path) -> RunResult:
    """Return the result of a model's run or, with only the model at hand, the little it tells."""
    if (folder / layout.RESULT).is_file():
        return read_result(folder)
    card, method = read_card(folder), read_stored_settings(folder)["method"]
    return RunResult(
        method=method,
        classes=card.classes,
        sites=[],
        cautions=[],
        accuracy=None,
        bytes_per_site=0,
        per_site={},
    )


def read_card(folder: Path) -> ModelCard:
    """Return the model's description."""
    if not (folder / layout.MODEL_CARD).is_file() and read_result(folder).made_by == "evaluate":
        raise InputError(f"{folder} holds scores, and no model. Name the run that was evaluated.")
    card: ModelCard = _read_json(folder, layout.MODEL_CARD, TypeAdapter(ModelCard))
    return card_with_places(card, find_private(folder))


def read_model(folder: Path) -> tuple[ModelCard, dict[str, NDArray[Any]]]:
    """Return the model's description, and its tensors but for those that the run started from."""
    card, path = read_card(folder), folder / layout.MODEL
    tensors = read_tensors(path)
    if card.checksum and checksum_of(path) != card.checksum:
        raise InputError(
            f"{path} is damaged, or is another run's: it does not have the checksum that is in "
            f"{layout.MODEL_CARD}. Copy both files again."
        )
    return card, without_pretrained(tensors)


def checksum_of(path: Path) -> str:
    """Return a file's SHA-256, as sha256sum prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def without_pretrained(tensors: Arrays) -> dict[str, NDArray[Any]]:
    """Return the tensors of model.safetensors that the run made."""
    return {name: tensors[name] for name in tensors if not name.startswith(layout.PRETRAINED)}


def pretrained_weights(folder: Path, card: ModelCard) -> tuple[Path | None, str]:
    """Return the file with the weights that the run started from, if any, and their prefix."""
    if isinstance(card, TrainedCard) and card.brings_weights:
        return folder / layout.MODEL, layout.PRETRAINED
    return next(folder.glob(layout.ENCODER), None), ""


def warn_if_unsafe_to_send(folder: Path) -> None:
    """Tell of what format 1 has in the run folder that gives the training images away."""
    if (folder / layout.STATISTICS).exists():
        logger.warning(
            "Warning: %s tells which images were trained on. Delete it before you send the model. "
            "The answers stay the same, but unfamiliar images are no longer flagged.",
            folder / layout.STATISTICS,
        )
    elif (folder / layout.ANCHORS).is_dir() and read_card(folder).format_version == 1:
        logger.warning(
            "Warning: %s holds images in %s/, and sums that may tell which were trained on. For a "
            "folder without them, run `fedsight update %s --out NEW` on the server's copy.",
            *(folder, layout.ANCHORS, shlex.quote(str(folder))),
        )


def find_private(folder: Path, name: str = "") -> Path | None:
    """Return a file of a finished run's private folder, or that folder, if this user has it.

    A private folder that another run left under the same name does not count.
    """
    stored, home = stored_settings_in(folder), folder / layout.PRIVATE
    if stored and stored.run_id:
        home = layout.private_folder(folder)
        if not (own := stored_settings_in(home)) or own.run_id != stored.run_id:
            return None
    return home / name if os.access(home / name, os.R_OK) else None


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


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Return one of a run's files of tensors."""
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise damaged(path) from None


def read_stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings by run-config key, with their paths if this user has those."""
    if (folder / layout.SETTINGS).exists():
        return with_paths(read_settings_file(folder), folder)
    card = read_card(folder)
    method = "fedq" if isinstance(card, QuotientCard) else "ga"
    return card.settings or {"method": method, "positive": card.positive}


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
    stored: StoredSettings = _read_json(folder, layout.SETTINGS, TypeAdapter(StoredSettings))
    return stored


def stored_settings_in(folder: Path) -> StoredSettings | None:
    """Return a folder's settings.json, if a run wrote it."""
    try:
        stored = StoredSettings.model_validate_json((folder / layout.SETTINGS).read_bytes())
    except (OSError, ValueError):
        return None
    return stored if "format_version" in stored.model_fields_set else None


def read_evaluation(folder: Path, result: RunResult) -> Evaluation:
    """Return the test's figures, which a run has if it has an accuracy."""
    figures: Evaluation = _read_json(folder, layout.EVALUATION, TypeAdapter(Evaluation))
    if figures.by_class and len(figures.by_class.classes) != len(result.classes):
        raise damaged(folder / layout.EVALUATION)
    return figures


def read_rounds(folder: Path) -> list[RoundRecord]:
    """Return the rounds of a `ga` or `plain` run."""
    try:
        lines = (folder / layout.ROUNDS).read_bytes().splitlines()
        return [RoundRecord.model_validate_json(line) for line in lines]
    except (OSError, ValueError):
        raise damaged(folder / layout.ROUNDS) from None


def read_quotient_card(folder: Path) -> QuotientCard:
    """Return the description of a `fedq` run's model."""
    card = read_card(folder)
    if not isinstance(card, QuotientCard):
        raise InputError(f"{folder} is not a fedq run. Name one that was made with --method fedq.")
    return card


def read_geometry(folder: Path) -> tuple[list[str], NDArray[Any]]:
    """Return a `fedq` run's classes, and their (C, C) similarities."""
    classes, geometry = read_quotient_card(folder).classes, read_model(folder)[1].get("geometry")
    if geometry is None or geometry.shape != (len(classes), len(classes)):
        raise damaged(folder / layout.MODEL)
    return classes, geometry


def damaged(path: Path) -> InputError:
    """Return the error for a run's file that cannot be used."""
    return InputError(f"{path} is missing or damaged. Copy the whole run folder again.")


def _read_json(folder: Path, name: str, schema: TypeAdapter[Any]) -> Any:
    if not any((folder / mark).is_file() for mark in (layout.RESULT, layout.MODEL_CARD)):
        cause = f"holds no {layout.RESULT}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Name the --out folder of a run that has finished.")
    try:
        document = json.loads((folder / name).read_bytes())
        if document["format_version"] <= FORMAT_VERSION:
            return schema.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder / name) from None
    raise InputError(
        f"{folder} has format {document['format_version']}, and this fedsight reads up to "
        f"{FORMAT_VERSION}. Upgrade fedsight."
    )
