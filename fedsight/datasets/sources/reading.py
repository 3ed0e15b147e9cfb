"""Reading `--data`, by the first data source that recognises it.

A source is a function `(data: Path, settings: ManifestSettings) -> Listing | None`, which returns
None for data that is not of its kind. To add one, write it in a new file in this package, and name
it at the top of `SOURCES`. `list_tiny_imagenet` in published.py is a short example.
"""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from fedsight.config import Settings
from fedsight.config.common import Layout, ManifestSettings, named_source
from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Catalogue, Listing, build_catalogue
from fedsight.datasets.images.files import missing
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.relabelling import relabelled, require_changed_classes
from fedsight.datasets.sources.folders import list_folders
from fedsight.datasets.sources.manifests import NO_SETTINGS, is_split_list, refuse_settings
from fedsight.datasets.sources.sheets_in_folders import manifest_settings

# As file:function, in the order in which they are tried. The last two take any folder and any
# table, so a more specific source goes above them.
SOURCES = [
    "combined:list_combined",
    "libraries:list_torchvision",
    "libraries:list_hugging_face",
    "sheets_in_folders:list_by_sheets",
    "published:list_from_lists",
    "published:list_tiny_imagenet",
    "published:list_terra_incognita",
    "folders:list_any_folder",
    "manifests:list_any_table",
]


def list_data(
    data: Path,
    layout: Layout = "auto",
    settings: ManifestSettings = NO_SETTINGS,
    may_lack_classes: bool = False,
) -> Listing:
    """List the images of a folder, a file or a named data set, without opening any.

    Unless it `may_lack_classes`, the data must have each class that the settings rename or drop.
    """
    listing = _list_as_it_is(data, layout, settings)
    if not may_lack_classes:
        require_changed_classes(settings, (entry.label for entry in listing.entries), str(data))
    return relabelled(listing, settings)


def _list_as_it_is(data: Path, layout: Layout, settings: ManifestSettings) -> Listing:
    if not named_source(data) and not data.exists():
        raise missing(data, "--data")
    if layout != "auto":
        if not data.is_dir():
            raise InputError(f"--layout is for folders, and {data} is none. Leave it out.")
        refuse_settings(settings, data, manifest_settings(settings))
        return list_folders(data, layout, settings)

    for source in SOURCES:
        listing: Listing | None = pkgutil.resolve_name(f"{__package__}.{source}")(data, settings)
        if listing is not None:
            return listing
    raise InputError(
        f"{data} is a file, but not a manifest. Point --data at a folder of images, or at a "
        "table saved as CSV, TSV, xlsx or Parquet."
    )


def read_data(settings: Settings) -> Catalogue:
    """Return the images that `--data` names. Only `--skip-unreadable` opens them."""
    # With a class list, a misspelt change shows as a class that the list lacks.
    listing = list_data(settings.data, settings.layout, settings, settings.classes is not None)
    return build_catalogue(listing, _skipped(listing, settings.skip_unreadable), settings.classes)


def without_changes_made(settings: Settings, data: Path, classes: Sequence[str]) -> Settings:
    """Return a finished run's settings for reading data, so that no class is renamed twice.

    A split.csv already has the run's `classes`, where a second swap would undo the first.
    """
    if not settings.changed_classes or not is_split_list(data):
        return settings
    final = set(map(identity, classes))
    renames = [pair for pair in settings.rename_classes or () if identity(pair[0]) not in final]
    drops = [name for name in settings.drop_classes or () if identity(name) not in final]
    return settings.model_copy(update={"rename_classes": (*renames,), "drop_classes": (*drops,)})


def read_site(
    data: Path,
    classes: Sequence[str],
    skip_unreadable: bool = False,
    settings: ManifestSettings = NO_SETTINGS,
) -> Catalogue:
    """Return one site's class folders or manifest, labelled by a federation's class list."""
    return label_site(list_site(data, settings, may_lack_classes=True), classes, skip_unreadable)


def list_site(
    data: Path, settings: ManifestSettings = NO_SETTINGS, may_lack_classes: bool = False
) -> Listing:
    """List one site's images. In a folder, the top folders are the classes."""
    return list_data(data, "classes" if data.is_dir() else "auto", settings, may_lack_classes)


def label_site(listing: Listing, classes: Sequence[str], skip_unreadable: bool) -> Catalogue:
    """Label one site's images by a federation's class list."""
    return build_catalogue(listing, _skipped(listing, skip_unreadable), classes)


def _skipped(listing: Listing, skip_unreadable: bool) -> dict[Path, str]:
    return find_unreadable([entry.path for entry in listing.entries]) if skip_unreadable else {}
