"""Which files of a folder a run wrote, and so may be replaced, and which are someone else's."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedsight.artifacts import layout
from fedsight.artifacts.formats import StoredSettings
from fedsight.errors import InputError


def stored_settings_in(folder: Path) -> StoredSettings | None:
    """Return a folder's settings.json, if a run wrote it."""
    try:
        stored = StoredSettings.model_validate_json((folder / layout.SETTINGS).read_bytes())
    except (OSError, ValueError):
        return None
    return stored if "format_version" in stored.model_fields_set else None


def files_of_run(folder: Path) -> list[Path]:
    """Return the files that the run in a folder wrote and that are still there, result first."""
    stored = stored_settings_in(folder)
    if stored is None:
        return []
    names = _unlisted_files(folder, stored) if stored.files is None else stored.files
    paths = [folder / name for name in (layout.RESULT, *names, *layout.DERIVED_FILES)]
    return [path for path in dict.fromkeys(paths) if path.is_file() and lies_in(folder, path)]


def lies_in(folder: Path, path: Path) -> bool:
    """Tell whether a path under a folder really is there, with no link or ".." on the way."""
    if not path.is_relative_to(folder):
        return False
    way = path.parent.relative_to(folder)
    return (folder / way).resolve() == folder.resolve() / way


def refuse_foreign_files(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse to write to any of these paths if something is there that no run wrote."""
    own = set(files_of_run(folder))
    for path in paths:
        if path not in own and (os.path.lexists(path) or not lies_in(folder, path)):
            raise InputError(
                f"{path} is in the way of this run's files, and no run wrote it. Move it away, "
                "or choose another --out."
            )


def refuse_inputs_in(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse a run folder in which an input would be replaced, or mixed with the run's files."""
    if not os.path.exists(folder):  # noqa: PTH110 (never raises)
        return
    places = [os.path.realpath(folder / name) for name in (*layout.RUN_FILES, layout.DRAFT)]
    prefixes = tuple(place + os.sep for place in places)
    for path in inputs:
        if (os.path.realpath(path) + os.sep).startswith(prefixes):
            raise InputError(
                f"{path} is an input, and lies where a run in {folder} keeps its own files. "
                "Move it, or choose another --out."
            )


def _unlisted_files(folder: Path, stored: StoredSettings) -> list[str]:
    """Work out what a run of version 0.1 wrote, which kept no list."""
    names = [layout.EVALUATION]
    if stored.settings.get("method") == "fedq":
        with suppress(OSError, ValueError, KeyError, TypeError):
            anchors = json.loads((folder / layout.MODEL_CARD).read_bytes())["anchors"]
            names += [f"{layout.ANCHORS}/{name}" for name in anchors]
        summaries = folder.glob(f"{layout.PRIVATE}/{'[0-9]' * 4}.safetensors")
        names += [path.relative_to(folder).as_posix() for path in summaries]
    else:
        names.append(layout.ROUNDS)
    if stored.settings.get("tensorboard"):
        names.append(f"{layout.TENSORBOARD}/events.out.tfevents.fedsight")
    if stored.settings.get("weights"):
        names.append(layout.ENCODER)
    return [*names, layout.MODEL, layout.MODEL_CARD, layout.SETTINGS]
