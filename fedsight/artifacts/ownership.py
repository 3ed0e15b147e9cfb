"""Which files a run may replace: those that an earlier run wrote, and never the user's own."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedsight.artifacts import layout
from fedsight.artifacts.checkpoint import has_checkpoint
from fedsight.artifacts.formats import StoredSettings
from fedsight.artifacts.reading import stored_settings_in
from fedsight.config import Settings
from fedsight.errors import InputError
from fedsight.registry import method_named


def refuse_occupied(folder: Path, overwrite: bool, resume: bool) -> None:
    """Refuse a folder that holds other files, or a run that is neither resumed nor replaced."""
    if has_checkpoint(folder):
        if resume or overwrite:  # That run had the folder, and may have moved some files up.
            return
        raise InputError(
            f"{folder} holds an unfinished run. Go on with --resume, replace it "
            "with --overwrite, or choose another --out."
        )
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if all(name == layout.DRAFT or name.startswith(".") for name in names):
        return
    if stored_settings_in(folder) is None:
        raise InputError(f"{folder} holds files that are not a run. Choose a new or empty --out.")
    if not overwrite and not (resume and layout.RESULT not in names):
        raise InputError(
            f"{folder} already holds a run. Choose another --out, or replace it with --overwrite."
        )


def refuse_foreign_files(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse to write to any of these paths if something is there that no run wrote."""
    own = set(files_of_run(folder))
    for path in paths:
        if path not in own and (os.path.lexists(path) or not _lies_in(folder, path)):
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


def refuse_folder_among_images(folder: Path, settings: Settings) -> None:
    """Refuse to write into a folder that images are read from."""
    for flag, images in (("--data", settings.data), ("--anchors", settings.anchors)):
        if images and folder.resolve().is_relative_to(images.resolve()):
            raise InputError(
                f"The run folder {folder} lies inside {flag}, where its files would be taken for "
                "images. Choose an --out elsewhere."
            )


def files_of_run(folder: Path) -> list[Path]:
    """Return the files that the run in a folder wrote and that are still there, result first."""
    stored = stored_settings_in(folder)
    if stored is None:
        return []
    names = _unlisted_files(folder, stored) if stored.files is None else stored.files
    paths = [folder / name for name in (layout.RESULT, *names, *layout.DERIVED_FILES)]
    return [path for path in dict.fromkeys(paths) if path.is_file() and _lies_in(folder, path)]


def _lies_in(folder: Path, path: Path) -> bool:
    """Tell whether a path under a folder really is there, with no link or ".." on the way."""
    if not path.is_relative_to(folder):
        return False
    way = path.parent.relative_to(folder)
    return (folder / way).resolve() == folder.resolve() / way


def _unlisted_files(folder: Path, stored: StoredSettings) -> list[str]:
    """Work out what a run of version 0.1 wrote, which kept no list."""
    names = [layout.EVALUATION]
    if method_named(stored.settings.get("method")).one_shot:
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
