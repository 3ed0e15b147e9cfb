"""A sweep: jobs whose results are kept in a folder, so that it can be stopped and continued.

Each job's result is a file in `cells/`. `sweep.json` has the settings and the hashes that they
all share, and the sweep goes on only with the same ones.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.core.files import write_whole
from fedsight.core.progress import report_progress
from fedsight.runs import layout
from fedsight.runs.formats import FORMAT_VERSION, Versioned
from fedsight.runs.ownership import refuse_folder_among_images, refuse_mixing_private_and_shared
from fedsight.runs.resuming import DATA, ResumeKey
from fedsight.runs.sharing import is_hidden, without_paths
from fedsight.runs.watch import DataWatch

Result = TypeVar("Result", bound=Versioned)

_KEY, _CELLS = "sweep.json", "cells"
# The settings that differ between jobs. Left unset, the rounds follow from the base.
_VARYING = {
    "ga": {"method", "base", "step-size", "step-decay", "holdout", "seed", "rounds"},
    "fedq": {"alpha", "seed"},
}

logger = logging.getLogger(__name__)


def run_sweep(
    folder: Path,
    settings: Settings,
    found: Mapping[str, object],
    kind: type[Result],
    jobs: Mapping[str, Callable[[], Result]],
    is_complete: Callable[[str, Result], bool] = lambda *_: True,
) -> dict[str, Result]:
    """Do the jobs that the folder lacks, and return all that it then holds, by name.

    `found` is what the settings only name, such as the encoder's fingerprint. A job is done again
    if its stored result is not complete.
    """
    refuse_folder_among_images(folder, settings.data, settings.anchors)
    watch = DataWatch(settings)
    key = ResumeKey.of(settings, found, _VARYING[settings.method])
    with _opened(folder, key):
        results = {name: _load(_cell(folder, name), kind) for name in stored_names(folder)}
        missing = [n for n in jobs if n not in results or not is_complete(n, results[n])]
        if done := len(jobs) - len(missing):
            logger.info("%d of %d runs are in %s already.", done, len(jobs), folder)
        for position, name in enumerate(missing):
            report_progress("Runs", done + position, len(jobs))
            results[name] = jobs[name]()
            watch.check(key.found[DATA])
            _store(_cell(folder, name), results[name])
        report_progress("Runs", len(jobs), len(jobs))
    if len({result.format_version for result in results.values()}) > 1:
        logger.warning(
            "Warning: an earlier fedsight made some of these results, so the tables may mix two "
            "recipes. Use a new --out to measure only today's."
        )
    return results


def stored_names(folder: Path) -> list[str]:
    """Return the names of the jobs that a folder holds."""
    return sorted(path.stem for path in folder.glob(f"{_CELLS}/*.json"))


def stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings with which a sweep's results were made, if the folder has any."""
    if not (_holds_a_sweep(folder) and stored_names(folder)):
        return {}
    return {key: value for key, value in _stored_key(folder).terms.items() if not is_hidden(value)}


@contextmanager
def _opened(folder: Path, key: ResumeKey) -> Iterator[None]:
    """Hold the lock of a new sweep, or of one that has the same key."""
    refuse_mixing_private_and_shared(folder)
    lock = FileLock(folder / ".lock", blocking=False)
    with _writing_to(folder):
        if not _holds_a_sweep(folder) and any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds files that are not a sweep. Choose a new --out.")
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        # The key is fixed only once there is a result, so that a failed call can be corrected.
        if stored_names(folder):
            if difference := _stored_key(folder).difference_from(key):
                raise InputError(f"{folder} holds a sweep {difference}. Choose another --out.")
        else:
            if _without_paths(key) != key:
                _store(layout.private_folder(folder) / _KEY, key, private=True)
            _store(folder / _KEY, _without_paths(key))
        yield
    finally:
        lock.release()


def _holds_a_sweep(folder: Path) -> bool:
    """Tell a sweep, even a damaged one, from a folder with someone else's sweep.json."""
    with suppress(OSError, ValidationError):
        return bool(ResumeKey.model_validate_json((folder / _KEY).read_bytes()))
    return (folder / _KEY).exists() and bool(stored_names(folder))


def _stored_key(folder: Path) -> ResumeKey:
    key = _load(folder / _KEY, ResumeKey)
    with suppress(InputError):  # Only its owner has the private folder, with the paths.
        if _without_paths(whole := _load(layout.private_folder(folder) / _KEY, ResumeKey)) == key:
            key = whole
    key.terms.pop("rounds", None)  # Each result tells its own.
    return key


def _without_paths(key: ResumeKey) -> ResumeKey:
    return key.model_copy(update={"terms": without_paths(key.terms)})


def _cell(folder: Path, name: str) -> Path:
    return folder / _CELLS / f"{name}.json"


def _store(path: Path, document: Versioned, private: bool = False) -> None:
    with _writing_to(path.parent):
        path.parent.mkdir(0o700 if private else 0o777, exist_ok=True)
        write_whole(path, document.model_dump_json().encode(), private=private)


def _load(path: Path, kind: type[Result]) -> Result:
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
