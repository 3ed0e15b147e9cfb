"""The server's part in secure aggregation, under which it learns only weighted means over sites.

A site first trains, and reports its losses but no model. GA turns those into weights as ever. The
server announces the weights, and each site scales its update by its own before it masks it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedsight.algorithms import discriminant
from fedsight.algorithms.fixed_point import Layout, from_integers
from fedsight.config import Settings, protocol
from fedsight.config.protocol import Introduction, Summand, SumRequest
from fedsight.core.arrays import Arrays
from fedsight.core.errors import RunError
from fedsight.server_app.site_grid import SiteGrid
from fedsight.training.bases.discriminant import PooledSums
from fedsight.training.bases.fedavg import Averaging, SiteState

# Under this name, which no site can have, a checkpoint keeps the pooled sums.
_POOLED = ""


@dataclass(frozen=True)
class SecureMean:
    """Takes means over the sites that have `weights`, in one stage of a run."""

    site_grid: SiteGrid
    quorum: int | None
    stage: str
    weights: Mapping[str, float]

    def take(
        self, of: Summand, layout: Layout, given: Arrays | None = None
    ) -> tuple[Arrays, dict[str, float]]:
        """Return the mean of what the sites have kept, and the shares of those that are in it."""
        from fedsight.runtime.flower_internals import (
            secagg,  # Importing it replaces Flower's masks.
        )

        sites = dict(enumerate(sorted(self.weights), start=1))
        largest = max(self.weights.values())
        weights = [self.weights[site] / largest for site in sites.values()]
        # With less than a majority, two halves could each be asked for one of a site's secrets.
        threshold = max(self.quorum or len(sites), len(sites) // 2 + 1, 2)

        names = list(sites.values())
        images = [self.site_grid.sites[name].images_id for name in names]
        statistics = {protocol.STATISTICS: protocol.to_record(given)} if given else {}

        def exchange(stages: Mapping[int, RecordDict]) -> dict[int, RecordDict]:
            party_of = {sites[party]: party for party in stages}

            def request(site: str) -> RecordDict:
                asked = SumRequest(
                    of=of,
                    party=party_of[site],
                    present=list(stages),
                    sites=names,
                    images=images,
                    weights=weights,
                )
                stage = stages[party_of[site]]
                return RecordDict({**stage, protocol.CONFIG: asked.pack(), **statistics})

            def check_reply(_: Introduction, reply: RecordDict) -> None:
                secagg.check_reply(next(iter(stages.values())), reply, layout.length)

            arrived: list[RecordDict] = []

            def receive(_: str, reply: RecordDict) -> None:
                if arrived:
                    secagg.move_masked_vector(arrived[-1], reply)
                arrived.append(reply)

            unasked = self.site_grid.sites.keys() - party_of.keys()
            replies = self.site_grid.ask_everyone(
                request, protocol.ADD_MASKED, self.stage, check_reply, unasked, receive
            )
            return {party_of[site]: reply.content for site, reply in replies.items()}

        found = secagg.secure_sum(sites, threshold, exchange) if len(sites) >= threshold else None
        if found is None:
            raise RunError(
                f"In {self.stage}, fewer than the {threshold} sites that secure aggregation needs "
                "were left. Once they are back, --resume goes on with the run in --out."
            )
        total, counted = found
        weight = sum(weights[party - 1] for party in counted)
        mean = from_integers(total, secagg.bits_for(len(sites)), layout.digits) / weight
        return layout.unflatten(mean), {sites[p]: weights[p - 1] / weight for p in sorted(counted)}

    def terms_of_means(self, num_classes: int, width: int) -> tuple[Arrays, dict[str, float]]:
        """Return what `discriminant.terms_of_means` would, and the shares of the sites in it."""
        shapes, _ = discriminant.shapes_of_terms(num_classes, width)
        return self.take("means", Layout.of_statistics(shapes))

    def pool(self, num_classes: int, width: int) -> PooledSums:
        """Return what `PooledSums.of` would, from two means."""
        terms, shares = self.terms_of_means(num_classes, width)
        given = {"means": discriminant.solve_for_means(terms)[0]}
        layout = Layout.of_statistics(discriminant.shapes_of_terms(num_classes, width)[1])
        remaining = {s: self.weights[s] for s in shares if not self._has_missed(s)}
        spread, counted = replace(self, weights=remaining).take("covariance", layout, given)
        # If a site left in between, none has one share that it could take out for the forecast.
        return PooledSums(terms | spread, shares if counted.keys() == shares.keys() else {})

    def _has_missed(self, site: str) -> bool:
        return self.stage in self.site_grid.missed.get(site, ())


class SecureAveraging(Averaging):
    """FedAvg's mean, or the discriminant, from replies that hold no model.

    Attributes
    ----------
    stage
        What messages call the present round.
    """

    def __init__(
        self, settings: Settings, parameter_names: Collection[str], site_grid: SiteGrid
    ) -> None:
        super().__init__(settings, parameter_names)
        self.stage = ""
        self._site_grid, self._quorum = site_grid, settings.quorum

    @property
    def pooled(self) -> PooledSums | None:
        """The sums on the frozen encoder. A checkpoint keeps them, so they are added only once."""
        arrays = self.sites[_POOLED].arrays if _POOLED in self.sites else {}
        if "mass" not in arrays:  # A checkpoint of format 2 has only the classes.
            return None
        shares = {name: site.weight for name, site in self.sites.items() if name != _POOLED}
        return PooledSums(dict(arrays), shares)

    def keep(self, pooled: PooledSums) -> None:
        """Set `pooled`."""
        self.sites = {name: SiteState(share, {}) for name, share in pooled.shares.items()}
        self.sites[_POOLED] = SiteState(0, pooled.totals)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Have the sites that replied add up what they have kept, by the replies' weights."""
        weights = {update.site: update.weight for update in map(self._read, replies)}
        mean = SecureMean(self._site_grid, self._quorum, self.stage, weights)
        model = protocol.from_record(self.global_model)
        if self.recipe.closed_form:
            self.keep(pooled := mean.pool(*model["head.weight"].shape))
            self.shares = pooled.shares or {
                s: w / sum(weights.values()) for s, w in weights.items()
            }
            head = discriminant.as_head(discriminant.classes_of(pooled.totals))
            return protocol.to_record(head), None
        change, self.shares = mean.take("update", Layout.of_an_update(model))
        moved = protocol.to_record({name: array + change[name] for name, array in model.items()})
        return protocol.restore_dtypes(moved, self.global_model), None
