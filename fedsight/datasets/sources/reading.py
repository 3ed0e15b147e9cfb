"""The one way in for every kind of `--data`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedsight.config import Settings
from fedsight.config.common import Layout, ManifestSettings, named_source
from fedsight.datasets.catalogue import Catalogue, build_catalogue
from fedsight.datasets.images.files import is_clutter, missing
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.sources.folders import list_folders
from fedsight.datasets.sources.libraries import (
    list_unpacked,
    unpack_hugging_face,
    unpack_torchvision,
)
from fedsight.datasets.sources.listing import Listing
from fedsight.datasets.sources.manifests import (
    MANIFEST_SUFFIXES,
    NO_SETTINGS,
    is_manifest,
    list_manifest,
)
from fedsight.datasets.sources.published import (
    list_from_lists,
    list_terra_incognita,
    list_tiny_imagenet,
    unwrapped,
)
from fedsight.errors import InputError

_COLUMN_SETTINGS = [name for name in ManifestSettings.model_fields if name.endswith("_column")]


def read_data(settings: Settings) -> Catalogue:
    """Return the images that `--data` names. Only `--skip-unreadable` opens them."""
    listing = list_data(settings.data, settings.layout, settings)
    return build_catalogue(listing, _skipped(listing, settings.skip_unreadable), settings.classes)


def read_site(
    data: Path,
    classes: Sequence[str],
    skip_unreadable: bool = False,
    settings: ManifestSettings = NO_SETTINGS,
) -> Catalogue:
    """Return one site's class folders or manifest, labelled by a federation's class list."""
    return label_site(list_site(data, settings), classes, skip_unreadable)


def label_site(listing: Listing, classes: Sequence[str], skip_unreadable: bool) -> Catalogue:
    """Label one site's images by a federation's class list."""
    return build_catalogue(listing, _skipped(listing, skip_unreadable), classes)


def list_site(data: Path, settings: ManifestSettings = NO_SETTINGS) -> Listing:
    """Choose the reader for one site's images."""
    return list_data(data, "classes" if data.is_dir() else "auto", settings)


def list_data(
    data: Path, layout: Layout = "auto", settings: ManifestSettings = NO_SETTINGS
) -> Listing:
    """Choose the reader for a folder, a file or a named data set."""
    if data.is_dir():
        _refuse_settings(settings, data, [*_COLUMN_SETTINGS, "image_root"])
    if layout == "classes" and data.is_dir():
        return list_folders(data, classes_on_top=True)
    if layout == "classes" and (data.exists() or named_source(data)):
        raise InputError(f"--layout is for folders, and {data} is none. Leave it out.")
    if source := named_source(data):
        library, name = source
        if library == "hf":
            return _list_packed_table(name, data, settings)
        _refuse_settings(settings, data, ManifestSettings.model_fields)
        return list_unpacked(unpack_torchvision(name))
    if data.is_dir():
        root = unwrapped(data)
        return (
            list_from_lists(data, settings.encoding)
            or list_tiny_imagenet(root)
            or list_terra_incognita(root)
            or _noting_manifests(list_folders(root))
        )
    if not data.exists():
        raise missing(data, "--data")
    if data.suffix.lower() == ".parquet":
        return _list_packed_table(str(data.absolute()), data, settings)
    if data.suffix.lower() in MANIFEST_SUFFIXES:
        return list_manifest(data, settings)
    raise InputError(
        f"{data} is a file, but not a manifest. Point --data at a folder of images, or at a "
        "table saved as CSV, TSV, xlsx or Parquet."
    )


def _list_packed_table(name: str, data: Path, settings: ManifestSettings) -> Listing:
    _refuse_settings(settings, data, ["image_root", "encoding"])
    return list_unpacked(unpack_hugging_face(name, settings))


def _refuse_settings(settings: ManifestSettings, data: Path, names: Iterable[str]) -> None:
    """Refuse a setting that would be passed over, leaving other labels than the user meant."""
    for name in names:
        if getattr(settings, name):
            raise InputError(
                f"{settings.option(name)} is for a CSV, TSV or xlsx manifest, and {data} is none. "
                "Give the manifest as the data, or leave the setting out."
            )


def _noting_manifests(listing: Listing) -> Listing:
    """Point out a table beside the folders, which may know of splits and patients."""
    files = (path for path in sorted(listing.source.iterdir()) if not is_clutter(path.name))
    notes = (
        f"The folders give the labels. To use {path.name} instead, point --data at that file."
        for path in files
        if path.suffix.lower() != ".txt" and is_manifest(path)
    )
    return replace(listing, notes=(*listing.notes, *notes))


def _skipped(listing: Listing, skip_unreadable: bool) -> dict[Path, str]:
    return find_unreadable([entry.path for entry in listing.entries]) if skip_unreadable else {}
