"""What the server knows of the sites before round 1, wherever they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fedsight.config.protocol import RecipeInUse
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.scales import Scales
from fedsight.evaluation.subgroups import Division
from fedsight.runs.subgroups import SubgroupColumns
from fedsight.server_app.site_grid import SiteGrid

# What a checkpoint keeps of each partner site, as plain values by name.
SiteRegistrations = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Participants:
    """The sites that take part, and the facts about their data that a result states.

    Attributes
    ----------
    registrations
        What a checkpoint must keep of the sites, which `SiteSource.gather` takes back.
    federation
        The plan of a simulation. The server of partner sites has none.
    subgroups
        A simulation's columns of `--subgroups`, or how the partner sites agree to divide theirs.
    """

    site_grid: SiteGrid
    classes: tuple[str, ...]
    anchors: tuple[Path, ...]
    holdout: str | None
    skipped_images: int
    test_copies: int
    empty_sites: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    registrations: SiteRegistrations = field(default_factory=dict)
    federation: Federation | None = None
    scales: Scales | None = None
    subgroups: SubgroupColumns | Mapping[str, Division] = field(default_factory=dict)

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several findings, which are then the `classes`."""
        return any(site.has_findings for site in self.site_grid.sites.values())


class SiteSource(Protocol):
    """Where a run takes place: in a simulation, or at partner sites."""

    @property
    def data_id(self) -> str:
        """What the server can tell of the data, which a resumed run must find again."""

    def gather(self, earlier: SiteRegistrations) -> Participants:
        """Find and check the sites. A resumed run has those that it had `earlier`."""

    def switch(self, sites: Participants, recipe: RecipeInUse) -> Participants:
        """Have the sites that were gathered work under one of the candidates of `--tune auto`."""
