"""The folder in which a sweep keeps each finished cell, so that it can be continued."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedsight.artifacts.formats import FORMAT_VERSION, Versioned
from fedsight.artifacts.resume_key import ResumeKey
from fedsight.errors import InputError
from fedsight.outputs import write_whole

Document = TypeVar("Document", bound=Versioned)

_SWEEP, _CELLS = "sweep.json", "cells"


@contextmanager
def open_sweep(folder: Path, terms: ResumeKey) -> Iterator[Path]:
    """Begin a sweep, or continue one that has the same terms, and yield its cells' folder."""
    lock = FileLock(folder / ".lock", blocking=False)
    with _writing_to(folder):
        if not _holds_a_sweep(folder) and any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds files that are not a sweep. Choose a new --out.")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        # Terms bind only once there is a cell, so a call that failed can be corrected.
        if not any(folder.glob(f"{_CELLS}/*.json")):
            store(folder / _SWEEP, terms)
        elif difference := load(folder / _SWEEP, ResumeKey).difference_from(terms):
            raise InputError(f"{folder} holds a sweep {difference}. Choose another --out.")
        yield folder / _CELLS
    finally:
        lock.release()


def stored_terms(folder: Path) -> dict[str, Any]:
    """Return the settings to which a sweep's cells bind it, if the folder has any."""
    if not (_holds_a_sweep(folder) and any(folder.glob(f"{_CELLS}/*.json"))):
        return {}
    return load(folder / _SWEEP, ResumeKey).terms


def _holds_a_sweep(folder: Path) -> bool:
    """Tell a sweep, even a damaged one, from a folder with someone else's sweep.json."""
    with suppress(OSError, ValidationError):
        return bool(ResumeKey.model_validate_json((folder / _SWEEP).read_bytes()))
    return (folder / _SWEEP).exists() and any(folder.glob(f"{_CELLS}/*.json"))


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
