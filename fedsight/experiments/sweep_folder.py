"""The folder in which a sweep keeps its results, so that it can be continued.

A cell is one finished piece of a sweep, such as one study on one seed. Each has its own file.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedsight.core.errors import InputError
from fedsight.core.outputs import write_whole
from fedsight.runs import layout
from fedsight.runs.formats import FORMAT_VERSION, Versioned
from fedsight.runs.ownership import refuse_mixing_private_and_shared
from fedsight.runs.resuming import ResumeKey
from fedsight.runs.sharing import is_hidden, without_paths

Document = TypeVar("Document", bound=Versioned)

_SWEEP, _CELLS = "sweep.json", "cells"


@contextmanager
def open_sweep(folder: Path, key: ResumeKey) -> Iterator[Path]:
    """Begin a sweep, or continue one that has the same key, and yield its cells' folder."""
    refuse_mixing_private_and_shared(folder)
    lock = FileLock(folder / ".lock", blocking=False)
    with _writing_to(folder):
        if not _holds_a_sweep(folder) and any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds files that are not a sweep. Choose a new --out.")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        # The key is fixed only once there is a cell, so that a failed call can be corrected.
        if not _has_cells(folder):
            _store_key(folder, key)
        elif difference := _difference(_stored_key(folder), key):
            raise InputError(f"{folder} holds a sweep {difference}. Choose another --out.")
        yield folder / _CELLS
    finally:
        lock.release()


def stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings with which a sweep's cells were made, if the folder has any."""
    if not (_holds_a_sweep(folder) and _has_cells(folder)):
        return {}
    return {key: value for key, value in _stored_key(folder).terms.items() if not is_hidden(value)}


def cell_files(folder: Path, pattern: str = "*") -> Iterator[Path]:
    """Yield the files of a sweep's cells."""
    return folder.glob(f"{_CELLS}/{pattern}.json")


def store(path: Path, document: Versioned) -> None:
    """Write a document whole or not at all."""
    with _writing_to(path.parent):
        path.parent.mkdir(exist_ok=True)
        write_whole(path, document.model_dump_json().encode())


def load(path: Path, kind: type[Document]) -> Document:
    """Read what `store` wrote."""
    try:
        document = kind.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{path} is damaged. Delete it, and run the command again.") from None
    if document.format_version > FORMAT_VERSION:
        raise InputError(f"{path} has a newer format than this fedsight reads. Upgrade fedsight.")
    return document


def _stored_key(folder: Path) -> ResumeKey:
    key, whole = load(folder / _SWEEP, ResumeKey), layout.private_folder(folder) / _SWEEP
    with suppress(InputError):  # Only its owner has the private folder.
        if _without_paths(private := load(whole, ResumeKey)) == key:
            key = private
    key.terms.pop("rounds", None)  # Older keys have them, but each cell tells its own.
    return key


def _store_key(folder: Path, key: ResumeKey) -> None:
    """Store the key without its paths, and if it has any, whole in the private folder."""
    if (shared := _without_paths(key)) != key:
        private = layout.private_folder(folder)
        with _writing_to(private):
            private.mkdir(0o700, exist_ok=True)
            write_whole(private / _SWEEP, key.model_dump_json().encode(), private=True)
    store(folder / _SWEEP, shared)


def _without_paths(key: ResumeKey) -> ResumeKey:
    return key.model_copy(update={"terms": without_paths(key.terms)})


def _difference(stored: ResumeKey, now: ResumeKey) -> str | None:
    lacks_paths = any(map(is_hidden, stored.terms.values()))
    return stored.difference_from(_without_paths(now) if lacks_paths else now)


def _holds_a_sweep(folder: Path) -> bool:
    """Tell a sweep, even a damaged one, from a folder with someone else's sweep.json."""
    with suppress(OSError, ValidationError):
        return bool(ResumeKey.model_validate_json((folder / _SWEEP).read_bytes()))
    return (folder / _SWEEP).exists() and _has_cells(folder)


def _has_cells(folder: Path) -> bool:
    return any(cell_files(folder))


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise InputError(
            f"Another benchmark is writing to {folder}. Choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None
