"""Files that come from the server: a run's anchors or weights, and its finished model."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fedsight.datasets.decoding import identify_images
from fedsight.errors import RefusalError

PARCELS = "received"
MODELS = "models"


def store_parcel(home: Path, parcel_id: str, files: Mapping[str, bytes]) -> None:
    """Keep a run's files under the hash that the server gives for them, in place of a bad copy."""
    folder = home / PARCELS / _plain(parcel_id)
    if _files_if_intact(folder, parcel_id) is None:
        shutil.rmtree(folder, ignore_errors=True)
        _write_whole(folder, files)


def open_parcel(home: Path, parcel_id: str) -> tuple[Path, ...]:
    """Return a run's files in their order, after checking them against their hash."""
    if paths := _files_if_intact(home / PARCELS / _plain(parcel_id), parcel_id):
        return paths
    raise RefusalError(
        f"the files that the server sent are missing or changed in {PARCELS}/. "
        "--resume sends them again."
    )


def store_model(home: Path, run_name: str, files: Mapping[str, bytes]) -> Path:
    """Keep a site's copy of a run. Its name depends on its content, so it replaces no other."""
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(files[name])
    folder = home / MODELS / f"{_plain(run_name)}-{digest.hexdigest()[:8]}"
    if not folder.exists():
        _write_whole(folder, files)
    return folder


def _files_if_intact(folder: Path, parcel_id: str) -> tuple[Path, ...] | None:
    paths = tuple(sorted(folder.glob("[0-9]*")))
    return paths if identify_images(paths) == parcel_id else None


def _write_whole(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as scratch:
        draft = Path(scratch, "files")
        for name, content in files.items():
            path = draft.joinpath(*map(_plain, name.split("/")))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        draft.rename(folder)


def _plain(name: str) -> str:
    """Return a name that can only mean an entry of the folder that it is put in."""
    return re.sub(r"^\.|[^\w.-]", "_", name)[:64] or "_"
