"""One round of `ga` or `plain` after another, each in one exchange."""

import math
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, Message
from torch import nn

from fedsight import protocol
from fedsight.artifacts.formats import TrainedRound
from fedsight.bases.discriminant import Discriminant
from fedsight.bases.fedavg import Averaging, SiteState
from fedsight.config import Settings
from fedsight.discriminant import SiteSums
from fedsight.errors import DivergenceError, RunError
from fedsight.protocol import TrainReport, TrainRequest
from fedsight.registry import BASES
from fedsight.server_app.reply_validation import ReplyValidator, has_diverged, weight_limit
from fedsight.server_app.selection import Validation, pool_finite
from fedsight.server_app.site_grid import SiteGrid
from fedsight.strategies import GeneralizationAdjustment
from fedsight.strategies.ga_round import recall


@dataclass(frozen=True)
class Round:
    """A finished round, and the model that it made."""

    figures: TrainedRound
    arrays: ArrayRecord

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self.figures.round


class Rounds:
    """The run's strategy, and all that it remembers from one round to the next."""

    def __init__(
        self, site_grid: SiteGrid, settings: Settings, network: nn.Module, request: TrainRequest
    ) -> None:
        settings.check_weight_limits(len(site_grid.training_sites))
        aggregation = pkgutil.resolve_name(BASES[settings.base].aggregation)
        self.site_grid = site_grid
        self.base: Averaging = aggregation(settings, {n for n, _ in network.named_parameters()})
        self.local_losses: dict[str, float] = {}
        self._ga = _adjusting(self.base, settings) if settings.method == "ga" else None
        self._settings = settings
        self._request = request

    @property
    def sums(self) -> dict[str, SiteSums]:
        """The sums that the sites have sent, which only the discriminant asks for."""
        return self.base.sums if isinstance(self.base, Discriminant) else {}

    def run(self, model: ArrayRecord, after: int = 0) -> Iterator[tuple[Round, Validation]]:
        """Yield each round as it ends, with the validation of the model that it began with."""
        for number in range(after + 1, self._settings.rounds + 1):
            finished, incoming = self._exchange(number, model)
            model = finished.arrays
            yield finished, incoming

    def restore(
        self, weights: dict[str, float], local_losses: dict[str, float], sites: dict[str, SiteState]
    ) -> None:
        """Take on the memory of rounds that an earlier process ran."""
        self.local_losses = dict(local_losses)
        self.base.sites = dict(sites)
        if self._ga:
            recall(self._ga, weights, local_losses)

    def _exchange(self, number: int, model: ArrayRecord) -> tuple[Round, Validation]:
        strategy = self._ga or self.base
        occasion = f"{'head round' if self._request.head_only else 'round'} {number}"
        self.site_grid.wait_for_sites()
        self.base.site_of_node = self.site_grid.names  # A site may be back on another node.
        asked = self._request.model_copy(update={"send_sums": self.base.lacks_sums(self.site_grid)})
        replies = self.site_grid.ask_trainers(
            strategy.configure_train(
                number, model, ConfigRecord(dict(asked.pack())), self.site_grid
            ),
            occasion,
            partial(
                ReplyValidator.of(self._settings, model).check_update, model=model, asked=asked
            ),
        )
        reports = {
            site: TrainReport.unpack(reply.content[protocol.METRICS])
            for site, reply in replies.items()
        }
        incoming = pool_finite(reports, number - 1)
        sound = self._without_diverged(replies, reports, model, occasion)
        aggregated, _ = strategy.aggregate_train(number, sound.values())
        if aggregated is None:
            raise RunError(f"Round {number} made no model. Flower's log may give the cause.")

        images = sum(reports[site].num_examples for site in sound)
        shares = {site: reports[site].num_examples / images for site in sound}
        figures = TrainedRound(
            round=number,
            train_loss=sum(share * reports[site].train_loss for site, share in shares.items()),
            weights=self._ga.weights if self._ga else shares,
            gaps=self._advance_gaps({site: reports[site] for site in sound}) or None,
            left_out=[site for site in self.site_grid.training_sites if site not in sound] or None,
        )
        return Round(figures, aggregated), incoming

    def _without_diverged(
        self,
        replies: Mapping[str, Message],
        reports: Mapping[str, TrainReport],
        model: ArrayRecord,
        occasion: str,
    ) -> dict[str, Message]:
        names = self.base.parameter_names
        # A closed form is as large as the classes are tight, and does not grow from the last model.
        limit = math.inf if self._settings.closed_form else weight_limit(model, names)
        diverged = {
            site: RunError(f'Site "{site}" is left out, because its loss or model has diverged.')
            for site, reply in replies.items()
            if has_diverged(
                reports[site], reply.content.array_records[protocol.ARRAYS], names, limit
            )
        }
        if len(diverged) == len(replies):
            raise DivergenceError(f"In {occasion}, no site's loss and model stayed within bounds")
        self.site_grid.go_on_without(diverged, occasion)
        return {site: reply for site, reply in replies.items() if site not in diverged}

    def _advance_gaps(self, reports: Mapping[str, TrainReport]) -> dict[str, float]:
        """Return the gaps of the sites that measured them, under any method; note their losses."""
        gaps = {}
        for site, report in reports.items():
            if report.loss_before is not None and report.loss_after is not None:
                gaps[site] = report.loss_before - self.local_losses.get(site, report.loss_before)
                self.local_losses[site] = report.loss_after
        return gaps


def _adjusting(base: Averaging, settings: Settings) -> GeneralizationAdjustment:
    return GeneralizationAdjustment(
        base,
        settings.step_size,
        num_rounds=settings.rounds,
        decay=settings.step_decay,
        min_weight=settings.min_weight,
        max_weight=settings.max_weight,
    )
