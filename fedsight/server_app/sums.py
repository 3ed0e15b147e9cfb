"""The weighted mean of what some sites hold, which is the step that every sum in a run takes.

`OpenSums` adds up what the sites have sent. Under secure aggregation they keep it back, and
`MaskedSums` has them add it up under masks, so that the server learns only the result.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray

from fedsight.algorithms import discriminant
from fedsight.algorithms.colours import COLOURS, COLOURS_SHAPE
from fedsight.algorithms.discriminant import SiteSums
from fedsight.algorithms.fixed_point import Layout
from fedsight.config import protocol
from fedsight.config.protocol import Introduction, Summand, SumRequest
from fedsight.core.arrays import Arrays, Matrix
from fedsight.core.errors import RunError, listed
from fedsight.evaluation.site_scores import Scores, TallyRequest
from fedsight.evaluation.task import Task
from fedsight.evaluation.totals import Shapes, joined, shapes_of_counts
from fedsight.server_app.site_grid import SiteGrid
from fedsight.training.bases.fedavg import SiteState, SiteUpdate, weighted_mean

# Each site's weight and the sums of its features. Under masks, the server has only the weight.
Parts = Mapping[str, SiteState]

# Under this name, which no site can have, the sites that mask their counts are assessed as one.
TOTAL = ""

logger = logging.getLogger(__name__)


class Mean(NamedTuple):
    """A weighted mean, and the share of each site that is in it."""

    arrays: Arrays
    shares: dict[str, float]


# A `Mean` whose arrays are made one at a time, since they take eight bytes for each value.
_LazyMean = tuple[Iterator[tuple[str, NDArray[np.float64]]], dict[str, float]]


class LostSumError(RunError):
    """Too many sites left for a masked sum. A run that can do without that sum may go on."""


class Sums(ABC):
    """Takes the weighted means of a run. `stage` is what messages call the present exchange.

    `same_as` names the sites of an earlier sum that had some of the same values in it. Under masks
    the new sum is over exactly those, because the difference would otherwise give a site away.
    """

    masked: ClassVar[bool]

    @abstractmethod
    def of_models(self, start: ArrayRecord, updates: Sequence[SiteUpdate], stage: str) -> Mean:
        """Average the models that the sites trained from `start`."""

    @abstractmethod
    def of_means(
        self, parts: Parts, shape: Sequence[int], stage: str, same_as: Collection[str] | None = None
    ) -> Mean:
        """Return `discriminant.terms_of_means`, for a head of the `shape` (C, d)."""

    @abstractmethod
    def of_covariances(self, parts: Parts, means: Matrix, stage: str) -> Mean:
        """Return `discriminant.terms_of_covariance`, around the (C, d) means of all the sites."""

    @abstractmethod
    def of_counts(
        self,
        task: Task,
        scores: Scores,
        asked: TallyRequest | None,
        stage: str,
        same_as: Collection[str] | None = None,
    ) -> tuple[Scores, Collection[str]]:
        """Return the scores with any withheld counts under `TOTAL`, and the sites in that total."""


class OpenSums(Sums):
    """The server has each site's part."""

    masked = False

    def of_models(self, start: ArrayRecord, updates: Sequence[SiteUpdate], stage: str) -> Mean:
        """Average one array at a time."""
        weights = [update.weight for update in updates]
        mean = {n: weighted_mean((u.model[n].numpy() for u in updates), weights) for n in start}
        return Mean(mean, normalised({update.site: update.weight for update in updates}))

    def of_means(
        self, parts: Parts, shape: Sequence[int], stage: str, same_as: Collection[str] | None = None
    ) -> Mean:
        """Add the sums as they came."""
        sums, shares = self._in_order(parts)
        return Mean(discriminant.terms_of_means(sums, np.array([*shares.values()])), shares)

    def of_covariances(self, parts: Parts, means: Matrix, stage: str) -> Mean:
        """Add the sums as they came."""
        sums, shares = self._in_order(parts)
        weights = np.array([*shares.values()])
        concentration = discriminant.concentration_of(weights)
        return Mean(discriminant.terms_of_covariance(sums, weights, means, concentration), shares)

    def of_counts(
        self,
        task: Task,
        scores: Scores,
        asked: TallyRequest | None,
        stage: str,
        same_as: Collection[str] | None = None,
    ) -> tuple[Scores, Collection[str]]:
        """Keep the sites apart, since the figures pool them."""
        return scores, ()

    @staticmethod
    def _in_order(parts: Parts) -> tuple[list[SiteSums], dict[str, float]]:
        shares = normalised({site: parts[site].weight for site in sorted(parts)})
        return [SiteSums(parts[site].arrays) for site in shares], shares


@dataclass(frozen=True)
class MaskedSums(Sums):
    """The server announces the weights, and each site scales its part before it masks it."""

    masked = True

    site_grid: SiteGrid
    quorum: int | None

    def of_models(self, start: ArrayRecord, updates: Sequence[SiteUpdate], stage: str) -> Mean:
        """Add the changes of the model, which fit the integers better than the models do."""
        model, weights = protocol.views_of(start), {u.site: u.weight for u in updates}
        changes, shares = self._mean("update", Layout.of_an_update(model), weights, stage)
        for name, change in changes:
            # A counter's mean is rounded later, as in an open run.
            dtype = model[name].dtype if model[name].dtype.kind == "f" else change.dtype
            model[name] = np.add(model[name], change, out=change).astype(dtype)
        return Mean(model, shares)

    def of_means(
        self, parts: Parts, shape: Sequence[int], stage: str, same_as: Collection[str] | None = None
    ) -> Mean:
        """Have the sites add their own terms."""
        shapes = discriminant.shapes_of_terms(*shape)[0] | {COLOURS: COLOURS_SHAPE}
        weights = {site: part.weight for site, part in parts.items()}
        terms, shares = self._mean("means", Layout.of_statistics(shapes), weights, stage, same_as)
        return Mean(dict(terms), shares)

    def of_covariances(self, parts: Parts, means: Matrix, stage: str) -> Mean:
        """Have the sites add their own terms, but for any that failed over the means."""
        _, shapes = discriminant.shapes_of_terms(*means.shape)
        missed = self.site_grid.missed
        weights = {s: part.weight for s, part in parts.items() if stage not in missed.get(s, ())}
        layout = Layout.of_statistics(shapes)
        terms, shares = self._mean("covariance", layout, weights, stage, given={"means": means})
        return Mean(dict(terms), shares)

    def of_counts(
        self,
        task: Task,
        scores: Scores,
        asked: TallyRequest | None,
        stage: str,
        same_as: Collection[str] | None = None,
    ) -> tuple[Scores, Collection[str]]:
        """Join the training sites. A site that only tests has sent its counts openly."""
        members = {site: own for site, own in scores.items() if self.site_grid.sites[site].trains}
        if not members:
            return scores, ()
        totals: Arrays = {}
        counted = same_as or ()
        # Each sum is four messages, and without a threshold no figure is by class in validation.
        if asked is None or task.has_thresholds or any(own.test for own in members.values()):
            exactly = (counted or members) if asked else None
            try:
                totals, counted = self.total(shapes_of_counts(task, asked), members, stage, exactly)
            except LostSumError as error:
                if task.has_thresholds:
                    raise
                lost = "figures by class" if asked else "calibration"
                logger.warning("Warning: the run goes on without its %s. %s", lost, error)
        others = {site: own for site, own in scores.items() if site not in members}
        return {TOTAL: joined(task, members.values(), totals), **others}, counted

    def total(
        self, shapes: Shapes, sites: Collection[str], stage: str, same_as: Collection[str] | None
    ) -> tuple[Arrays, Collection[str]]:
        """Return the total of the counts that the sites have kept back, and whose they are."""
        layout = Layout.of_statistics(shapes)
        means, counted = self._mean("counts", layout, dict.fromkeys(sites, 1), stage, same_as)
        return {name: len(counted) * mean for name, mean in means}, counted

    def _mean(
        self,
        of: Summand,
        layout: Layout,
        weights: Mapping[str, float],
        stage: str,
        same_as: Collection[str] | None = None,
        given: Arrays | None = None,
    ) -> _LazyMean:
        """Decide which sites must be in the sum, and whether its failure must stop the run."""
        least = self.quorum or len(weights)
        if same_as is not None:
            if (lost := set(same_as) - weights.keys()) or not same_as:
                raise LostSumError(
                    f"In {stage}, {listed(sorted(lost)) or 'a site'} left between two masked sums, "
                    "whose difference would give its counts away. Once it is back, --resume goes "
                    "on with the run in --out."
                )
            weights, least = {site: weights[site] for site in same_as}, len(same_as)
        # With less than a majority, two halves could each be asked for one of a site's secrets.
        threshold = max(least, len(weights) // 2 + 1, 2)
        try:
            return self._add(of, layout, weights, stage, threshold, given)
        except RunError as error:
            if self.quorum is None:
                raise
            raise LostSumError(str(error)) from None

    def _add(
        self,
        of: Summand,
        layout: Layout,
        by_site: Mapping[str, float],
        stage: str,
        threshold: int,
        given: Arrays | None,
    ) -> _LazyMean:
        """Run the four steps of SecAgg+, which numbers the sites from 1 and calls them parties."""
        # Importing it replaces Flower's masks.
        from fedsight.runtime.flower_internals import secagg

        names = sorted(by_site)
        parties = dict(enumerate(names, start=1))
        weights = [by_site[name] / max(by_site.values()) for name in names]
        images = [self.site_grid.sites[name].images_id for name in names]
        statistics = {protocol.STATISTICS: protocol.to_record(given)} if given else {}

        def exchange(
            steps: Mapping[int, RecordDict], take: Callable[[RecordDict], None]
        ) -> dict[int, RecordDict]:
            party_of = {parties[party]: party for party in steps}

            def request(site: str) -> RecordDict:
                party = party_of[site]
                asked = SumRequest(
                    of=of,
                    party=party,
                    present=[*steps],
                    sites=names,
                    images=images,
                    weights=weights,
                )
                return RecordDict({**steps[party], protocol.CONFIG: asked.pack(), **statistics})

            def check_reply(_: Introduction, reply: RecordDict) -> None:
                secagg.check_reply(next(iter(steps.values())), reply, layout.length)

            unasked = self.site_grid.sites.keys() - party_of.keys()
            replies = self.site_grid.ask_everyone(
                request, protocol.ADD_MASKED, stage, check_reply, unasked, lambda _, r: take(r)
            )
            return {party_of[site]: reply.content for site, reply in replies.items()}

        has_enough = len(names) >= threshold
        found = (
            secagg.secure_sum(parties, threshold, layout.length, exchange) if has_enough else None
        )
        if found is None:
            raise RunError(
                f"In {stage}, fewer than the {threshold} sites that secure aggregation needs "
                "were left. Once they are back, --resume goes on with the run in --out."
            )
        total, counted = found
        weight = sum(weights[party - 1] for party in counted)
        shares = {parties[party]: weights[party - 1] / weight for party in sorted(counted)}
        return layout.from_integers(total, weight, secagg.bits_for(len(names))), shares


def sums_among(site_grid: SiteGrid, masked: bool, quorum: int | None) -> Sums:
    """Return the way in which a run adds up what its sites hold."""
    return MaskedSums(site_grid, quorum) if masked else OpenSums()


def pool_features(
    sums: Sums,
    parts: Parts,
    shape: Sequence[int],
    stage: str,
    same_as: Collection[str] | None = None,
) -> Mean:
    """Return all that the closed-form head needs, which takes two means."""
    terms, shares = sums.of_means(parts, shape, stage, same_as)
    means, _ = discriminant.solve_for_means(terms)
    spread, counted = sums.of_covariances({site: parts[site] for site in shares}, means, stage)
    # If a site left in between, none has one share that it could take out for the forecast.
    return Mean(terms | spread, shares if counted.keys() == shares.keys() else {})


def normalised(weights: Mapping[str, float]) -> dict[str, float]:
    """Return the shares that follow from the sites' weights."""
    total = sum(weights.values())
    return {site: weight / total for site, weight in weights.items()}
