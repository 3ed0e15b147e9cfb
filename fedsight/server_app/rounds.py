"""The rounds of `ga` and `plain`, in a run and in a sweep alike."""

import math
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import Strategy
from torch import nn

from fedsight.config import protocol
from fedsight.config.protocol import Introduction, TrainReport, TrainRequest
from fedsight.core.errors import DivergenceError, RunError
from fedsight.models.classifier import get_weights, trained_parameters
from fedsight.runs.formats import TrainedRound
from fedsight.runtime.flower_internals.messages import SynchronousGrid
from fedsight.server_app.aggregation import Aggregation, ClosedForm
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.reply_validation import check_update, has_diverged, weight_limit
from fedsight.server_app.selection import History, pool_finite
from fedsight.server_app.site_grid import Receiver, SiteGrid, UnusableReplyError
from fedsight.server_app.sums import Mean, Sums
from fedsight.strategies import GeneralizationAdjustment
from fedsight.training.bases.fedavg import SiteState


@dataclass(frozen=True, kw_only=True)
class RoundState(History):
    """All that the next round follows from, and so all that a checkpoint holds. Sites keep nothing.

    Attributes
    ----------
    parameter_names
        The arrays of the model that training moves. The others are buffers.
    local_losses
        GA's memory of each site's loss on its own model. Its weights and gaps are in `latest`.
    sites
        The base's memory of each site.
    pooled
        See `Aggregation.pooled`.
    """

    parameter_names: Collection[str]
    local_losses: Mapping[str, float] = field(default_factory=dict)
    sites: Mapping[str, SiteState] = field(default_factory=dict)
    pooled: Mean | None = None

    @classmethod
    def starting_from(cls, network: nn.Module) -> Self:
        """Return the state before round 1."""
        model = protocol.to_record(get_weights(network))
        return cls(model=model, parameter_names=set(trained_parameters(network)))


def run_rounds(
    site_grid: SiteGrid,
    sums: Sums,
    recipe: Recipe,
    state: RoundState,
    after_round: Callable[[RoundState], None] | None = None,
) -> RoundState:
    """Run the recipe's rounds that are left, among the grid's training sites."""
    strategy, base = _strategies(site_grid, sums, recipe, state)
    ga = strategy if isinstance(strategy, GeneralizationAdjustment) else None
    request = TrainRequest(head_only=recipe.head_only, measure_gap=recipe.measure_gap)

    for number in range(state.latest.round + 1, recipe.rounds + 1):
        site_grid.wait_for_sites()
        config, grid = ConfigRecord(dict(request.pack())), TrainingNodes(site_grid)
        messages = list(strategy.configure_train(number, state.model, config, grid))
        stage = recipe.stage(number)
        replies = _exchange(site_grid, messages, stage, recipe, sums.masked, base.arrived.take)
        reports = {s: TrainReport.unpack(r.content[protocol.METRICS]) for s, r in replies.items()}
        incoming = pool_finite(reports, number - 1)
        counted = _leave_out_diverged(site_grid, replies, reports, stage, recipe, state)

        # The replies go as they are used, so that one round's models never wait for the next's.
        model, _ = strategy.aggregate_train(number, [replies.pop(site) for site in counted])
        figures = TrainedRound(
            round=number,
            train_loss=_mean_train_loss([reports[site] for site in counted]),
            weights=ga.weights if ga else base.shares,
            gaps=ga.gaps if ga else None,
            left_out=[site for site in site_grid.training_sites if site not in base.shares] or None,
        )
        state = replace(
            state.after(figures, model or state.model, incoming, recipe),
            local_losses=ga.state_dict()["local_losses"] if ga else {},
            sites=dict(base.rule.sites),
            pooled=base.pooled or state.pooled,
        )
        if after_round:
            after_round(state)
    return state


def with_ga(base: Strategy, recipe: Recipe) -> GeneralizationAdjustment:
    """Return the strategy of the method `ga`."""
    return GeneralizationAdjustment(
        base,
        recipe.step_size,
        decay=recipe.step_decay,
        min_weight=recipe.min_weight,
        max_weight=recipe.max_weight,
        validate=False,  # The rounds do it, since `plain` needs the same checks.
    )


class TrainingNodes(SynchronousGrid):
    """The grid from which a strategy learns where its messages go. The run itself sends them."""

    def __init__(self, site_grid: SiteGrid) -> None:
        self._site_grid = site_grid

    def get_node_ids(self) -> list[int]:
        """Return the nodes of the training sites that are connected."""
        return self._site_grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Refuse messages whose replies nothing would check."""
        raise RunError("A method's strategy may send only the base's train messages.")


def _strategies(
    site_grid: SiteGrid, sums: Sums, recipe: Recipe, state: RoundState
) -> tuple[Strategy, Aggregation]:
    """Return the method's strategy and the base inside it, as they were after the latest round."""
    rule = pkgutil.resolve_name(recipe.base.aggregation)(state.parameter_names, recipe.momentum)
    rule.sites = dict(state.sites)
    kind = ClosedForm if recipe.base.closed_form else Aggregation
    base = kind(rule, sums, recipe, lambda node: site_grid.names[node])
    wrap = recipe.method.strategy
    strategy: Strategy = pkgutil.resolve_name(wrap)(base, recipe) if wrap else base
    if isinstance(strategy, GeneralizationAdjustment):
        latest, strategy.num_rounds = state.latest, recipe.rounds
        strategy.load_state_dict(
            {
                "weights": latest.weights,
                "gaps": latest.gaps or {},
                "local_losses": dict(state.local_losses),
                "round": latest.round,
            }
        )
        if sums.masked:  # A site would refuse weights that leave it almost alone.
            floor = min(protocol.LEAST_WEIGHT_RATIO, 0.5 / len(site_grid.training_sites))
            strategy.min_weight = max(strategy.min_weight, floor)
    return strategy, base


def _exchange(
    site_grid: SiteGrid,
    messages: Collection[Message],
    stage: str,
    recipe: Recipe,
    masked: bool,
    receive: Receiver,
) -> dict[str, Message]:
    """Send the train messages, and return the replies that make sense."""
    requests = {site_grid.names[m.metadata.dst_node_id]: m.content for m in messages}

    def check_reply(site: Introduction, reply: RecordDict) -> None:
        name = str(reply.config_records[protocol.SITE][protocol.SITE_NAME])
        check_update(site, reply, requests[name], recipe, masked)

    replies = site_grid.ask_trainers(messages, stage, check_reply, receive)
    for reply in replies.values():  # A model that the site has kept back is an empty one.
        reply.content = RecordDict({protocol.ARRAYS: ArrayRecord(), **reply.content})
    return replies


def _leave_out_diverged(
    site_grid: SiteGrid,
    replies: Mapping[str, Message],
    reports: Mapping[str, TrainReport],
    stage: str,
    recipe: Recipe,
    state: RoundState,
) -> list[str]:
    """Return the sites whose losses and models have stayed within bounds."""
    names = state.parameter_names
    # A closed form is as large as the classes are tight, and does not grow from the last model.
    limit = math.inf if recipe.base.closed_form else weight_limit(state.model, names)
    diverged = {
        site: UnusableReplyError(
            f'Site "{site}" is left out, because its loss or model has diverged.'
        )
        for site, reply in replies.items()
        if has_diverged(reports[site], reply.content.array_records[protocol.ARRAYS], names, limit)
    }
    if len(diverged) == len(replies):
        raise DivergenceError(f"In {stage}, no site's loss and model stayed within bounds")
    site_grid.leave_out(diverged, stage)
    return [site for site in replies if site not in diverged]


def _mean_train_loss(reports: Collection[TrainReport]) -> float:
    images = sum(report.num_examples for report in reports)
    return sum(report.num_examples / images * report.train_loss for report in reports)
