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

from filelock import FileLock, Timeout
from PIL import Image

from fedsight.config.common import MANIFEST_SETTINGS, ManifestSettings, named_source
from fedsight.core.errors import InputError, did_you_mean, first_line, listed, require_extra
from fedsight.core.locations import cache_folder
from fedsight.core.names import identity, split_named
from fedsight.core.outputs import remove_drafts, replacing
from fedsight.datasets.catalogue import Listing
from fedsight.datasets.images.files import missing
from fedsight.datasets.sources.columns import ROLES, Columns, TableHeader
from fedsight.datasets.sources.manifests import list_manifest, refuse_settings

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


def list_torchvision(data: Path, settings: ManifestSettings) -> Listing | None:
    """List torchvision:NAME. Only the first call loads torch."""
    library, name = named_source(data) or ("", "")
    if library != "torchvision":
        return None
    refuse_settings(settings, data, MANIFEST_SETTINGS)
    if name not in _DATA_SETS:
        raise InputError(
            f'There is no data set "torchvision:{name}".{did_you_mean(name, _DATA_SETS)} '
            f"Choose one of: {', '.join(_DATA_SETS)}."
        )
    samples = partial(_torchvision_samples, name)
    return _list_unpacked(unpack_once(f"torchvision:{name}", "", samples), settings)


def list_hugging_face(data: Path, settings: ManifestSettings) -> Listing | None:
    """List a Parquet file, or hf: with owner/name[:subset] on the hub or a local path."""
    if data.suffix.lower() == ".parquet" and not named_source(data) and not data.is_dir():
        library, name = "hf", str(data.absolute())
    else:
        library, name = named_source(data) or ("", "")
    if library != "hf":
        return None
    refuse_settings(settings, data, ["image_root", "encoding"])
    samples = partial(_hugging_face_samples, name, settings)
    return _list_unpacked(unpack_once(f"hf:{name}", _state_of(name, settings), samples), settings)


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
        lock = FileLock(folder.with_name(f".{folder.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another fedsight that unpacks %s into %s.", name, folder)
            held = lock.acquire()
        with held:
            if not (folder / _MANIFEST).exists():  # Whoever held the lock may have written it.
                _write_whole(folder, samples())
                logger.info("Unpacked %s into %s.", name, folder)
    except OSError as error:
        raise InputError(
            f"Cannot unpack {name} into {folder.parent}: {error.strerror}. "
            "Set FEDSIGHT_CACHE to a writable folder with room."
        ) from None
    return folder / _MANIFEST


def _list_unpacked(manifest: Path, settings: ManifestSettings) -> Listing:
    """List an unpacked source. It reports the source's columns, not those of our manifest."""
    listing = list_manifest(manifest, settings.model_copy(update=dict.fromkeys(MANIFEST_SETTINGS)))
    kept = manifest.with_name(_COLUMNS)
    columns, notes = json.loads(kept.read_bytes()) if kept.exists() else ((), ())
    return replace(listing, columns=tuple(columns), notes=(*notes, *listing.notes))


def _write_whole(folder: Path, samples: Iterable[Sample | Columns]) -> None:
    remove_drafts(folder)
    shutil.rmtree(folder, ignore_errors=True)
    with replacing(folder) as draft:
        draft.mkdir()
        with (draft / _MANIFEST).open("w", encoding="utf-8", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(ROLES)
            for number, (content, suffix, *cells) in enumerate(_keeping_columns(samples, draft)):
                path = Path(f"{number // _FILES_PER_FOLDER:05}", f"{number:08}{suffix}")
                (draft / path.parent).mkdir(exist_ok=True)
                (draft / path).write_bytes(content)
                rows.writerow([path.as_posix(), *cells])


def _keeping_columns(items: Iterable[Sample | Columns], folder: Path) -> Iterator[Sample]:
    for item in items:
        if isinstance(item, Columns):
            (folder / _COLUMNS).write_text(json.dumps([item.description, item.notes]))
        else:
            yield item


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


def _state_of(name: str, settings: ManifestSettings) -> str:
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
    chosen = {role: getattr(settings, f"{role}_column") for role in ROLES}
    if any(chosen.values()):
        state += str(chosen)
    return state


def _hugging_face_samples(name: str, settings: ManifestSettings) -> Iterator[Sample | Columns]:
    require_extra("hf", "flwr_datasets", f"Reading hf:{name}")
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
        yield from _table_samples(tables, Path(f"hf:{name}"), settings)


def _load_hugging_face(name: str, scratch: str) -> dict[str, list[Any]]:
    """Return the tables of each split."""
    import datasets

    # It would report each use to Hugging Face, even that of a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if not Path(name).is_absolute():
        return _load_from_hub(name, scratch)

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


def _load_from_hub(name: str, scratch: str) -> dict[str, list[Any]]:
    from flwr_datasets import FederatedDataset

    # The preprocessor is the one public way to see every split, and it sends no telemetry.
    splits: dict[str, list[Any]] = {}

    def keep(loaded: Any) -> Any:
        splits.update({split: [table] for split, table in loaded.items()})
        return loaded

    repository, _, subset = name.partition(":")
    _ = FederatedDataset(
        dataset=repository,
        subset=subset or None,
        partitioners={},
        preprocessor=keep,
        shuffle=False,
        cache_dir=scratch,
    ).partitioners  # Loads the data set.
    return splits


def _table_samples(
    tables: list[tuple[Any, str]], source: Path, settings: ManifestSettings
) -> Iterator[Sample | Columns]:
    """Yield the samples of some tables, each of which comes with its split."""
    import datasets

    features = {title: kind for table, _ in tables for title, kind in table.features.items()}
    pictures = [title for title, kind in features.items() if _holds_images(kind)]
    titles = [title for title in features if title not in pictures]
    if settings.path_column:
        pictures = [title for title in pictures if title == settings.path_column]
    if len(pictures) != 1 or any(pictures[0] not in table.features for table, _ in tables):
        raise InputError(
            f"{source} needs one column of images, and has: {listed(features)}. "
            f"Name it with {settings.option('path_column')}."
        )
    values = cache(lambda position: _column([t for t, _ in tables], titles[position], source))
    chosen = TableHeader(titles, source, settings).choose(
        values, roles=("label", "site", "split", "group"), by_content=False
    )
    if chosen.doubt:
        raise chosen.doubt
    yield chosen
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
