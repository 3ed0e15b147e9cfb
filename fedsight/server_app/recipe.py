"""What the server must know of the settings to run some rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from fedsight.config import Settings
from fedsight.config.registry import BASES, METHODS, Base, Method
from fedsight.server_app.site_grid import SiteGrid


@dataclass(frozen=True)
class Recipe:
    """A number of rounds under one method and one base.

    Attributes
    ----------
    measure_gap
        The sites report the two losses that GA needs.
    by_class
        The round to keep is chosen by balanced accuracy, so the sites validate by class.
    head
        The rounds that fit the head alone before these, if there are any.
    head_only
        These are such rounds.
    name
        What messages and result.json call each of them, before its number.
    """

    method: Method
    base: Base
    rounds: int
    average_rounds: int
    learning_rate_in: Callable[[int], float]
    momentum: float
    step_size: float
    step_decay: bool
    step_damping: bool
    min_weight: float
    max_weight: float
    measure_gap: bool
    by_class: bool
    tunes_encoder: bool
    head: Self | None = None
    head_only: bool = False
    has_findings: bool = False
    name: str = "round"

    @classmethod
    def of(cls, settings: Settings, site_grid: SiteGrid) -> Self:
        """Return the recipe of a run among these sites."""
        settings.check_weight_limits(len(site_grid.training_sites))
        head = None
        if settings.fits_the_head_first:
            from_sums = settings.head_rounds is None and all_send_sums(site_grid)
            head = cls.of(settings.for_fitting_the_head(from_sums), site_grid)
        return cls(
            method=METHODS[settings.method],
            base=BASES[settings.base],
            rounds=settings.rounds,
            average_rounds=settings.average_rounds,
            learning_rate_in=settings.learning_rate_in,
            momentum=settings.momentum,
            step_size=settings.step_size,
            step_decay=settings.step_decay,
            step_damping=settings.step_damping,
            min_weight=settings.min_weight,
            max_weight=settings.max_weight,
            measure_gap=settings.uses_ga,
            by_class=settings.select_by == "balanced-accuracy",
            tunes_encoder=not settings.frozen,
            has_findings=any(site.has_findings for site in site_grid.sites.values()),
            head=head and replace(head, head_only=True, name="head round"),
        )

    def stage(self, number: int) -> str:
        """Return what messages and result.json call a round."""
        return f"{self.name} {number}"


def all_send_sums(site_grid: SiteGrid) -> bool:
    """Tell whether every training site's limits let it send the sums of its features."""
    return all(site_grid.sites[name].sends_sums for name in site_grid.training_sites)
