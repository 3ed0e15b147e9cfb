"""A partner site's own images: listing them, labelling them, and splitting them."""

from collections.abc import Sequence
from dataclasses import replace

from fedsight.config import Settings
from fedsight.config.site_file import FILE_NAME, PartnerFile
from fedsight.core.errors import InputError, listed
from fedsight.core.names import identity, usual_spellings
from fedsight.datasets.catalogue import Catalogue, Listing
from fedsight.datasets.partition import (
    SiteSplits,
    held_out_images,
    note_on_withheld,
    ready_to_split,
    split_sites,
    withhold_small_classes,
)
from fedsight.datasets.relabelling import relabelled
from fedsight.datasets.sources.reading import label_site, list_site


def list_own_images(file: PartnerFile) -> Listing:
    """Return the images that a site's file names, with the file's own changes to the classes."""
    if not file.data.exists():
        raise InputError(
            f"{file.data} does not exist. Set data in {FILE_NAME} to the site's images: a folder "
            "that has a folder for each class, or a manifest."
        )
    return list_site(file.data, file)


def read_own_images(file: PartnerFile, classes: Sequence[str], settings: Settings) -> Catalogue:
    """Label the images. An unlisted class that is secret is left out, since an error would tell."""
    listing = relabelled(list_own_images(file), settings)
    kept = set(map(identity, [*classes, *classes_to_name(listing, settings)]))
    if secret := [name for name in _class_sizes(listing) if identity(name) not in kept]:
        listing = replace(
            listing,
            entries=[entry for entry in listing.entries if identity(entry.label) in kept],
            notes=(*listing.notes, f"Left out, as the run lacks their class: {listed(secret)}."),
        )
    return label_site(listing, classes, settings.skip_unreadable)


def split_own_images(
    catalogue: Catalogue, name: str, settings: Settings, trains: bool, keeps_test: bool
) -> tuple[SiteSplits, str | None]:
    """Split a site's images as a simulation does, and say what it withholds.

    Without `keeps_test`, other sites test.
    """
    catalogue = ready_to_split(catalogue, settings)
    if not trains:
        return SiteSplits(name, test=held_out_images(catalogue, catalogue.images)), None
    (site,) = split_sites({name: catalogue.images}, catalogue, settings, keeps_test)
    least = settings.min_class_images
    note = note_on_withheld(site, catalogue.classes, least)
    return withhold_small_classes(site, catalogue, least), note


def classes_to_name(listing: Listing, settings: Settings) -> list[str]:
    """Return the classes whose presence the site may reveal."""
    if settings.epsilon is not None:
        return []
    # A site that only tests may have no training images.
    training = [entry for entry in listing.entries if entry.split in (None, "train")]
    sizes = _class_sizes(replace(listing, entries=training) if training else listing)
    return [name for name, size in sizes.items() if size >= settings.min_class_images]


def describe_own_images(file: PartnerFile) -> str:
    """Return some lines for the site's administrator, on what a run would read."""
    listing = list_own_images(file)
    sizes = _class_sizes(listing)
    classes = listed(f"{name} ({size})" for name, size in sizes.items())
    counts = f"{sum(sizes.values())} images in {file.data}: {classes}."
    return "\n".join([counts, *listing.columns, *(f"Warning: {note}" for note in listing.notes)])


def _class_sizes(listing: Listing) -> dict[str, int]:
    """Return the number of images of each class, in the order of a class list."""
    spellings = usual_spellings(entry.label for entry in listing.entries)
    sizes = dict.fromkeys(sorted(spellings.values(), key=identity), 0)
    for entry in listing.entries:
        sizes[spellings[entry.label]] += 1
    return sizes
