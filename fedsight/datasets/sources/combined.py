"""Reading several sources as one, from a TOML file with a [[source]] table for each."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from fedsight.config.common import (
    MANIFEST_SETTINGS,
    Layout,
    ManifestSettings,
    named_source,
)
from fedsight.config.fields import key_of
from fedsight.core.errors import InputError
from fedsight.core.names import identity, usual_spellings
from fedsight.core.toml_files import beside, read_toml
from fedsight.datasets.catalogue import Entry, Listing
from fedsight.datasets.sources.patients import group_at
from fedsight.datasets.sources.reading import list_data

SUFFIX = ".toml"

_HINTS = {"format-version": "this fedsight reads version 1"}

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Source(ManifestSettings):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    data: _Text
    site: _Text | None = None
    layout: Layout = "auto"
    image_root: Path | None = None  # Unlike the flag, it starts at the file's folder.

    def option(self, name: str) -> str:
        return f"{key_of(name)} in its [[source]]"


class _Sources(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=key_of)

    format_version: Literal[1] = 1
    source: list[_Source]

    @model_validator(mode="before")
    @classmethod
    def _require_tables(cls, document: dict[str, object]) -> dict[str, object]:
        tables, strays = document.get("source"), document.keys() - {"source", "format-version"}
        if strays or not (tables and isinstance(tables, list)):
            raise ValueError("begin each source with the line [[source]], above its keys")
        return document


def list_combined(data: Path, settings: ManifestSettings) -> Listing | None:
    """List the images of all the sources in a file, if it is named as such a file."""
    if data.suffix.lower() != SUFFIX or data.is_dir():
        return None
    for name in MANIFEST_SETTINGS:
        if getattr(settings, name):
            raise InputError(
                f"{settings.option(name)} cannot apply to all the sources in {data}. "
                f"Set {key_of(name)} in the [[source]] that needs it."
            )
    sources = read_toml(data, _Sources, _Source, _HINTS).source
    spelt = usual_spellings(source.site or "" for source in sources)
    parts = [
        _list_source(s.model_copy(update={"site": spelt[s.site or ""]}), data) for s in sources
    ]
    _require_compatible(parts, data)
    site_of = usual_spellings(site for part in parts for site in part.sites) | {"": ""}
    return Listing(
        data,
        [entry._replace(site=site_of[entry.site]) for part in parts for entry in part.entries],
        tuple(dict.fromkeys(filter(None, site_of.values()))),
        (*(f"{p.source.name}: {note}" for p in parts for note in p.notes), *_shared_groups(parts)),
        tuple(f"{part.source.name}: {line}" for part in parts for line in part.columns),
        tuple(path for part in parts for path in (part.source, *part.parts)),
        tuple(entry for part in parts for entry in part.unlabelled),
    )


def _list_source(source: _Source, file: Path) -> Listing:
    data = beside(file, source.data)
    if named := named_source(Path(source.data)):
        library, name = named
        data = Path(f"{library}:{beside(file, name) if name.startswith(('.', '~')) else name}")
    if data.suffix.lower() == SUFFIX or not (named_source(data) or data.exists()):
        raise InputError(
            f"{file} names {data}, which is neither a folder of images nor a manifest. "
            "A path starts at that file's folder."
        )
    if source.image_root:
        source = source.model_copy(update={"image_root": beside(file, source.image_root)})
    layout = "classes" if source.site and data.is_dir() else source.layout
    listing = list_data(data, layout, source)
    if not source.site:
        return listing
    if len(listing.sites) > 1:
        raise InputError(
            f'{file} calls {data.name} the site "{source.site}", but it has sites of its own. '
            'Remove site from its [[source]], or add site-column = "none".'
        )

    def at_the_site(entry: Entry) -> Entry:
        # Each hospital numbers its own patients.
        site = source.site or ""
        return entry._replace(site=site, group=group_at(site, entry.group))

    return replace(
        listing,
        entries=list(map(at_the_site, listing.entries)),
        sites=(source.site,),
        unlabelled=tuple(map(at_the_site, listing.unlabelled)),
    )


def _shared_groups(parts: list[Listing]) -> Iterator[str]:
    """Warn of a group's name in two sources, which may be one patient or two."""
    groups = [{identity(entry.group) for entry in part.entries} - {""} for part in parts]
    for (first, own), (second, others) in combinations(zip(parts, groups, strict=True), 2):
        if shared := own & others:
            yield (
                f"{first.source.name} and {second.source.name} share {len(shared):,} names of "
                "groups, and each counts as one group. If they number their own patients, give "
                "each source its site."
            )


def _require_compatible(parts: list[Listing], file: Path) -> None:
    if any(part.sites for part in parts):
        for part in (part for part in parts if not part.sites):
            raise InputError(
                f"In {file}, {part.source.name} has no site, though another source does. "
                'Add a line such as site = "lyon" to its [[source]].'
            )
    first_part: dict[Path, Listing] = {}
    for part in parts:
        for entry in part.entries:
            if (first := first_part.setdefault(entry.path, part)) is not part:
                raise InputError(
                    f"In {file}, both {first.source.name} and {part.source.name} list "
                    f"{entry.path}. Keep each image in one source."
                )
