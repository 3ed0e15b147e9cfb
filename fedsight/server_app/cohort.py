"""What the server knows of the sites before round 1, wherever they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fedsight.server_app.roster import Roster

# What a checkpoint keeps of each partner site, as plain values by name.
Enlistments = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Cohort:
    """The sites that take part, and the facts about their data that a result states."""

    roster: Roster
    classes: tuple[str, ...]
    anchors: tuple[Path, ...]
    holdout: str | None
    skipped_images: int
    test_copies: int
    empty_sites: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    enlistments: Enlistments = field(default_factory=dict)
    dealt: bool = False


class Venue(Protocol):
    """Where a run takes place: in a simulation, or at partner sites."""

    @property
    def data_id(self) -> str:
        """What the server can tell of the data, which a resumed run must find again."""

    def gather(self, earlier: Enlistments) -> Cohort:
        """Find and check the sites. A resumed run has those that it had `earlier`."""
