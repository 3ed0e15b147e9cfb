"""Data sets that torchvision or Hugging Face loads, unpacked once into the cache as image files."""

import csv
import glob
import hashlib
import io
import json
import logging
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from PIL import Image

from fedsight.config.groups import named_source
from fedsight.core.errors import InputError, did_you_mean, first_line, listed, require_extra
from fedsight.core.files import cache_folder, remove_drafts, replacing
from fedsight.core.names import identity, split_named
from fedsight.datasets.catalogue import Listing
from fedsight.datasets.images.files import missing
from fedsight.datasets.source import ROLES, Source
from fedsight.datasets.sources.columns import TableHeader
from fedsight.datasets.sources.manifests import list_manifest

_FOLDER = "datasets-v1"
# Change this whenever a table would be unpacked in another way.
_TABLE_VERSION = "2"
_MANIFEST = "manifest.csv"
_COLUMNS = "columns.json"
_FILES_PER_FOLDER = 1000
_EMNIST_PARTS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")
_DATA_SETS: dict[str, tuple[str, dict[str, str]]] = {
    "mnist": ("MNIST", {}),
    "fashion-mnist": ("FashionMNIST", {}),
    "cifar10": ("CIFAR10", {}),
    "cifar100": ("CIFAR100", {}),
    **{f"emnist/{part}": ("EMNIST", {"split": part}) for part in _EMNIST_PARTS},
}
_ROWS_AT_ONCE = 64

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """An image file's content and suffix, and its row in the manifest."""

    content: bytes
    suffix: str
    label: str
    site: str = ""
    split: str = ""
    group: str = ""


# It is given the folder that is being filled, where a table notes the columns that it chose.
_Samples = Callable[[Path], Iterable[Sample]]


def list_torchvision(source: Source) -> Listing | None:
    """List torchvision:NAME. Only the first call loads torch."""
    library, name = named_source(source.data) or ("", "")
    if library != "torchvision":
        return None
    source.refuse(source.manifest_settings)
    if name not in _DATA_SETS:
        raise InputError(
            f'There is no data set "torchvision:{name}".{did_you_mean(name, _DATA_SETS)} '
            f"Choose one of: {', '.join(_DATA_SETS)}."
        )
    return _list_unpacked(f"torchvision:{name}", "", lambda _: _torchvision_samples(name), source)


def list_hugging_face(source: Source) -> Listing | None:
    """List a Parquet file, or hf: with owner/name[:subset] on the hub or a local path."""
    data = source.data
    library, name = named_source(data) or ("", str(data.absolute()))
    if library != "hf" and (library or data.suffix.lower() != ".parquet" or data.is_dir()):
        return None
    source.refuse(replace(source, columns={}).manifest_settings)
    samples = partial(_hugging_face_samples, name, replace(source, data=Path(f"hf:{name}")))
    return _list_unpacked(f"hf:{name}", _state_of(name, source), samples, source)


def _list_unpacked(name: str, state: str, samples: _Samples, source: Source) -> Listing:
    """List an unpacked source. It reports the source's columns, not those of our manifest."""
    manifest = unpack_once(name, state, samples)
    listing = list_manifest(replace(source, data=manifest, columns={}, subgroups=()))
    kept = manifest.with_name(_COLUMNS)
    columns, notes = json.loads(kept.read_bytes()) if kept.exists() else ((), ())
    return replace(listing, columns=tuple(columns), notes=(*notes, *listing.notes))


def unpack_once(name: str, state: str, samples: _Samples) -> Path:
    """Return the manifest of a source, which is unpacked anew whenever its `state` changes."""
    digest = hashlib.sha256(ascii((name, state)).encode()).hexdigest()[:12]
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[-40:].strip("-")
    folder = cache_folder() / _FOLDER / f"{readable}-{digest}"
    if (folder / _MANIFEST).exists():
        return folder / _MANIFEST
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        logger.info("Unpacking %s into %s.", name, folder)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not (folder / _MANIFEST).exists():  # Whoever held the lock may have written it.
                _write_whole(folder, samples)
    except OSError as error:
        raise InputError(
            f"Cannot unpack {name} into {folder.parent}: {error.strerror}. "
            "Set FEDSIGHT_CACHE to a writable folder with room."
        ) from None
    return folder / _MANIFEST


def _write_whole(folder: Path, samples: _Samples) -> None:
    remove_drafts(folder)
    shutil.rmtree(folder, ignore_errors=True)
    with replacing(folder) as draft:
        draft.mkdir()
        with (draft / _MANIFEST).open("w", encoding="utf-8", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(ROLES)
            for number, (content, suffix, *cells) in enumerate(samples(draft)):
                path = Path(f"{number // _FILES_PER_FOLDER:05}", f"{number:08}{suffix}")
                (draft / path.parent).mkdir(exist_ok=True)
                (draft / path).write_bytes(content)
                rows.writerow([path.as_posix(), *cells])


def _distinct_names(classes: Sequence[str]) -> list[str]:
    """Add its number to each class that would merge with another, as "A" would with "a"."""
    counts = Counter(map(identity, classes))
    return [
        name if counts[identity(name)] == 1 else f"{name} ({number})"
        for number, name in enumerate(classes)
    ]


def _torchvision_samples(name: str) -> Iterator[Sample]:
    for split in ("train", "test"):
        data_set = _load_torchvision(name, train=split == "train")
        classes = _distinct_names(data_set.classes)
        for image, label in data_set:
            # EMNIST's files hold each image column by column, and torchvision leaves it so.
            upright = image.transpose(Image.Transpose.TRANSPOSE) if "emnist" in name else image
            file = io.BytesIO()
            upright.save(file, "PNG")
            yield Sample(file.getvalue(), ".png", classes[label], split=split)


def _load_torchvision(name: str, train: bool) -> Any:
    from torchvision import datasets

    class_name, options = _DATA_SETS[name]
    root = cache_folder() / "torchvision"
    try:
        return getattr(datasets, class_name)(root, train=train, download=True, **options)
    except Exception as error:  # Downloads, archives and parsers each fail in their own way.
        raise InputError(
            f"Cannot load torchvision:{name}: {first_line(error).rstrip(':')}. Check the network, "
            f"or put torchvision's own files for it in {root}."
        ) from None


def _state_of(name: str, source: Source) -> str:
    """Return a text that changes with the local files and with the choice of columns."""
    local, state = Path(name), _TABLE_VERSION
    if local.is_absolute():
        if not local.exists():
            raise missing(local, "--data")
        files = sorted(local.rglob("*.parquet")) if local.is_dir() else [local]
        if not files:
            raise InputError(f"{local} holds no Parquet file. For image folders, leave out hf:.")
        files += local.glob("README.md")
        state += str([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    return state + (str(source.columns) if source.columns else "")


def _hugging_face_samples(name: str, source: Source, folder: Path) -> Iterator[Sample]:
    require_extra("hf", "datasets", f"Reading hf:{name}")
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        try:
            splits = _load_hugging_face(name, scratch)
        except Exception as error:  # The hub, the builders and Arrow each fail in their own way.
            raise InputError(
                f"Cannot load hf:{name}: {first_line(error.__cause__ or error)}. "
                "Check the name or the file, and the network."
            ) from None
        # Other splits, such as "unlabeled" or "extra", count only where there is nothing else.
        known = {split: tables for split, tables in splits.items() if split_named(split)} or splits
        tables = [
            (table, split if len(known) > 1 and split_named(split) else "")
            for split, own in known.items()
            for table in own
        ]
        yield from _table_samples(tables, source, folder)


def _load_hugging_face(name: str, scratch: str) -> dict[str, list[Any]]:
    """Return the tables of each split."""
    import datasets

    # It would report each use to Hugging Face, even that of a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if not Path(name).is_absolute():
        repository, _, subset = name.partition(":")
        loaded = datasets.load_dataset(repository, subset or None, cache_dir=scratch)
        return {str(split): [table] for split, table in loaded.items()}

    def load(file: str, declared: Mapping[str, Any]) -> Any:
        table = datasets.Dataset.from_parquet(glob.escape(file), cache_dir=scratch)
        for title, feature in table.features.items():
            # The folder's README may name the classes that a file only numbers.
            if not hasattr(feature, "names") and hasattr(declared.get(title), "names"):
                table = table.cast_column(title, declared[title])
        return table

    if not Path(name).is_dir():
        return {"train": [load(name, {})]}
    # Loaded together, all the files would get the first one's names for their classes' numbers.
    builder = datasets.load_dataset_builder(name, cache_dir=scratch)
    declared = builder.info.features or {}
    splits = builder.config.data_files.items()
    return {str(split): [load(file, declared) for file in files] for split, files in splits}


def _table_samples(tables: list[tuple[Any, str]], source: Source, folder: Path) -> Iterator[Sample]:
    """Yield the samples of some tables, each of which comes with its split."""
    import datasets

    features = {title: kind for table, _ in tables for title, kind in table.features.items()}
    pictures = [title for title, kind in features.items() if _holds_images(kind)]
    titles = [title for title in features if title not in pictures]
    pictures = [title for title in pictures if source.columns.get("path", title) == title]
    if len(pictures) != 1 or any(pictures[0] not in table.features for table, _ in tables):
        raise InputError(
            f"{source.data} needs one column of images, and has: {listed(features)}. "
            f"Name it with {source.option('path_column')}."
        )
    values = cache(lambda position: _column([t for t, _ in tables], titles[position], source.data))
    chosen = TableHeader(titles, source).choose(
        values, roles=("label", "site", "split", "group"), by_content=False
    )
    if chosen.doubt:
        raise chosen.doubt
    (folder / _COLUMNS).write_text(json.dumps([chosen.description, chosen.notes]))
    rows = zip(*map(values, chosen.positions.values()), strict=True)
    for table, split in tables:
        column = table.select_columns(pictures)
        if isinstance(column.features[pictures[0]], datasets.Image):
            column = column.cast_column(pictures[0], datasets.Image(decode=False))
        for batch in column.iter(_ROWS_AT_ONCE):
            for picture in batch[pictures[0]]:
                cells = {"split": split} | dict(zip(chosen.positions, next(rows), strict=True))
                # Many data sets withhold their test labels.
                if cells["label"] or split_named(split) != "test":
                    content = _content(picture)
                    yield Sample(content, _suffix(content), **cells)


def _column(tables: list[Any], title: str, source: Path) -> list[str]:
    """Return a column of all the tables as text. Each table names its own classes' numbers."""
    lists = [getattr(table.features.get(title), "names", ()) for table in tables]
    union = list(dict.fromkeys(chain(*lists)))
    shown = dict(zip(union, _distinct_names(union), strict=True))
    cells: list[str] = []
    for table, names in zip(tables, lists, strict=True):
        values = table[title][:] if title in table.features else [None] * len(table)
        if names:
            # One list may have a name twice, as ImageNet's has "crane".
            own = (
                [shown[n] for n in names] if len({*names}) == len(names) else _distinct_names(names)
            )
            values = [None if value is None or value < 0 else own[value] for value in values]
        elif union and any(isinstance(value, int) and value >= 0 for value in values):
            raise InputError(
                f'In {source}, some files name the classes of "{title}" and others only number '
                "them. Save them all with their names."
            )
        cells += ("" if value is None or value != value else str(value) for value in values)
    return cells


def _holds_images(feature: Any) -> bool:
    import datasets

    if isinstance(feature, dict):
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or "binary" in getattr(feature, "dtype", "")


def _content(picture: dict[str, Any] | bytes | None) -> bytes:
    """Return a file's bytes. A missing image becomes an empty file, which is named later."""
    if not isinstance(picture, dict):
        return picture or b""
    if not picture["bytes"] and picture.get("path") and Path(picture["path"]).is_file():
        return Path(picture["path"]).read_bytes()
    return picture["bytes"] or b""


def _suffix(content: bytes) -> str:
    try:
        return f".{Image.open(io.BytesIO(content)).format}".lower().replace("mpo", "jpeg")
    except (OSError, Image.DecompressionBombError):
        return ""
