"""GA as its authors' code has it, which is not as their paper has it. Only a sweep can run this.

Site i's gap Gᵢ is the accuracy that it loses on its validation images when the global model takes
the place of its own. The gaps are not centred. Among M sites, round r of R moves a weight by

    aᵢ ← aᵢ + Gᵢ / maxⱼ|Gⱼ| · (1 − (r − 2)/R) · 0.2 / M

and then the weights are clipped to [0, 1] and normalised. Rounds count from 0. Two things are ours:
their code has 3 for M, and it divides by zero where no site has a gap.
"""

from dataclasses import replace

import numpy as np
from flwr.app import RecordDict
from flwr.serverapp.strategy import Strategy

from fedsight.algorithms.ga import decayed
from fedsight.client_app import ga
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.config.registry import METHODS
from fedsight.core.arrays import Vector
from fedsight.server_app.recipe import Recipe
from fedsight.strategies import GeneralizationAdjustment
from fedsight.strategies.replies import Aggregate, Round
from fedsight.training.scoring import evaluate

_STEP_SIZE = 0.2

METHOD = replace(
    METHODS["ga"],
    strategy=f"{__name__}:with_authors_rule",
    handlers={**METHODS["ga"].handlers, "train": f"{__name__}:on_train"},
)


def adjust(weights: Vector, gaps: Vector, r: int, num_rounds: int) -> Vector:
    """Return the weights of round r, by the formula above."""
    if not gaps.any():
        return weights
    step = decayed(_STEP_SIZE, r - 2, num_rounds) / len(weights)
    moved = (weights + step * gaps / abs(gaps).max()).clip(0, 1)
    adjusted: Vector = moved / moved.sum()
    return adjusted


class _AuthorsRule(GeneralizationAdjustment):
    def _run_round(self, round_: Round) -> Aggregate:
        state = self._state
        state.round = round_.number
        updates, error_rates = self._updates_and_losses(round_)
        state.add_sites(updates)
        state.measure_gaps(error_rates)
        weights, gaps = np.array([(a, state.gaps.get(s, 0)) for s, a in state.weights.items()]).T
        assert self.num_rounds is not None
        adjusted = adjust(weights, gaps, state.round - 1, self.num_rounds)
        state.weights = dict(zip(state.weights, adjusted.tolist(), strict=True))
        return self._aggregate(round_, updates, {site: state.weights[site] for site in updates})


def with_authors_rule(base: Strategy, recipe: Recipe) -> GeneralizationAdjustment:
    """Return the server's half. None of GA's settings applies to it."""
    return _AuthorsRule(base, num_rounds=recipe.rounds, validate=False)


def on_train(site: Site, request: RecordDict) -> RecordDict:
    """Train as under GA, but report the share of wrong answers in place of each loss."""
    asked = protocol.TrainRequest.unpack(request[protocol.CONFIG])
    if asked.head_only:  # The head that comes before fine-tuning is the same under every rule.
        return ga.on_train(site, request)
    without_losses = asked.model_copy(update={"measure_gap": False}).pack()
    reply = ga.on_train(site, RecordDict({**request, protocol.CONFIG: without_losses}))
    examples = site.examples(site.data.validation, "validation images")

    def error_rate(message: RecordDict) -> float:
        network = site.network(message.array_records[protocol.ARRAYS])
        answers = evaluate(network, examples, site.task, site.recipe.batch_size)
        return 1 - len(answers.right_labels) / max(len(answers), 1)

    rates = {"loss_before": error_rate(request), "loss_after": error_rate(reply)}
    report = protocol.TrainReport.unpack(reply[protocol.METRICS])
    reply[protocol.METRICS] = report.model_copy(update=rates).pack()
    return reply
