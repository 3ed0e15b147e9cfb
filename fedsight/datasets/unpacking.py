"""Writing a packed data set into the cache once, as image files and a manifest."""

import csv
import hashlib
import json
import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedsight.datasets.columns import ROLES, Columns
from fedsight.datasets.listing import Listing
from fedsight.datasets.manifests import list_manifest
from fedsight.datasets.names import identity
from fedsight.errors import InputError
from fedsight.locations import cache_folder

_FOLDER = "datasets-v1"
_MANIFEST = "manifest.csv"
_COLUMNS = "columns.json"
_FILES_PER_FOLDER = 1000

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """An image file's content and suffix, and its row in the manifest."""

    content: bytes
    suffix: str
    label: str
    site: str = ""
    split: str = ""
    group: str = ""


def list_unpacked(manifest: Path) -> Listing:
    """List an unpacked source. The columns that it tells of are the source's own."""
    listing, kept = list_manifest(manifest), manifest.with_name(_COLUMNS)
    columns, notes = json.loads(kept.read_bytes()) if kept.exists() else ((), ())
    return replace(listing, columns=tuple(columns), notes=(*notes, *listing.notes))


def unpack_once(name: str, state: str, samples: Callable[[], Iterable[Sample | Columns]]) -> Path:
    """Return the manifest of a source, which is unpacked anew whenever its `state` changes.

    A source that is a table yields the `Columns` that it chose before its samples.
    """
    digest = hashlib.sha256(ascii((name, state)).encode()).hexdigest()[:12]
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[-40:].strip("-")
    folder = cache_folder() / _FOLDER / f"{readable}-{digest}"
    if (folder / _MANIFEST).exists():
        return folder / _MANIFEST
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not (folder / _MANIFEST).exists():  # Whoever held the lock may have written it.
                _write_whole(folder, samples())
                logger.info("Unpacked %s into %s.", name, folder)
    except OSError as error:
        raise InputError(
            f"Cannot unpack {name} into {folder.parent}: {error.strerror}. "
            "Set FEDSIGHT_CACHE to a writable folder with room."
        ) from None
    return folder / _MANIFEST


def distinct_names(classes: Sequence[str]) -> list[str]:
    """Add its number to each class that would merge with another, as "A" would with "a"."""
    counts = Counter(map(identity, classes))
    return [
        name if counts[identity(name)] == 1 else f"{name} ({number})"
        for number, name in enumerate(classes)
    ]


def _write_whole(folder: Path, samples: Iterable[Sample | Columns]) -> None:
    draft = folder.with_name(f".{folder.name}.draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        with (draft / _MANIFEST).open("w", encoding="utf-8", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(ROLES)
            for number, (content, suffix, *cells) in enumerate(_keeping_columns(samples, draft)):
                path = Path(f"{number // _FILES_PER_FOLDER:05}", f"{number:08}{suffix}")
                (draft / path.parent).mkdir(exist_ok=True)
                (draft / path).write_bytes(content)
                rows.writerow([path.as_posix(), *cells])
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _keeping_columns(items: Iterable[Sample | Columns], folder: Path) -> Iterator[Sample]:
    for item in items:
        if isinstance(item, Columns):
            (folder / _COLUMNS).write_text(json.dumps([item.description, item.notes]))
        else:
            yield item
