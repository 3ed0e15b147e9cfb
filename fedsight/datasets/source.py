"""Where a user's images are, and how the user wants them read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedsight.config import key_of
from fedsight.config.defaults import FRAMES
from fedsight.config.groups import NO_COLUMN, Layout, ManifestSettings
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity, spelled_as
from fedsight.datasets.catalogue import Listing

ROLES = ("path", "label", "site", "split", "group")
_AS_GIVEN = ("image_root", "encoding", "label_columns", "label_separator", "uncertain_as")


@dataclass(frozen=True)
class Source:
    """A folder, a manifest or a named data set, with the choices of how to read it.

    Attributes
    ----------
    columns
        The title of a manifest's column, for each role that the user gave one.
    label_columns, label_separator, uncertain_as
        How it gives several findings for each image, if it does.
    changes
        The new name of each class that is renamed, and None for each that is dropped.
    classes
        The class list, if it is not to be the data's own.
    frames
        The most that stand for a clip or a volume. With 0, there are only still images.
    has_findings
        Whether those classes are findings, if they are a finished model's.
    only_site
        The one site whose images are wanted, if not all are.
    subgroups
        The titles of the columns that divide the test into subgroups.
    spelling
        How a message names a setting: as a flag, or as a key of some file.
    """

    data: Path
    layout: Layout = "auto"
    columns: Mapping[str, str] = field(default_factory=dict)
    image_root: Path | None = None
    encoding: str | None = None
    changes: Mapping[str, str | None] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    skip_unreadable: bool = False
    spelling: str = "--{}"
    label_columns: tuple[str, ...] | None = None
    label_separator: str | None = None
    uncertain_as: str | None = None
    frames: int = FRAMES
    has_findings: bool | None = None
    subgroups: tuple[str, ...] = ()
    only_site: str | None = None

    @classmethod
    def of(cls, data: Path, keys: ManifestSettings, layout: Layout = "auto") -> Self:
        """Take the keys that a run's flags, a site's file and a file of sources share."""
        columns = {role: title for role in ROLES if (title := getattr(keys, f"{role}_column"))}
        changes = {**dict(keys.rename_classes or ()), **dict.fromkeys(keys.drop_classes or ())}
        others: dict[str, Any] = {name: getattr(keys, name) for name in _AS_GIVEN}
        others["frames"] = getattr(keys, "frames", FRAMES)
        return cls(data, layout, columns, changes=changes, spelling=keys.option("{}"), **others)

    def option(self, name: str) -> str:
        """Return what a message calls a setting."""
        return self.spelling.format(key_of(name))

    def as_one_site(self) -> Self:
        """Return the source as a single site has it, whose top folders are its classes."""
        return replace(self, layout="classes") if self.data.is_dir() else self

    @property
    def has_no_groups(self) -> bool:
        """Whether the user has turned groups off, those that paths name too."""
        return self.columns.get("group") == NO_COLUMN

    @property
    def manifest_settings(self) -> list[str]:
        """The settings that are set, of those that say how a manifest is read."""
        others = [name for name in _AS_GIVEN if getattr(self, name)]
        return [*(f"{role}_column" for role in self.columns), *others]

    @property
    def table_settings(self) -> list[str]:
        """Those of them that folders cannot follow too."""
        shared = ["encoding", *["group_column"] * self.has_no_groups]
        return [name for name in self.manifest_settings if name not in shared]

    def refuse(self, settings: Iterable[str]) -> None:
        """Refuse settings that this kind of data would ignore."""
        for name in settings:
            raise InputError(
                f"{self.option(name)} is for a CSV, TSV or xlsx manifest, and {self.data} is none. "
                "Give the manifest as the data, or leave the setting out."
            )

    def relabel(self, listing: Listing) -> Listing:
        """Rename, merge and drop a listing's classes. One that it lacks is passed over."""
        if not self.changes:
            return listing
        changed = listing.renamed(self.changes)
        if listing.entries and not changed.entries:
            raise InputError(
                f"{self.option('drop_classes')} leaves no image of {listing.source}. Drop fewer."
            )
        return changed

    def select_site(self, listing: Listing) -> Listing:
        """Leave out all but the `only_site`, if there is one."""
        if self.only_site is None:
            return listing
        sites = sorted({*listing.sites, *(entry.site for entry in listing.unlabelled)} - {""})
        if (name := spelled_as(self.only_site, sites)) not in sites:
            remedy = f"Set --only-site to one of: {listed(sites)}."
            raise InputError(
                f'{self.data} has no site "{name}".{did_you_mean(name, sites)} '
                + (remedy if sites else "It names no sites, so leave --only-site out.")
            )
        entries = [entry for entry in listing.entries if entry.site == name]
        unlabelled = tuple(entry for entry in listing.unlabelled if entry.site == name)
        return replace(listing, entries=entries, unlabelled=unlabelled, sites=(name,))

    def require_changed_classes(self, labels: Collection[str], holder: str) -> None:
        """Refuse to change a class that is not there, since its name is probably misspelt."""
        for name, new in self.changes.items():
            if identity(name) not in map(identity, labels):
                setting = self.option("rename_classes" if new else "drop_classes")
                others = f" The classes there are {listed(sorted(labels))}." if labels else ""
                raise InputError(
                    f'{setting} names the class "{name}", which is not in {holder}.'
                    f"{did_you_mean(name, labels)}{others} Correct the name, or leave it out."
                )
