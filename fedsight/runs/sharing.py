"""Parting a run's documents into what may be shared, and what names a path, a file or a patient."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fedsight.core.files import cache_folder, write_whole
from fedsight.core.terminal import printable
from fedsight.runs import layout
from fedsight.runs.formats import (
    DATA_CAUTION,
    FORMAT_VERSION,
    Caution,
    ModelInfo,
    QuotientInfo,
    RunResult,
    Versioned,
)

# What shared files have in place of a path, and before the name of a model that is a local folder.
HIDDEN, LOCAL = "(private)", "local:"

_MODEL_KEYS = ("model", "encoders")
_PLACES = "local-models"

# The files for the private folder, by name.
PrivateFiles = dict[str, bytes]


class _Place(Versioned):
    """Where a local model is on this machine."""

    path: str


def without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings by run-config key with each path hidden, whichever setting it is."""

    def hide(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [hide(key, item) for item in value]
        if not (isinstance(value, str) and value.removeprefix("hf:").startswith("/")):
            return value
        return shared_name(value) if key in _MODEL_KEYS else HIDDEN

    return {key: hide(key, value) for key, value in settings.items()}


def is_hidden(value: object) -> bool:
    """Tell whether a setting's value stands for a path that only the private folder has."""
    if isinstance(value, list):
        return any(map(is_hidden, value))
    return isinstance(value, str) and (value == HIDDEN or value.startswith(LOCAL))


def shared_name(model: str) -> str:
    """Return a model's name. A local one is local:TAG/NAME, where the tag tells two apart."""
    if not model.startswith("/"):
        return model
    tag = hashlib.sha256(os.fsencode(model)).hexdigest()[:8]
    return f"{LOCAL}{tag}/{PurePosixPath(model).name}"


def shared_info(info: ModelInfo) -> tuple[ModelInfo, PrivateFiles]:
    """Return model.json without paths, and a file for the place of each local encoder.

    The cache gets those files too, so that on this machine a copy of the model alone works.
    """
    places: PrivateFiles = {}

    def hide(encoder: str) -> str:
        if (name := shared_name(encoder)) != encoder:
            places[_place_file(name)] = _Place(path=encoder).model_dump_json().encode()
        return name

    shared = _with_encoders(info, hide)
    with suppress(OSError):
        for name, content in places.items():
            (cache_folder() / _PLACES).mkdir(0o700, parents=True, exist_ok=True)
            write_whole(cache_folder() / name, content, private=True)
    return shared, places


def with_places(info: ModelInfo, private: Path | None) -> ModelInfo:
    """Undo `shared_info`, as far as the run's private folder or the cache knows the places."""

    def find(encoder: str) -> str:
        for home in filter(None, (private, cache_folder())) if is_hidden(encoder) else ():
            with suppress(OSError, ValueError):
                return _Place.model_validate_json((home / _place_file(encoder)).read_bytes()).path
        return encoder

    return _with_encoders(info, find)


def shared_result(result: RunResult) -> tuple[RunResult, PrivateFiles]:
    """Return the result with a count in place of its warnings about the data, and their file."""
    cautions = result.cautions or []
    texts = [printable(caution.text) for caution in cautions if caution.kind == DATA_CAUTION]
    if not texts:
        return result, {}
    count = Caution(
        kind=DATA_CAUTION,
        text=f"Warnings about the data: {len(texts)}. They may name images or patients, so they "
        f"are in {layout.WARNINGS} in the run's private folder.",
    )
    others = [caution for caution in cautions if caution.kind != DATA_CAUTION]
    page = "\n\n".join([f"Warnings about the data (format {FORMAT_VERSION})", *texts]) + "\n"
    shared = result.model_copy(update={"cautions": [*others, count]})
    return shared, {layout.WARNINGS: page.encode(errors="replace")}


def _with_encoders(info: ModelInfo, rename: Callable[[str], str]) -> ModelInfo:
    if isinstance(info, QuotientInfo):
        return info.model_copy(update={"encoders": list(dict.fromkeys(map(rename, info.encoders)))})
    return info.model_copy(update={"encoder": rename(info.encoder)})


def _place_file(name: str) -> str:
    return f"{_PLACES}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"
