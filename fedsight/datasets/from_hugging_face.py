"""Hugging Face data sets and Parquet files, which Flower Datasets loads."""

import glob
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from fedsight.config.common import ManifestSettings
from fedsight.datasets.columns import ROLES, Columns, Header
from fedsight.datasets.extras import require_extra
from fedsight.datasets.files import missing
from fedsight.datasets.names import split_named
from fedsight.datasets.unpacking import Sample, distinct_names, unpack_once
from fedsight.errors import InputError, first_line, listed
from fedsight.locations import cache_folder

_ROWS_AT_ONCE = 64


def unpack_hugging_face(name: str, settings: ManifestSettings) -> Path:
    """Return the manifest of owner/name[:subset] on the hub, or of a local file or folder."""
    local, state = Path(name), ""
    if local.is_absolute():
        if not local.exists():
            raise missing(local, "--data")
        files = sorted(local.rglob("*.parquet")) if local.is_dir() else [local]
        if not files:
            raise InputError(f"{local} holds no Parquet file. For image folders, leave out hf:.")
        state = str([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    chosen = {role: getattr(settings, f"{role}_column") for role in ROLES}
    if any(chosen.values()):
        state += str(chosen)
    return unpack_once(f"hf:{name}", state, partial(_samples, name, settings))


def _samples(name: str, settings: ManifestSettings) -> Iterator[Sample | Columns]:
    require_extra("hf", "flwr_datasets", f"Reading hf:{name}")
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        tables = _load(name, scratch)
        # Other splits, such as "unlabeled" or "extra", count only where there is nothing else.
        known = {split: table for split, table in tables.items() if split_named(split)} or tables
        for split, table in known.items():
            own_split = split if len(known) > 1 and split_named(split) else ""
            yield from _table_samples(table, own_split, Path(f"hf:{name}"), settings)


def _load(name: str, scratch: str) -> dict[str, Any]:
    import datasets
    from flwr_datasets import FederatedDataset

    # It would report each use to Hugging Face, even that of a local file.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    where: dict[str, Any]
    if not Path(name).is_absolute():
        repository, _, subset = name.partition(":")
        where = {"dataset": repository, "subset": subset or None}
    elif Path(name).is_dir():
        where = {"dataset": name}
    else:
        where = {"dataset": "parquet", "data_files": glob.escape(name)}

    # The preprocessor is the one public way to see every split, and it sends no telemetry.
    tables: dict[str, Any] = {}

    def keep(loaded: Any) -> Any:
        tables.update(loaded)
        return loaded

    federated = FederatedDataset(
        **where, partitioners={}, preprocessor=keep, shuffle=False, cache_dir=scratch
    )
    try:
        _ = federated.partitioners  # Loads the data set.
    except Exception as error:  # The hub, the builders and Arrow each fail in their own way.
        raise InputError(
            f"Cannot load hf:{name}: {first_line(error.__cause__ or error)}. "
            "Check the name or the file, and the network."
        ) from None
    return tables


def _table_samples(
    table: Any, split: str, source: Path, settings: ManifestSettings
) -> Iterator[Sample | Columns]:
    import datasets

    pictures = [title for title in table.column_names if _holds_images(table.features[title])]
    titles = [title for title in table.column_names if title not in pictures]
    if settings.path_column:
        pictures = [title for title in pictures if title == settings.path_column]
    if len(pictures) != 1:
        raise InputError(
            f"{source} needs one column of images, and has: {listed(table.column_names)}. "
            f"Name it with {settings.option('path_column')}."
        )
    chosen = Header(titles, source, settings).choose(
        lambda position: list(map(str, table[titles[position]])),
        roles=("label", "site", "split", "group"),
        by_content=False,
    )
    yield chosen
    columns = chosen.positions
    if isinstance(table.features[pictures[0]], datasets.Image):
        table = table.cast_column(pictures[0], datasets.Image(decode=False))
    readers = {role: _reader(table.features[titles[column]]) for role, column in columns.items()}
    for batch in table.iter(_ROWS_AT_ONCE):
        for row, picture in enumerate(batch[pictures[0]]):
            cells = {role: readers[role](batch[titles[i]][row]) for role, i in columns.items()}
            if cells["label"]:  # Many data sets withhold their test labels.
                content = _content(picture)
                yield Sample(content, _suffix(content), **({"split": split} | cells))


def _holds_images(feature: Any) -> bool:
    import datasets

    if isinstance(feature, dict):
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or "binary" in getattr(feature, "dtype", "")


def _reader(feature: Any) -> Callable[[Any], str]:
    """Return the function that turns a column's values into text, or "" for a missing one."""
    if names := distinct_names(getattr(feature, "names", ())):
        return lambda value: "" if value is None or value < 0 else names[value]
    return lambda value: "" if value is None else str(value)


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
