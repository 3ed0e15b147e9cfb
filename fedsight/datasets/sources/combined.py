"""Reading several sources as one, from a TOML file with a [[source]] table for each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from fedsight.config import key_of
from fedsight.config.groups import Layout, ManifestSettings, named_source
from fedsight.core.errors import InputError
from fedsight.core.names import identity, usual_spellings
from fedsight.core.text_files import beside, read_toml
from fedsight.datasets.catalogue import Listing, listed_twice
from fedsight.datasets.source import Source
from fedsight.datasets.sources.patients import group_at

_SUFFIX = ".toml"
_HINTS = {"format-version": "this fedsight reads version 1"}

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Table(ManifestSettings):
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
    source: list[_Table]

    @model_validator(mode="before")
    @classmethod
    def _require_tables(cls, document: dict[str, object]) -> dict[str, object]:
        tables, strays = document.get("source"), document.keys() - {"source", "format-version"}
        if strays or not (tables and isinstance(tables, list)):
            raise ValueError("begin each source with the line [[source]], above its keys")
        return document


def list_combined(source: Source, list_part: Callable[[Source], Listing]) -> Listing | None:
    """List the images of all the sources in a file, if it is named as such a file."""
    file = source.data
    if file.suffix.lower() != _SUFFIX or file.is_dir():
        return None
    for name in source.manifest_settings:
        raise InputError(
            f"{source.option(name)} cannot apply to all the sources in {file}. "
            f"Set {key_of(name)} in the [[source]] that needs it."
        )
    tables = read_toml(file, _Sources, _Table, _HINTS).source
    spelt = usual_spellings(table.site or "" for table in tables)
    parts = [_at_site(spelt[t.site or ""], list_part(_source_in(t, source)), file) for t in tables]
    _require_compatible(parts, file)
    listing = Listing.join(file, parts)
    return replace(listing, notes=(*listing.notes, *_shared_groups(parts)))


def _source_in(table: _Table, whole: Source) -> Source:
    file = whole.data
    data = beside(file, table.data)
    if named := named_source(Path(table.data)):
        library, name = named
        data = Path(f"{library}:{beside(file, name) if name.startswith(('.', '~')) else name}")
    if data.suffix.lower() == _SUFFIX or not (named or data.exists()):
        raise InputError(
            f"{file} names {data}, which is neither a folder of images nor a manifest. "
            "A path starts at that file's folder."
        )
    image_root = table.image_root and beside(file, table.image_root)
    source = replace(
        Source.of(data, table, table.layout),
        image_root=image_root,
        frames=whole.frames,
        subgroups=whole.subgroups,
    )
    return source.as_one_site() if table.site else source


def _at_site(site: str, listing: Listing, file: Path) -> Listing:
    """Give a source's images the site that its table names. Each site numbers its own patients."""
    if not site:
        return listing
    if len(listing.sites) > 1:
        raise InputError(
            f'{file} calls {listing.source.name} the site "{site}", but it has sites of its own. '
            'Remove site from its [[source]], or add site-column = "none".'
        )
    moved = listing.changed(lambda e: e._replace(site=site, group=group_at(site, e.group)))
    return replace(moved, sites=(site,))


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
    if twice := listed_twice(replace(part, unlabelled=()) for part in parts):
        path, first, second = twice
        raise InputError(
            f"In {file}, both {first} and {second} list {path}. Keep each image in one source."
        )
