"""Choosing and reserving a run folder, without harm to what is already there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from secrets import token_hex

from filelock import FileLock, Timeout

from fedsight.artifacts import layout
from fedsight.artifacts.checkpoint import has_checkpoint
from fedsight.artifacts.formats import RunResult, StoredSettings
from fedsight.artifacts.reading import read_result, read_settings_file
from fedsight.artifacts.terms import OTHER_DATA, first_difference, identify_data
from fedsight.artifacts.writing import RunWriter
from fedsight.config import Settings
from fedsight.errors import InputError
from fedsight.locations import RUNS


def choose_run_folder(settings: Settings) -> Path:
    """Return the folder that the settings name, or a new name under runs/."""
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.method}-{token_hex(2)}"
    folder = settings.out or (RUNS / name).absolute()
    for flag, images in (("--data", settings.data), ("--anchors", settings.anchors)):
        if images and folder.resolve().is_relative_to(images.resolve()):
            raise InputError(
                f"The run folder {folder} lies inside {flag}, where its files would be taken for "
                "images. Choose an --out elsewhere."
            )
    return folder


def finished_already(folder: Path, settings: Settings, data_id: str = "") -> RunResult | None:
    """Return the result of the run that `--resume` names, if nothing is left to do."""
    if not settings.resume or settings.overwrite or has_checkpoint(folder):
        return None
    if not os.path.exists(folder / layout.RESULT):  # noqa: PTH110 (never raises)
        return None
    stored = read_settings_file(folder)
    is_same_data = stored.data_id == (data_id or identify_data(settings))
    other_data = None if is_same_data else f"with {OTHER_DATA}"
    if difference := first_difference(stored.settings, settings.resolved()) or other_data:
        raise InputError(
            f"{folder} holds a finished run {difference}. Choose another --out, or replace it "
            "with --overwrite."
        )
    return read_result(folder)


@contextmanager
def claim(folder: Path, overwrite: bool, resume: bool = False) -> Iterator[RunWriter]:
    """Reserve a run folder, refusing one that is in use or that holds anything worth keeping."""
    draft = folder / layout.DRAFT
    lock_file = draft / ".lock"
    lock = FileLock(lock_file, blocking=False)
    try:
        _refuse_occupied(folder, overwrite, resume)
        made = [draft] if folder.exists() else [draft, folder]
        draft.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose another --out.") from None
    except OSError as error:
        raise InputError(
            f"Cannot make the run folder {folder}: {error.strerror}. Choose another --out."
        ) from None

    try:
        # A run may have ended between the look and the lock.
        _refuse_occupied(folder, overwrite, resume)
        yield RunWriter(folder)
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()
        for path in made:
            with suppress(OSError):  # One that is not empty stays.
                path.rmdir()


def _refuse_occupied(folder: Path, overwrite: bool, resume: bool) -> None:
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
    if not _holds_a_run(folder):
        raise InputError(f"{folder} holds files that are not a run. Choose a new or empty --out.")
    if not overwrite and not (resume and layout.RESULT not in names):
        raise InputError(
            f"{folder} already holds a run. Choose another --out, or replace it with --overwrite."
        )


def _holds_a_run(folder: Path) -> bool:
    try:
        stored = StoredSettings.model_validate_json((folder / layout.SETTINGS).read_bytes())
    except (OSError, ValueError):
        return False
    return "format_version" in stored.model_fields_set
