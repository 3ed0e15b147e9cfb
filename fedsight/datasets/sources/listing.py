"""What a reader of any layout finds: files, and the names that the data gives them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedsight.names import Split


class Entry(NamedTuple):
    """One image. "" or None stands for what the data does not say."""

    path: Path
    label: str
    site: str = ""
    split: Split | None = None
    group: str = ""


@dataclass(frozen=True)
class Listing:
    """The entries of a source, each file once, in an order that is the same on every machine.

    `sites` adds those that may have no image. `notes` are warnings about how the source was read,
    and `columns` are sentences that say which of a table's columns were taken for what.
    """

    source: Path
    entries: list[Entry]
    sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
