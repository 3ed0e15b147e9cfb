"""The rounds of `ga` and `plain`, in a run and in a sweep alike.

The loop is the strategy's own `start`, as in any Flower app. The app's part lies in the grid that
it passes, which checks the replies, and in the function that `start` calls after each round.
"""

import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import Strategy
from torch import nn

from fedsight.config import Settings, protocol
from fedsight.config.protocol import Introduction, TrainReport, TrainRequest
from fedsight.config.registry import BASES, METHODS
from fedsight.core.errors import DivergenceError, RunError
from fedsight.models.classifier import trained_parameters
from fedsight.runs.formats import RoundRecord, TrainedRound
from fedsight.runtime.flower_internals.messages import SynchronousGrid
from fedsight.server_app.reply_validation import ReplyValidator, has_diverged, weight_limit
from fedsight.server_app.secure_aggregation import SecureAveraging
from fedsight.server_app.selection import History, Round, Validation, pool_finite
from fedsight.server_app.site_grid import SiteGrid, UnusableReplyError
from fedsight.strategies import GeneralizationAdjustment
from fedsight.training.bases.discriminant import Discriminant, PooledSums
from fedsight.training.bases.fedavg import Averaging


class Rounds:
    """A run's strategy and its history, which together are all that a checkpoint must hold.

    Parameters
    ----------
    network
        The part of the classifier that the sites train.
    request
        What the sites are asked for in each round.
    on_record
        Gets each round's record, once the round's model has been validated.
    """

    def __init__(
        self,
        site_grid: SiteGrid,
        settings: Settings,
        network: nn.Module,
        request: TrainRequest,
        on_record: Callable[[RoundRecord], None] | None = None,
    ) -> None:
        settings.check_weight_limits(len(site_grid.training_sites))
        aggregation = pkgutil.resolve_name(BASES[settings.base].aggregation)
        self.site_grid = site_grid
        self.settings = settings
        names = set(trained_parameters(network))
        self.secure = None
        if settings.secure_aggregation:
            self.secure = SecureAveraging(settings, names, site_grid)
            request = request.model_copy(update={"send_sums": settings.closed_form})
        self.base: Averaging = self.secure or aggregation(settings, names)
        wrap = METHODS[settings.method].strategy
        self.strategy: Strategy = (
            pkgutil.resolve_name(wrap)(self.base, settings) if wrap else self.base
        )
        self.ga = self.strategy if isinstance(self.strategy, GeneralizationAdjustment) else None
        if self.secure and self.ga:  # A site would refuse weights that leave it almost alone.
            floor = min(protocol.LEAST_WEIGHT_RATIO, 0.5 / len(site_grid.training_sites))
            self.ga.min_weight = max(self.ga.min_weight, floor)
        self.history = History(settings, on_record)
        self._request = request

    def pooled_sums(self) -> PooledSums | None:
        """Return the sums on the frozen encoder, with the first round's weights, if they came."""
        if isinstance(self.base, Discriminant):
            return PooledSums.of(self.base.sums, equally=self.settings.uses_ga)
        return self.secure.pooled if self.secure else None

    def run(self, model: ArrayRecord, after_round: Callable[[], None] | None = None) -> None:
        """Run the rounds that are left, from this model. `history.latest` is then the last."""
        done, total = self.base.rounds_before, self.settings.rounds
        stage_name = "head round" if self._request.head_only else "round"
        grid = RoundGrid(self.site_grid, self.settings, self.base, stage_name)

        def between_rounds(server_round: int, model: ArrayRecord) -> None:
            number = done + server_round
            if server_round:  # Flower also calls this before the first round.
                self.history.add(Round(self._figures(number, grid.reports), model), grid.validation)
                if after_round:
                    after_round()
            if number < total:
                grid.begin_round(number + 1, model)
                self.base.site_of_node = self.site_grid.names  # A site may be back on another node.
                if self.secure:
                    self.secure.stage = f"{stage_name} {number + 1}"

        if done == total:
            return
        config = ConfigRecord(dict(self._request.pack()))
        self.strategy.start(
            grid, model, total - done, train_config=config, evaluate_fn=between_rounds
        )

    def _figures(self, number: int, reports: Mapping[str, TrainReport]) -> TrainedRound:
        images = sum(report.num_examples for report in reports.values())
        left_out = [site for site in self.site_grid.training_sites if site not in self.base.shares]
        return TrainedRound(
            round=number,
            train_loss=sum(r.num_examples / images * r.train_loss for r in reports.values()),
            weights=self.ga.weights if self.ga else self.base.shares,
            gaps=self.ga.gaps if self.ga else None,
            left_out=left_out or None,
        )


def with_ga(base: Averaging, settings: Settings) -> GeneralizationAdjustment:
    """Return the strategy of the method `ga`."""
    return GeneralizationAdjustment(
        base,
        settings.step_size,
        decay=settings.step_decay,
        min_weight=settings.min_weight,
        max_weight=settings.max_weight,
        validate=False,  # `RoundGrid` does it, since `plain` needs the same checks.
    )


class RoundGrid(SynchronousGrid):
    """The grid of the training rounds. It returns only replies that are fit to be aggregated.

    Attributes
    ----------
    reports
        The reports of the sites that counted in the latest round.
    validation
        The pooled validation of the model that the latest round began with.
    """

    def __init__(
        self,
        site_grid: SiteGrid,
        settings: Settings,
        base: Averaging,
        stage_name: str,
    ) -> None:
        self.reports: dict[str, TrainReport] = {}
        self.validation: Validation
        self._site_grid = site_grid
        self._settings = settings
        self._base = base
        self._stage_name = stage_name
        self._next_round: tuple[int, ArrayRecord] | None = None

    def begin_round(self, number: int, model: ArrayRecord) -> None:
        """Wait for enough sites to be connected, and expect the train messages of a round."""
        self._site_grid.wait_for_sites()
        self._next_round = number, model

    def get_node_ids(self) -> list[int]:
        """Return the nodes of the training sites that are connected."""
        return self._site_grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Exchange the round's train messages. The time limit is that of the settings."""
        requests = list(messages)
        if self._next_round is None:  # Flower's evaluation, for which a base writes no messages.
            if requests:
                raise RunError("A method's strategy may send only the base's train messages.")
            return iter(())
        (number, model), self._next_round = self._next_round, None
        stage, names = f"{self._stage_name} {number}", self._site_grid.names
        validator = ReplyValidator.of(self._settings, model)
        configs = {names[m.metadata.dst_node_id]: m.content[protocol.CONFIG] for m in requests}

        def check_reply(site: Introduction, content: RecordDict) -> None:
            name = str(content.config_records[protocol.SITE][protocol.SITE_NAME])
            asked = TrainRequest.unpack(configs[name])
            validator.check_update(site, content, model, asked)

        replies = self._site_grid.ask_trainers(requests, stage, check_reply, self._base.receive)
        if self._settings.secure_aggregation:  # A strategy expects a model in each reply.
            for number_of_site, reply in enumerate(replies.values()):
                stand_in = protocol.to_record({"withheld": np.array([number_of_site])})
                reply.content = RecordDict({**reply.content, protocol.ARRAYS: stand_in})
        reports = {
            site: TrainReport.unpack(reply.content[protocol.METRICS])
            for site, reply in replies.items()
        }
        self.validation = pool_finite(reports, number - 1)

        diverged = self._diverged(replies, reports, model)
        if len(diverged) == len(replies):
            raise DivergenceError(f"In {stage}, no site's loss and model stayed within bounds")
        self._site_grid.leave_out(diverged, stage)
        self.reports = {site: report for site, report in reports.items() if site not in diverged}
        # Flower would keep a list, with every site's model, until the next round's had come too.
        return iter([replies[site] for site in self.reports])

    def _diverged(
        self, replies: Mapping[str, Message], reports: Mapping[str, TrainReport], model: ArrayRecord
    ) -> dict[str, UnusableReplyError]:
        names = self._base.parameter_names
        # A closed form is as large as the classes are tight, and does not grow from the last model.
        limit = math.inf if self._settings.closed_form else weight_limit(model, names)
        return {
            site: UnusableReplyError(
                f'Site "{site}" is left out, because its loss or model has diverged.'
            )
            for site, reply in replies.items()
            if has_diverged(
                reports[site], reply.content.array_records[protocol.ARRAYS], names, limit
            )
        }
