"""In a masked run, the training sites' counts by class reach the server only as totals."""

import logging
from dataclasses import dataclass

from fedsight.algorithms.fixed_point import Layout
from fedsight.config import Settings
from fedsight.core.arrays import Arrays
from fedsight.core.errors import RunError, listed
from fedsight.evaluation.site_scores import Scores, TallyRequest
from fedsight.evaluation.task import Task
from fedsight.evaluation.totals import joined, shapes_of_counts
from fedsight.server_app.secure_aggregation import SecureMean
from fedsight.server_app.site_grid import SiteGrid

# Under this name, which no site can have, the sites that mask are assessed as one.
TOTAL = ""

logger = logging.getLogger(__name__)


@dataclass
class MaskedCounts:
    """Takes the sums of one `stage`. `counted` are the sites in the first, which calibrates."""

    site_grid: SiteGrid
    settings: Settings
    task: Task
    stage: str
    counted: frozenset[str] = frozenset()

    def name_for(self, site: str) -> str:
        """Return the name under which a site is assessed."""
        masks = self.settings.secure_aggregation and self.site_grid.sites[site].trains
        return TOTAL if masks else site

    def join(self, scores: Scores, asked: TallyRequest | None) -> Scores:
        """Return the latest scores, with one entry for all the sites that mask."""
        members = {site: own for site, own in scores.items() if self.name_for(site) == TOTAL}
        if not members:
            return scores
        totals, sets_threshold = {}, self.settings.positive is not None
        # Each sum is four messages, and without a threshold no figure is by class in validation.
        if asked is None or sets_threshold or any(own.test for own in members.values()):
            try:
                totals = self._add(frozenset(members), asked)
            except RunError as error:
                if sets_threshold or self.settings.quorum is None:
                    raise
                lost = "figures by class" if asked else "calibration"
                logger.warning("Warning: the run goes on without its %s. %s", lost, error)
        others = {site: own for site, own in scores.items() if site not in members}
        return {TOTAL: joined(members.values(), totals), **others}

    def _add(self, sites: frozenset[str], asked: TallyRequest | None) -> Arrays:
        if lost := self.counted - sites:
            raise RunError(
                f"In {self.stage}, {listed(sorted(lost))} left between two masked sums, whose "
                "difference would give its counts away. Once it is back, --resume goes on with "
                "the run in --out."
            )
        quorum = None if asked else self.settings.quorum
        layout = Layout.of_statistics(shapes_of_counts(self.task, asked))
        adder = SecureMean(self.site_grid, quorum, self.stage, dict.fromkeys(sites, 1))
        means, shares = adder.take("counts", layout)
        self.counted = frozenset(shares)
        return {name: len(shares) * mean for name, mean in means.items()}
