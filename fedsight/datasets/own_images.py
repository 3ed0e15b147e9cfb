"""A partner site's own images: listing them, labelling them, and splitting them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedsight.algorithms.fedq.options import Disclosure
from fedsight.config.defaults import FRAMES
from fedsight.config.site_file import FILE_NAME, PartnerFile
from fedsight.core.errors import InputError, listed
from fedsight.core.names import identity, usual_spellings
from fedsight.datasets.catalogue import Catalogue, Entry, Listing, build_catalogue
from fedsight.datasets.partition import (
    SiteSplits,
    SplitOptions,
    held_out_images,
    ready_to_split,
    split_sites,
    withhold_small_classes,
)
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import list_data


def list_own_images(
    file: PartnerFile, frames: int = FRAMES, subgroups: tuple[str, ...] = ()
) -> Listing:
    """Return the images that a site's file names, with the file's own changes to the classes."""
    if not file.data.exists():
        raise InputError(
            f"{file.data} does not exist. Set data in {FILE_NAME} to the site's images: a folder "
            "that has a folder for each class, or a manifest."
        )
    source = replace(Source.of(file.data, file), frames=frames, subgroups=subgroups)
    return list_data(source.as_one_site())


def read_own_images(
    file: PartnerFile, classes: Sequence[str], run: Source, disclosure: Disclosure
) -> Catalogue:
    """Label the images as the run asks.

    An unlisted class that is secret is left out, since an error would reveal it.
    """
    listing = run.relabel(list_own_images(file, run.frames, run.subgroups))
    kept = set(map(identity, [*classes, *classes_to_name(listing, disclosure)]))
    if secret := [name for name in _class_sizes(listing.entries) if identity(name) not in kept]:
        note = f"Left out, as the run lacks their class: {listed(secret)}."
        listing = replace(listing.renamed(dict.fromkeys(secret)), notes=(*listing.notes, note))
    return build_catalogue(listing, classes, run.skip_unreadable, run.frames)


def split_own_images(
    catalogue: Catalogue, name: str, options: SplitOptions, trains: bool, keeps_test: bool
) -> tuple[SiteSplits, str | None]:
    """Split a site's images as a simulation does, and say what it withholds.

    Without `keeps_test`, other sites test.
    """
    catalogue = ready_to_split(catalogue, options)
    if not trains:
        return SiteSplits(name, test=held_out_images(catalogue, catalogue.images)), None
    (site,) = split_sites({name: catalogue.images}, catalogue, options, keeps_test)
    return withhold_small_classes(site, catalogue.classes, options.min_class_images)


def classes_to_name(listing: Listing, disclosure: Disclosure) -> list[str]:
    """Return the classes whose presence the site may reveal."""
    if disclosure.epsilon is not None:
        return []
    training = [entry for entry in listing.entries if entry.split in (None, "train")]
    sizes = _class_sizes(training or listing.entries)  # A site that only tests may have none.
    return [name for name, size in sizes.items() if size >= disclosure.min_class_images]


def describe_own_images(file: PartnerFile) -> str:
    """Return some lines for the site's administrator, on what a run would read."""
    listing = list_own_images(file)
    sizes = _class_sizes(listing.entries)
    if listing.has_findings:
        present = Counter(identity(n) for e in listing.entries for n, v in e.findings if v == 1)
        sizes = {name: present[identity(name)] for name in sizes}
    classes = listed(f"{name} ({size})" for name, size in sizes.items())
    counts = f"{len(listing.entries)} images in {file.data}: {classes}."
    return "\n".join([counts, *listing.columns, *(f"Warning: {note}" for note in listing.notes)])


def _class_sizes(entries: Sequence[Entry]) -> dict[str, int]:
    """Count the images of each class in the list's order, as `ImageSet.class_sizes` does."""
    spellings = usual_spellings(name for entry in entries for name in entry.classes)
    names = sorted(set(spellings.values()), key=identity)
    if known := Counter((spellings[name], value) for e in entries for name, value in e.findings):
        return {name: min(known[name, 0], known[name, 1]) for name in names}
    sizes = Counter(spellings[entry.label] for entry in entries)
    return {name: sizes[name] for name in names}
