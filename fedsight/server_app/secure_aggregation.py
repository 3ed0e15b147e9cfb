"""The server's part in secure aggregation, under which it learns only weighted means over sites.

A site first trains, and reports its losses but no model. GA turns those into weights as ever. The
server announces the weights, and each site scales its update by its own before it masks it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedsight import discriminant, protocol
from fedsight.arrays import Arrays
from fedsight.bases.fedavg import Averaging, SiteState
from fedsight.config import Settings
from fedsight.errors import RunError
from fedsight.fixed_point import Layout, from_integers
from fedsight.protocol import Introduction, Summand, SumRequest
from fedsight.quotient.linalg import unpack_symmetric
from fedsight.quotient.moments import Gaussians
from fedsight.server_app.site_grid import SiteGrid

# Under this name, which no site can have, a checkpoint keeps the pooled statistics.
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
        from fedsight.flower_internals import secagg  # Importing it replaces Flower's masks.

        sites = dict(enumerate(sorted(self.weights), start=1))
        largest = max(self.weights.values())
        weights = [self.weights[site] / largest for site in sites.values()]
        # With less than a majority, two halves could each be asked for one of a site's secrets.
        threshold = max(self.quorum or len(sites), len(sites) // 2 + 1, 2)

        statistics = {protocol.STATISTICS: protocol.to_record(given)} if given else {}

        def exchange(stages: Mapping[int, RecordDict]) -> dict[int, RecordDict]:
            party_of = {sites[party]: party for party in stages}

            def request(site: str) -> RecordDict:
                asked = SumRequest(of=of, party=party_of[site], weights=weights)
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

    def pool(self, num_classes: int, width: int) -> tuple[Gaussians, Arrays, dict[str, float]]:
        """Do what `discriminant.pool` does, in two means. Also return the first one's terms."""
        layout = Layout.of_statistics(discriminant.shapes_of_terms(num_classes, width))
        terms, shares = self.take("means", layout)
        means, held = discriminant.solve_for_means(terms)
        layout = Layout.of_statistics({"covariance": (width * (width + 1) // 2,)})
        remaining = {s: share for s, share in shares.items() if not self._has_missed(s)}
        spread, _ = replace(self, weights=remaining).take("covariance", layout, {"means": means})
        return Gaussians(means, unpack_symmetric(spread["covariance"], width), held), terms, shares

    def _has_missed(self, site: str) -> bool:
        return self.stage in self.site_grid.missed.get(site, ())


class SecureAveraging(Averaging):
    """FedAvg's mean, or the discriminant, from replies that hold no model.

    Attributes
    ----------
    stage
        What messages call the present round.
    terms
        Under the discriminant, the weighted mean of the sites' `terms_of_means`.
    """

    def __init__(
        self, settings: Settings, parameter_names: Collection[str], site_grid: SiteGrid
    ) -> None:
        super().__init__(settings, parameter_names)
        self.stage = ""
        self.terms: Arrays = {}
        self._site_grid, self._quorum = site_grid, settings.quorum

    @property
    def statistics(self) -> Arrays | None:
        """The classes that the discriminant has pooled, as they are sent and stored."""
        return dict(self.sites[_POOLED].arrays) if _POOLED in self.sites else None

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Have the sites that replied add up what they have kept, by the replies' weights."""
        weights = {update.site: update.weight for update in map(self._read, replies)}
        mean = SecureMean(self._site_grid, self._quorum, self.stage, weights)
        model = protocol.from_record(self.global_model)
        if self.recipe.closed_form:
            classes, self.terms, self.shares = mean.pool(*model["head.weight"].shape)
            self.sites[_POOLED] = SiteState(0, discriminant.to_arrays(classes))
            return protocol.to_record(discriminant.as_head(classes)), None
        change, self.shares = mean.take("update", Layout.of_an_update(model))
        moved = protocol.to_record({name: array + change[name] for name, array in model.items()})
        return protocol.restore_dtypes(moved, self.global_model), None
