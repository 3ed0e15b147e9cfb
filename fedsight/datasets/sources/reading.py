"""Reading a source, by the first function that recognises its kind.

Such a function takes a `Source`, and returns a `Listing`, or None for data of another kind. To add
one, name it in `KINDS`. `list_tiny_imagenet` in published.py is a short example.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fedsight.config.groups import named_source
from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Catalogue, Listing, build_catalogue
from fedsight.datasets.images.files import missing
from fedsight.datasets.source import Source
from fedsight.datasets.sources import folders, libraries, manifests, published
from fedsight.datasets.sources.combined import list_combined
from fedsight.datasets.sources.patients import grouped_by_headers
from fedsight.datasets.sources.sheets_in_folders import list_by_sheets
from fedsight.datasets.sources.subgroups import SubgroupError


def read_data(source: Source) -> Catalogue:
    """Return a source's images with their labels. Only `skip_unreadable` opens them."""
    listing = list_data(source)
    if listing.entries and source.has_findings not in (None, listing.has_findings):
        flags = f"{source.option('label_columns')} or {source.option('label_separator')}"
        raise InputError(
            f"The model tells several findings, and {source.data} gives each image one class. "
            f"Give a manifest, with {flags}."
            if source.has_findings
            else f"The model gives each image one class, not findings. Leave out {flags}."
        )
    return build_catalogue(listing, source.classes, source.skip_unreadable, source.frames)


def list_data(source: Source) -> Listing:
    """List the images of a folder, a file or a named data set, with the changes to its classes."""
    data = source.data
    if not named_source(data) and not data.exists():
        raise missing(data, "--data")
    if source.layout != "auto" and not data.is_dir():
        raise InputError(f"--layout is for folders, and {data} is none. Leave it out.")
    kinds = KINDS if source.layout == "auto" else [folders.list_folders]
    if not (listing := next(filter(None, (kind(source) for kind in kinds)), None)):
        raise InputError(
            f"{data} is a file, but not a manifest. Point --data at a folder of images, or at a "
            "table saved as CSV, TSV, xlsx or Parquet."
        )
    if source.subgroups and not all(entry.subgroups for entry in listing.entries):
        raise SubgroupError(
            f"--subgroups names columns of a CSV, TSV or xlsx manifest, and {data} is none. Give a "
            "manifest with those columns as the data, or leave --subgroups out.",
            "its data is no manifest. Have it set data to one with the columns of --subgroups, or "
            "leave that out.",
        )
    if source.classes is None:  # Else a misspelt change shows as a class that the list lacks.
        source.require_changed_classes(listing.spellings, str(data))
    listing = listing if listing.parts else grouped_by_headers(listing, source)
    return source.relabel(source.select_site(listing))


# The last two take any folder and any table, so a more specific kind goes above them.
KINDS: Sequence[Callable[[Source], Listing | None]] = (
    partial(list_combined, list_part=list_data),
    libraries.list_torchvision,
    libraries.list_hugging_face,
    list_by_sheets,
    published.list_from_lists,
    published.list_tiny_imagenet,
    published.list_terra_incognita,
    folders.list_folders,
    manifests.list_any_table,
)


def without_changes_made(source: Source) -> Source:
    """Return a source with a finished run's changes and classes, so that none is renamed twice.

    A split.csv, under any name, has those classes already, and a second swap would undo the first.
    """
    if not source.changes:
        return source
    if not {"prediction", "format_version"} <= {*manifests.titles_of(Source(source.data))}:
        return source
    final = set(map(identity, source.classes or ()))
    changes = {old: new for old, new in source.changes.items() if identity(old) not in final}
    return replace(source, changes=changes)
