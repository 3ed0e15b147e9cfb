"""Generalization Adjustment as a strategy: all of it that Flower's two APIs share.

`Adjuster._run_round` is the algorithm, and algorithms/ga.py has its formulas. losses.py gets the
sites' losses, reweighting.py makes each kind of base follow the weights, and screening.py and
probing.py guard against faulty replies and bases.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, fields
from logging import WARNING
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedsight.algorithms.ga import GaState, Losses, decayed, look_like_sums
from fedsight.core.errors import InputError, listed
from fedsight.strategies.log import WarnOnce, log
from fedsight.strategies.losses import LossCollector, drop_diverged
from fedsight.strategies.replies import Aggregate, Round, Updates, all_alike
from fedsight.strategies.reweighting import BaseTraits, is_called_by_dp_wrapper
from fedsight.strategies.screening import Screen, with_former_dtypes

TIMEOUT = 3600
# If the weights are still equal in this round, GA says so.
_ROUNDS_OF_PATIENCE = 10
# A weight below this part of an equal share has all but vanished.
_VANISHED = 0.1
_SUMS_KEY = "summed_losses"


@dataclass(eq=False, repr=False)
class Adjuster:
    """All of GA but the sending of messages. `GeneralizationAdjustment` explains the parameters."""

    base: Any
    step_size: float = 0.05
    _: KW_ONLY
    num_rounds: int | None = None
    decay: bool = True
    min_weight: float = 0.0
    max_weight: float = 1.0
    loss_key: str | None = None
    summed_losses: bool | None = None
    validate: bool = True

    def _run_round(self, round_: Round) -> Aggregate:
        """Return the next global model, given the sites' replies to a round of training."""
        state, bounds = self._state, (self.min_weight, self.max_weight)
        state.round = self._round_offset + round_.number
        updates, losses = self._updates_and_losses(round_)
        state.add_sites(updates, bounds)

        # 1. Measure how much worse the global model is, at each site, than the site's own was.
        gaps = state.measure_gaps(losses, self._are_sums(losses))
        # 2. Move weight towards the sites whose gap is large.
        state.adjust_weights(gaps, self._step(state.round), bounds)
        # 3. Let the base aggregate with these weights, in place of the counts of examples.
        self._warn_of_weights(updates, is_damped=bool(losses.gap_errors))
        return self._aggregate(round_, updates, {site: state.weights[site] for site in updates})

    def __post_init__(self) -> None:
        _check_arguments(self.step_size, self.num_rounds, self.min_weight, self.max_weight)
        self._traits = BaseTraits(self.base, is_trusted=not self.validate)
        self._is_resuming = False
        self._found_sums: bool | None = None
        self._begin_run()

    def __getattr__(self, name: str) -> Any:
        """Offer the base's other public attributes, so that an app can go on using them."""
        if not name.startswith("_") and hasattr(base := vars(self).get("base"), name):
            return getattr(base, name)
        raise AttributeError(f"Neither {type(self).__name__} nor its base has {name!r}.")

    @property
    def weights(self) -> dict[str, float]:
        """The weight of every site seen so far, after the latest round. They sum to 1."""
        return dict(self._state.weights)

    @property
    def gaps(self) -> dict[str, float]:
        """The gap of each site that was measured in the latest round; 0 in its first."""
        return dict(sorted(self._state.gaps.items()))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of GA's state after the latest round, in values that JSON can hold.

        Its keys are "weights", "gaps" and "local_losses", each by site, and "round", which counts
        the rounds so far, and "summed_losses" if GA has found the losses to be sums. It has neither
        the model nor any state of the base.
        """
        return asdict(self._state) | ({_SUMS_KEY: True} if self._found_sums else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a state from `state_dict`, so that the next round follows the state's last.

        The step goes on decaying from there, even if Flower counts the rounds from 1 again.
        """
        self._state = _parse_state(state)
        self._found_sums = True if state.get(_SUMS_KEY) else None
        self._is_resuming = True

    def _begin_run(self) -> None:
        if not self._is_resuming:
            self._state, self._found_sums = GaState(), None
        # How far the round numbers of the loop that calls GA lag behind those of the whole run.
        self._round_offset = 0
        self._warn_once = WarnOnce()
        self._screen = Screen(self._traits, self._warn_once)
        self._collector = LossCollector(self._traits, self._warn_once, self.loss_key, TIMEOUT)

    def _begin_round(self, server_round: int, last_round: int | None = None) -> None:
        """Note where the run stands. `last_round` is the calling loop's, if GA has been told it."""
        if self._is_resuming:
            self._is_resuming = False
            self._round_offset = max(self._state.round + 1 - server_round, 0)
            if last_round:
                self.num_rounds = self._round_offset + last_round
        self._step(server_round)  # Fails, if it must, before any site has spent time training.

    def _step(self, number: int) -> float:
        """Return the step of a round of the whole run, counted from 1."""
        if not self.decay:
            return self.step_size
        if self.num_rounds is None:
            raise InputError(
                "GA's step decays over the run, whose length it has not been told. "
                f"Give {type(self).__name__} the argument num_rounds, or decay=False."
            )
        return decayed(self.step_size, number - 1, self.num_rounds)

    def _updates_and_losses(self, round_: Round) -> tuple[Updates, Losses]:
        """Return the updates that count in this round, and the losses of their sites."""
        self._warn_of_privacy()
        updates = self._screen.usable_updates(round_) if self.validate else round_.updates
        last_round = self.num_rounds and self.num_rounds - self._round_offset
        losses = self._collector.collect(round_, updates, self._state.local_losses, last_round)
        if self.validate:
            drop_diverged(updates, losses)
        return updates, losses

    def _are_sums(self, losses: Losses) -> bool:
        """Tell whether the losses are sums, whose gaps would only rank the sites by size.

        The first round that can show it decides, as sites differ least before they have trained.
        """
        if self.summed_losses is not None or not self.validate:
            return bool(self.summed_losses)
        sites = losses.before.keys() & losses.counts.keys()
        if self._found_sums is None and len({losses.counts[site] for site in sites}) > 1:
            before, counts = np.array([(losses.before[s], losses.counts[s]) for s in sites]).T
            self._found_sums = look_like_sums(before, counts)
        if self._found_sums:
            self._warn_once(
                "The sites' losses grow with their numbers of examples, so GA takes them for sums "
                "and divides each gap by that number. If they are means, pass summed_losses=False."
            )
        return bool(self._found_sums)

    def _aggregate(self, round_: Round, updates: Updates, weights: dict[str, float]) -> Aggregate:
        """Return what the base makes of the updates under these weights."""
        if not updates:
            log(WARNING, "No site sent a usable update, so the model stays as it is.")
            return Aggregate(None, None)
        if not any(weights.values()):
            log(WARNING, "Only sites without weight replied, so they count equally in this round.")
            weights = dict.fromkeys(weights, 1.0)
        if not all(update.has_losses for update in updates.values()):
            # Flower aggregates only replies that have the same metrics.
            updates = {site: update.without_losses() for site, update in updates.items()}

        weighted = self._traits.reweight(round_, updates, weights)
        if self.validate:
            return self._screen.aggregate(round_, weighted, updates)
        model, metrics = round_.aggregate(self.base, weighted)
        return Aggregate(model and with_former_dtypes(model, round_.model, updates), metrics)

    def _warn_of_privacy(self) -> None:
        outside = (
            "GA's gaps lie outside the differential privacy guarantee: the sites' losses are not "
            "noised, and the DP wrapper's epsilon (ε) does not cover them or the weights."
        )
        if self._traits.clips:
            self._warn_once(outside)
        elif is_called_by_dp_wrapper():
            self._warn_once(
                f"{outside} Inside the wrapper, GA also weights updates that are already clipped, "
                "by more than the noise hides. Put GA around the DP wrapper."
            )

    def _warn_of_weights(self, updates: Updates, is_damped: bool) -> None:
        """Warn if the weights cannot move, if one has vanished, or if they have no effect."""
        if not updates:
            return
        # A damped step is meant to leave the weights alone at times.
        if not is_damped and (cause := self._why_weights_stand_still()):
            log(WARNING, "GA is not moving the weights: %s.", cause)
        equal = 1 / len(self._state.weights)
        for site, weight in self._state.weights.items():
            if weight < _VANISHED * equal:
                self._warn_once(
                    f'The weight of "{site}" has all but vanished: it is {weight:.3g}, where an '
                    f"equal share is {equal:.3g}. The model now learns little from that site. "
                    "To keep it in, set min_weight or lower step_size.",
                    topic=f"vanished weight of {site}",
                )
        if self.validate and len(updates) > 1 and all_alike(updates):
            log(WARNING, "GA has no effect: all sites sent the same model, as under SecAgg.")

    def _why_weights_stand_still(self) -> str | None:
        weights, number = self._state.weights.values(), self._state.round
        if self.step_size == 0:
            return None
        if len(weights) > 1 and not self.min_weight < 1 / len(weights) < self.max_weight:
            return f"min_weight and max_weight must lie on either side of 1/{len(weights)}"
        if self._step(number) == 0:
            return f"the run has gone past num_rounds={self.num_rounds}, and the step is 0"
        if number in (_ROUNDS_OF_PATIENCE, self.num_rounds) and len(set(weights)) == 1:
            return (
                "that takes two sites in one round that have trained before and whose gaps differ"
            )
        return None


def _check_arguments(
    step_size: float, num_rounds: int | None, min_weight: float, max_weight: float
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


def _parse_state(values: Mapping[str, Any]) -> GaState:
    keys = [field.name for field in fields(GaState)]
    if isinstance(values, Mapping) and values.keys() - {_SUMS_KEY} == set(keys):
        with suppress(ValidationError):
            state = TypeAdapter(GaState).validate_python(dict(values))
            weights = list(state.weights.values()) or [1.0]
            if (
                min(state.round, *weights) >= 0
                and math.isclose(sum(weights), 1, rel_tol=1e-6)
                and state.local_losses.keys() <= state.weights.keys()
                and all(map(math.isfinite, state.local_losses.values()))
            ):
                return state
    raise InputError(
        "No run of GA can have made this state. Pass what state_dict returned, which is a "
        f"dictionary with the keys {listed(keys)}."
    )
