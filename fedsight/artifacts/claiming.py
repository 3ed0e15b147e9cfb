"""Choosing and reserving a run folder, without harm to what is already there."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from secrets import token_hex

from filelock import FileLock, Timeout

from fedsight.artifacts import layout
from fedsight.artifacts.checkpoint import has_checkpoint
from fedsight.artifacts.formats import RunResult
from fedsight.artifacts.ownership import refuse_foreign_files, refuse_inputs_in, stored_settings_in
from fedsight.artifacts.reading import read_result, read_settings_file
from fedsight.artifacts.resume_key import CHANGES, DATA, first_difference, identify_data
from fedsight.artifacts.writing import RunWriter
from fedsight.config import Settings
from fedsight.errors import InputError
from fedsight.locations import RUNS


def choose_run_folder(settings: Settings) -> Path:
    """Return the folder that the settings name, or a new name under runs/."""
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.method}-{token_hex(2)}"
    folder = settings.out or (RUNS / name).absolute()
    refuse_folder_among_images(folder, settings)
    models = (settings.model, *settings.encoders)
    inputs = [value for name, value in settings if isinstance(value, Path) and name != "out"]
    inputs += [file for name in models if Path(name).is_absolute() for file in Path(name).glob("*")]
    refuse_inputs_in(folder, inputs)
    return folder


def refuse_folder_among_images(folder: Path, settings: Settings) -> None:
    """Refuse to write into a folder that images are read from."""
    for flag, images in (("--data", settings.data), ("--anchors", settings.anchors)):
        if images and folder.resolve().is_relative_to(images.resolve()):
            raise InputError(
                f"The run folder {folder} lies inside {flag}, where its files would be taken for "
                "images. Choose an --out elsewhere."
            )


def finished_already(folder: Path, settings: Settings, data_id: str = "") -> RunResult | None:
    """Return the result of the run that `--resume` names, if nothing is left to do."""
    if not settings.resume or settings.overwrite or has_checkpoint(folder):
        return None
    if not os.path.exists(folder / layout.RESULT):  # noqa: PTH110 (never raises)
        return None
    stored = read_settings_file(folder)
    is_same_data = stored.data_id == (data_id or identify_data(settings))
    other_data = None if is_same_data else f"with {CHANGES[DATA]}"
    if difference := first_difference(stored.settings, settings.resolved()) or other_data:
        raise InputError(
            f"{folder} holds a finished run {difference}. Choose another --out, or replace it "
            "with --overwrite."
        )
    return read_result(folder)


@contextmanager
def claim(
    folder: Path,
    overwrite: bool,
    resume: bool = False,
    check_data: Callable[[], None] | None = None,
) -> Iterator[RunWriter]:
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
        # A run's folders may be shared with the user, file by file.
        places = (folder / name for name in layout.RUN_FILES)
        refuse_foreign_files(folder, filter(Path.is_file, places))
        yield RunWriter(folder, check_data)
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
    if stored_settings_in(folder) is None:
        raise InputError(f"{folder} holds files that are not a run. Choose a new or empty --out.")
    if not overwrite and not (resume and layout.RESULT not in names):
        raise InputError(
            f"{folder} already holds a run. Choose another --out, or replace it with --overwrite."
        )
