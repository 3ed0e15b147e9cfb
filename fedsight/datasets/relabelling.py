"""Renaming, merging and dropping classes, as the data is read. No file is changed."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from fedsight.config.common import ClassSettings
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Listing


def relabelled(listing: Listing, settings: ClassSettings) -> Listing:
    """Return the listing with its classes changed. One that it lacks is passed over."""
    if not settings.changed_classes:
        return listing
    new_names = {identity(old): new for old, new in settings.rename_classes or ()}
    dropped = set(map(identity, settings.drop_classes or ()))
    entries = [
        entry._replace(label=new_names.get(identity(entry.label), entry.label))
        for entry in listing.entries
        if identity(entry.label) not in dropped
    ]
    if listing.entries and not entries:
        raise InputError(
            f"{settings.option('drop_classes')} leaves no image of {listing.source}. Drop fewer."
        )
    return replace(listing, entries=entries)


def require_changed_classes(settings: ClassSettings, labels: Iterable[str], holder: str) -> None:
    """Refuse to change a class that is not there, since its name is probably misspelt."""
    if not settings.changed_classes:
        return
    known: Collection[str] = sorted(set(labels))
    for name, setting in settings.changed_classes.items():
        if identity(name) not in map(identity, known):
            others = f" The classes there are {listed(known)}." if known else ""
            raise InputError(
                f'{settings.option(setting)} names the class "{name}", which is not in {holder}.'
                f"{did_you_mean(name, known)}{others} Correct the name, or leave it out."
            )
