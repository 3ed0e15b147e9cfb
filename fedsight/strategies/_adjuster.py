"""Generalization Adjustment's settings and its round, which Flower's two APIs share."""

import math
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from logging import WARNING

from flwr.common import log

from fedsight.errors import InputError, RunError, listed
from fedsight.protocol import LOSS_AFTER, LOSS_BEFORE, restore_dtypes
from fedsight.strategies._bases import (
    OwnBase,
    all_alike,
    as_counts,
    as_positive_weights,
    clips_at_server,
    handover_for,
    is_users_own,
    with_still_updates,
)
from fedsight.strategies._gap_weights import GapWeights
from fedsight.strategies._replies import Aggregate, Round, Update, number_named

_ROUNDS_OF_PATIENCE = 10


class Adjuster:
    """All of GA but the carrying of messages. `GeneralizationAdjustment` has the parameters."""

    def __init__(
        self,
        base: object,
        step_size: float,
        num_rounds: int | None,
        decay: bool,
        min_weight: float,
        max_weight: float,
    ) -> None:
        if not 0 <= step_size < 1:
            raise InputError(f"step_size cannot be {step_size}: it must be at least 0 and below 1.")
        if num_rounds is not None and num_rounds < 1:
            raise InputError(f"num_rounds cannot be {num_rounds}: it must be at least 1.")
        if not 0 <= min_weight < 0.5:
            raise InputError(
                f"min_weight cannot be {min_weight}: it must be at least 0, and below an equal "
                "share, since the weights sum to 1."
            )
        if not min_weight < max_weight <= 1:
            raise InputError(
                f"max_weight cannot be {max_weight}: it must be above min_weight, and at most 1."
            )
        self.step_size = step_size
        self.num_rounds = num_rounds
        self.decay = decay
        self.min_weight = min_weight
        self.max_weight = max_weight
        self._state = GapWeights()
        self._site_at: dict[Hashable, str] = {}  # Serves the log only.
        self._hand_over = handover_for(base)
        self._clips = clips_at_server(base)
        # The other handovers put the weights into the models, where no base can ignore them.
        needs_check = self._hand_over is as_counts or (
            self._hand_over is as_positive_weights and is_users_own(base)
        )
        self._own_base = OwnBase(needs_check) if needs_check or is_users_own(base) else None

    @property
    def weights(self) -> dict[str, float]:
        """The weight of every site seen so far, after the latest round. They sum to 1."""
        return dict(self._state.weights)

    @property
    def gaps(self) -> dict[str, float]:
        """The gap of each site that was measured in the latest round; 0 in its first."""
        return dict(sorted(self._state.gaps.items()))

    def _step(self, server_round: int) -> float:
        """Return (1 − r/R)·d, where the paper's r counts from 0."""
        if not self.decay:
            return self.step_size
        if self.num_rounds is None:
            raise InputError(
                "GA's step decays over the run, whose length it has not been told. "
                f"Give {type(self).__name__} the argument num_rounds, or decay=False."
            )
        return max(1 - (server_round - 1) / self.num_rounds, 0) * self.step_size

    def _adjust_and_aggregate(self, base: object, round_: Round) -> Aggregate:
        """Move the weights by this round's gaps, and let the base aggregate with them."""
        losses = measure(round_, seen_before=self._state.local_losses)
        bounds = (self.min_weight, self.max_weight)
        self._state.admit(losses.updates, bounds)
        self._state.update(losses.before, losses.after, self._step(round_.number), bounds)
        if not losses.updates:
            log(WARNING, "No site sent a usable update, so the model stays as it is.")
            return Aggregate(None, None)
        self._warn_if_idle(round_.number)
        if len(losses.updates) > 1 and all_alike(losses.updates):
            log(WARNING, "GA has no effect: all sites sent the same model, as under SecAgg.")

        weights = {site: self._state.weights[site] for site in losses.updates}
        if not any(weights.values()):
            log(WARNING, "Only sites without weight replied, so they count equally in this round.")
            weights = dict.fromkeys(weights, 1.0)
        handed = self._hand_over(losses.updates, weights, round_.global_model)
        if self._clips:
            handed = with_still_updates(handed, round_.updates, round_.global_model)
        if self._own_base:
            result = self._own_base.aggregate(base, round_, handed)
        else:
            result = round_.aggregate(base, handed)
        if result.model is None:
            return result
        return Aggregate(restore_dtypes(result.model, round_.global_model), result.metrics)

    def _name_the_absent(self, asked: Iterable[Hashable], answered: Mapping[str, Hashable]) -> None:
        """Log the nodes that sent no update, by the names that they last gave."""
        self._site_at |= {node: site for site, node in answered.items()}
        for node in set(asked) - set(answered.values()):
            site = self._site_at.get(node, f"node {node}")
            log(WARNING, '"%s" is left out of the round: it failed, or was late.', site)

    def _warn_if_idle(self, server_round: int) -> None:
        """Say so whenever GA was asked to move weights and cannot."""
        weights = self._state.weights.values()
        if self.step_size == 0:
            return
        if len(weights) > 1 and not self.min_weight < 1 / len(weights) < self.max_weight:
            cause = f"min_weight and max_weight must lie on either side of 1/{len(weights)}"
        elif self._step(server_round) == 0:
            cause = f"the run has gone past num_rounds={self.num_rounds}, and the step is 0"
        elif server_round in (_ROUNDS_OF_PATIENCE, self.num_rounds) and len(set(weights)) == 1:
            cause = (
                "that takes two sites in one round that have trained before and whose gaps differ"
            )
        else:
            return
        log(WARNING, "GA is not moving the weights: %s.", cause)


def recall(adjuster: Adjuster, weights: Mapping[str, float], losses: Mapping[str, float]) -> None:
    """Give GA the weights, and the sites' last local losses, of a run that is being resumed."""
    adjuster._state = GapWeights(dict(weights), local_losses=dict(losses))


@dataclass
class Losses:
    """The sites that count in a round, and their losses before and after training.

    A site whose evaluation failed still counts, but lacks that loss.
    """

    updates: dict[str, Update]
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)

    def leave_out(self, site: str, reason: str) -> None:
        """Forget all that a site sent in this round."""
        log(WARNING, '"%s" is left out of the round: %s.', site, reason)
        for by_site in (self.updates, self.before, self.after):
            by_site.pop(site, None)


def measure(round_: Round, seen_before: Container[str]) -> Losses:
    """Return the round's usable updates with their losses."""
    losses = Losses(dict(round_.updates))
    unreported = []
    for site, update in round_.updates.items():
        if not 0 < update.weight < math.inf:
            losses.leave_out(site, f"it trained on {update.weight} examples")
        elif not update.is_finite(round_.global_model):
            losses.leave_out(site, "its update holds NaN or infinity")
        elif LOSS_BEFORE in update.metrics or LOSS_AFTER in update.metrics:
            mend = "Report both losses, or neither."
            losses.before[site] = number_named(LOSS_BEFORE, update.metrics, site, mend)
            losses.after[site] = number_named(LOSS_AFTER, update.metrics, site, mend)
        else:
            unreported.append(site)

    # A new site has no gap yet, so the global model's loss there would serve nothing.
    if returning := [site for site in unreported if site in seen_before]:
        losses.before |= round_.evaluate(dict.fromkeys(returning, round_.global_model))
    if unreported:
        # This comes last, so that a client which keeps a model in memory is left with its own.
        losses.after |= round_.evaluate({site: round_.updates[site].model for site in unreported})
        if not (losses.after or seen_before) and round_.knows_evaluate_config:
            raise RunError(
                f"GA has no losses: none of {listed(unreported)} answered its evaluate message. "
                "The log above has their errors. Give the client an evaluate function, or have "
                "its train reply report them with fedsight.ga.with_losses."
            )

    for site in list(losses.updates):
        if not all(math.isfinite(of.get(site, 0)) for of in (losses.before, losses.after)):
            losses.leave_out(site, "its loss is NaN or infinite")
        elif site not in losses.after or (site in returning and site not in losses.before):
            log(WARNING, '"%s" did not answer an evaluate message, so GA lacks its loss.', site)
    if unreported:
        # Flower aggregates only replies that have the same metrics.
        losses.updates = {site: _without_losses(u) for site, u in losses.updates.items()}
    return losses


def _without_losses(update: Update) -> Update:
    kept = {k: v for k, v in update.metrics.items() if k not in (LOSS_BEFORE, LOSS_AFTER)}
    return replace(update, metrics=kept)
