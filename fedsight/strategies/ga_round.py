"""Generalization Adjustment's settings and its round, which Flower's two APIs share."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from logging import INFO, WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import log

from fedsight.errors import InputError, RunError, first_line, listed
from fedsight.protocol import GAP_ERROR, LOSS_AFTER, LOSS_BEFORE, restore_dtypes, to_record
from fedsight.strategies.ga_rule import GapWeights
from fedsight.strategies.replies import (
    Aggregate,
    ArrayShapes,
    RoundReplies,
    Update,
    counterpart,
    difference,
    is_bounded,
    layout_of,
    number_named,
    numbers_in,
)
from fedsight.strategies.reweighting import (
    VARIANCE,
    OwnBase,
    Traits,
    Updates,
    adds_replies_to_model,
    all_alike,
    as_counts,
    copy_of,
    is_called_by_dp_wrapper,
    traits_of,
    with_still_updates,
)

_ROUNDS_OF_PATIENCE = 10
# A weight below this part of an equal share has all but vanished.
_VANISHED = 0.1
# Norms and server optimisers square the values, and the squares must fit into float32.
_LARGEST_VALUE = 1e18
_LARGEST_LOSS = float(np.finfo(np.float32).max)
# No model that is learning loses half of its length in so many rounds running.
_ROUNDS_OF_SHRINKING = 3
_REPORT_LOSSES = "Have each train reply report its two losses with fedsight.ga.with_losses."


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
        self._traits = traits = traits_of(base)
        self._site_at: dict[Hashable, str] = {}  # Serves the log only.
        needs_check = traits.hand_over is as_counts or (
            traits.is_users_own and not traits.rewrites_arrays
        )
        self._own_base = OwnBase(needs_check) if needs_check or traits.is_users_own else None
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

    def _begin_run(self) -> None:
        self._state = GapWeights()
        self._warn_once = WarnOnce()
        self._screen = Screen(self._traits, self._warn_once)
        self._needs_preview = self._traits.configures_evaluation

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

    def _adjust_and_aggregate(self, base: object, round_: RoundReplies) -> Aggregate:
        """Move the weights by this round's gaps, and let the base aggregate with them."""
        self._warn_of_privacy()
        origin = _under_replies_names(round_.global_model, round_.updates)
        updates, misfits = self._screen.usable(round_, origin)
        self._screen.check_for_differences(base, round_, origin, updates)
        losses = self._measure(base, round_, updates)
        bounds = (self.min_weight, self.max_weight)
        self._state.admit(losses.updates, bounds)
        step = self._step(round_.number)
        self._state.update(losses.before, losses.after, step, bounds, losses.gap_errors)
        if not losses.updates:
            log(WARNING, "No site sent a usable update, so the model stays as it is.")
            return Aggregate(None, None)
        if not losses.gap_errors:  # A damped step is meant to leave the weights alone at times.
            self._warn_if_idle(round_.number)
        self._warn_of_vanished_weights()
        if len(losses.updates) > 1 and all_alike(losses.updates):
            log(WARNING, "GA has no effect: all sites sent the same model, as under SecAgg.")

        weights = {site: self._state.weights[site] for site in losses.updates}
        if not any(weights.values()):
            log(WARNING, "Only sites without weight replied, so they count equally in this round.")
            weights = dict.fromkeys(weights, 1.0)
        handed = self._traits.hand_over(losses.updates, weights, origin)
        if self._traits.clips:
            handed = with_still_updates(handed, round_.updates, origin)
        result = self._aggregate(base, round_, handed, misfits)
        if result.model is None:
            return result
        model = _with_former_dtypes(result.model, origin, losses.updates)
        if self._traits.is_vetted:
            return Aggregate(model, result.metrics)
        self._screen.check_replies_are_models(base, model, updates)
        return Aggregate(self._screen.sound(base, model, origin, losses.updates), result.metrics)

    def _measure(self, base: object, round_: RoundReplies, updates: Updates) -> "Losses":
        """Return the two losses of each site: from its train reply, or else by asking for them."""
        losses, seen_before = Losses(dict(updates)), self._state.local_losses
        unreported = [site for site, update in updates.items() if not update.has_losses]
        for site, update in updates.items():
            if update.has_losses:
                mend = "Report both losses, or neither."
                losses.before[site] = number_named(LOSS_BEFORE, update.metrics, site, mend)
                losses.after[site] = number_named(LOSS_AFTER, update.metrics, site, mend)
                if GAP_ERROR in update.metrics:
                    losses.gap_errors[site] = number_named(GAP_ERROR, update.metrics, site, "")
                if losses.before[site] == losses.after[site] == 0:
                    self._warn_once(
                        f'"{site}" reports losses of exactly 0, and may lose its weight. If it has '
                        "no validation images, measure them on its training images."
                    )

        if unreported and self._needs_preview:
            self._preview_evaluation(base, round_)
        # A new site has no gap yet, so the global model's loss there would serve nothing.
        if returning := [site for site in unreported if site in seen_before]:
            self._ask(round_, dict.fromkeys(returning, round_.global_model), losses.before)
        if unreported:
            trained = {site: updates[site].model for site in unreported}
            if self._traits.is_users_own:
                trained = {site: _laid_over(round_.global_model, m) for site, m in trained.items()}
            # This comes last, so that a client which keeps a model in memory is left with its own.
            has_answer = self._ask(round_, trained, losses.after)
            if not (has_answer or losses.after or seen_before) and round_.knows_evaluate_config:
                raise RunError(
                    f"GA has no losses: none of {listed(unreported)} answered its evaluate "
                    "message. The log above has their errors. Give the client an evaluate "
                    "function, or have its train reply report them with "
                    "fedsight.ga.with_losses."
                )
        losses.drop_diverged()
        if unreported:
            # Flower aggregates only replies that have the same metrics.
            losses.updates = {site: _without_losses(u) for site, u in losses.updates.items()}
        return losses

    def _preview_evaluation(self, base: object, round_: RoundReplies) -> None:
        """Learn from a copy of the base what it adds to evaluate messages, before it sends any."""
        self._needs_preview = False
        try:
            with copy_of(base) as twin:
                if not round_.learn_evaluation(twin, round_.number) and self.num_rounds:
                    # A base that evaluates only now and then is likely to in the last round.
                    round_.learn_evaluation(twin, self.num_rounds)
        except Exception as error:
            round_.knows_evaluate_config = False
            log(INFO, "GA could not preview the base's evaluate messages: %s.", first_line(error))

    def _ask(
        self, round_: RoundReplies, models: Mapping[str, ArrayRecord], losses: dict[str, float]
    ) -> bool:
        """Add each site's loss on its model to `losses`, and tell whether any site answered."""
        answers = round_.evaluate(models)
        for site in models:
            if site not in answers:
                log(WARNING, '"%s" did not answer an evaluate message, so GA lacks its loss.', site)
            elif (loss := answers[site]) is None:
                self._warn_once(
                    f'"{site}" evaluated on no examples, so it has no gap and keeps its weight. '
                    "Give it validation images, or have it evaluate on its training images."
                )
            else:
                losses[site] = loss
        return bool(answers)

    def _aggregate(
        self, base: object, round_: RoundReplies, handed: Updates, misfits: Mapping[str, str]
    ) -> Aggregate:
        """Let the base aggregate. If it fails, name a site whose arrays may be the cause."""
        try:
            if self._own_base:
                return self._own_base.aggregate(base, round_, handed)
            return round_.aggregate(base, handed)
        except Exception as error:
            site = next((site for site in misfits if site in handed), None)
            if site is None or isinstance(error, InputError):
                raise
            raise RunError(
                f'{type(base).__name__} failed to aggregate: {first_line(error)}. "{site}" differs '
                f"from the other sites: {misfits[site]}. Give every site the same model."
            ) from error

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

    def _warn_of_vanished_weights(self) -> None:
        equal = 1 / len(self._state.weights)
        for site, weight in self._state.weights.items():
            if weight < _VANISHED * equal:
                self._warn_once(
                    f'The weight of "{site}" has all but vanished: it is {weight:.3g}, where an '
                    f"equal share is {equal:.3g}. The model now learns little from that site. "
                    "To keep it in, set min_weight or lower step_size.",
                    topic=f"vanished weight of {site}",
                )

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


class WarnOnce:
    """Logs a warning, unless it has logged one on the same topic: by default, the same text."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, text: str, topic: str | None = None) -> None:
        """Log the text if its topic is new."""
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            log(WARNING, "%s", text)


class Screen:
    """Checks the arrays that go into a base, and those that come out, over one run."""

    def __init__(self, traits: Traits, warn_once: WarnOnce) -> None:
        self._traits = traits
        self._warn_once = warn_once
        self._has_passed_any = False
        self._shrinking_rounds = 0

    def usable(
        self, round_: RoundReplies, origin: ArrayRecord
    ) -> tuple[dict[str, Update], dict[str, str]]:
        """Return the updates that the base may see, and what is odd about the arrays of some."""
        updates = {}
        limit = math.inf if self._traits.is_vetted else _LARGEST_VALUE
        for site, update in round_.updates.items():
            if not 0 < update.weight < _LARGEST_VALUE:
                _leave_out(site, f"it trained on {update.weight} examples")
            elif not all(
                is_bounded(r, origin, limit) for r in (update.model, *update.other_arrays)
            ):
                _leave_out(
                    site, f"its update holds NaN, infinity or a value beyond {_LARGEST_VALUE:g}"
                )
            else:
                updates[site] = update
        return self._matched(updates, origin) if updates else ({}, {})

    def _matched(
        self, updates: dict[str, Update], origin: ArrayRecord
    ) -> tuple[dict[str, Update], dict[str, str]]:
        """Match each site's arrays, by name and shape, with the model's or the other sites'."""
        traits = self._traits
        layouts = {site: layout_of(update.model) for site, update in updates.items()}
        global_layout = layout_of(origin)
        expected = global_layout if traits.subtracts_model else _prevailing(layouts, global_layout)
        if traits.rewrites_arrays and None in expected.values():
            raise InputError(
                "GA cannot read the sites' arrays, and this base needs it to put the weights into "
                "them. Send NumPy arrays in Flower's encoding, or wrap a strategy that averages."
            )
        misfits = {
            site: difference(layout, expected)
            for site, layout in layouts.items()
            if layout != expected
        }
        if len(misfits) == len(updates) and not self._has_passed_any:
            site, reason = next(iter(misfits.items()))
            raise RunError(
                f'No site\'s arrays fit the global model, as this base needs. At "{site}", '
                f"{reason}. Give the server and the clients the same model."
            )
        if not (traits.is_users_own or traits.is_vetted) and any(
            global_layout.get(name, shape) != shape for name, shape in expected.items()
        ):
            site = next(site for site in updates if site not in misfits)
            reason = difference(expected, global_layout)
            self._warn_once(f'The model changes shape, as no reply fits it. At "{site}", {reason}.')

        # A user's own base may expect the sites to differ, but not that NumPy stretches an array.
        may_differ = traits.is_users_own and not traits.rewrites_arrays
        for site, reason in list(misfits.items()):
            if may_differ and not _broadcasts(layouts[site], expected):
                self._warn_once(
                    f'"{site}" differs from the other sites, which the base may intend: {reason}.',
                    topic=f"arrays of {site}",
                )
            else:
                _leave_out(site, reason)
                del updates[site], misfits[site]
        # Flower's DP wrappers and FedAvgM pair arrays by their positions.
        order = list(global_layout if expected.keys() == global_layout.keys() else expected)
        for site, update in updates.items():
            if site not in misfits and list(update.model) != order:
                ordered = ArrayRecord({name: update.model[name] for name in order})
                updates[site] = replace(update, model=ordered)
        self._has_passed_any |= bool(updates)
        return updates, misfits

    def check_for_differences(
        self, base: object, round_: RoundReplies, origin: ArrayRecord, updates: Updates
    ) -> None:
        """Refuse replies that are differences or gradients, where GA would take them for models."""
        taken = [u.model for u in updates.values() if self._traits.clips or not u.has_losses]
        if not _lie_nearer_zero(taken, origin):
            self._shrinking_rounds = 0
            return
        self._shrinking_rounds += 1
        fix = "Have the clients send whole models." if self._traits.clips else _REPORT_LOSSES
        may_add = self._shrinking_rounds == 1 and self._traits.is_users_own
        if may_add and adds_replies_to_model(base, round_, updates):
            raise InputError(
                f"{type(base).__name__} takes differences from the sites, and GA needs the models "
                f"that they trained. {fix}"
            )
        if self._shrinking_rounds == _ROUNDS_OF_SHRINKING:
            self._warn_once(
                "The sites' replies look like differences or gradients. If they are, GA's weights "
                f"are wrong, since it takes them for trained models. {fix}"
            )

    def check_replies_are_models(self, base: object, model: ArrayRecord, updates: Updates) -> None:
        """Refuse replies that GA had the sites score, if the base makes another thing of them."""
        scored = [update.model for update in updates.values() if not update.has_losses]
        if self._traits.is_users_own and scored and not any(_resembles(s, model) for s in scored):
            raise InputError(
                f"The train replies are unlike the model that {type(base).__name__} makes of them, "
                f"so GA cannot have the sites score them. {_REPORT_LOSSES}"
            )

    def sound(
        self, base: object, model: ArrayRecord, origin: ArrayRecord, updates: Updates
    ) -> ArrayRecord | None:
        """Return the base's model without what would make all the sites' losses NaN, or None."""
        model = _with_former_masks(model, origin)
        if not is_bounded(model, origin, math.inf):
            cause = f"{type(base).__name__} made NaN or infinity of finite updates"
            # A user's own base may mean to, as for a class that no site has.
            if not self._traits.is_users_own:
                log(WARNING, "%s, so the model stays as it is.", cause)
                return None
            self._warn_once(f"{cause}.")
        return self._without_negative_variances(base, model, origin, updates)

    def _without_negative_variances(
        self, base: object, model: ArrayRecord, origin: ArrayRecord, updates: Updates
    ) -> ArrayRecord:
        mended = {}
        for name, values in numbers_in(model):
            if not (VARIANCE.search(name) or name.isdigit()) or not np.any(values < 0):
                continue
            former = counterpart(origin, name, values)
            sent = (counterpart(update.model, name, values) for update in updates.values())
            if former is None or any(v is None or np.any(v < 0) for v in (former, *sent)):
                continue
            if name.isdigit() and not former.all():
                continue  # More likely a bias that began at 0.
            cause = f'{type(base).__name__} made array "{name}" negative, though no site did'
            if name.isdigit():
                effect = "If it is a BatchNorm variance, the model's outputs are NaN"
            else:
                # Not the sites' mean, which would get round a DP wrapper's noise.
                mended[name] = np.where(values < 0, former, values).astype(values.dtype)
                effect = "It is a variance, so GA keeps its former values there"
            self._warn_once(
                f"{cause}. {effect}. Keep BatchNorm's statistics away from server optimisers and "
                "noise, or use GroupNorm.",
                topic="negative variance",
            )
        return ArrayRecord({**model, **to_record(mended)}) if mended else model


@dataclass
class Losses:
    """The sites that count in a round, and their losses before and after training.

    A site whose evaluation failed still counts, but lacks that loss.
    """

    updates: dict[str, Update]
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    gap_errors: dict[str, float] = field(default_factory=dict)

    def drop_diverged(self) -> None:
        """Leave out each site whose loss has diverged, unless the global model is to blame."""
        blames_model = len(self.before) > 1 and not any(map(_is_sane, self.before.values()))
        if blames_model:
            # Leaving all of them out would keep that model for good.
            log(
                WARNING,
                "The global model's loss is NaN or infinite at every site, so there are no gaps.",
            )
        for site in list(self.updates):
            diverged = [of for of in (self.before, self.after) if not _is_sane(of.get(site, 0))]
            if diverged and not blames_model:
                _leave_out(site, f"its loss is NaN, infinite or beyond {_LARGEST_LOSS:.2g}")
                del self.updates[site]
                diverged = [self.before, self.after]
            for by_site in diverged:
                by_site.pop(site, None)


def _is_sane(loss: float) -> bool:
    return abs(loss) <= _LARGEST_LOSS


def _leave_out(site: str, reason: str) -> None:
    log(WARNING, '"%s" is left out of the round: %s.', site, reason)


def _without_losses(update: Update) -> Update:
    kept = {k: v for k, v in update.metrics.items() if k not in (LOSS_BEFORE, LOSS_AFTER)}
    return replace(update, metrics=kept)


def _under_replies_names(model: ArrayRecord, updates: Updates) -> ArrayRecord:
    """Return the global model, renamed if it is a bare list of the arrays that all sites name."""
    replies = [update.model for update in updates.values()]
    if not replies or any(r.keys() & model.keys() or list(r) != list(replies[0]) for r in replies):
        return model
    is_bare = any(all(map(str.isdigit, record)) for record in (model, replies[0]))
    if not is_bare or list(layout_of(replies[0]).values()) != list(layout_of(model).values()):
        return model
    return ArrayRecord(dict(zip(replies[0], model.values(), strict=True)))


def _prevailing(layouts: Mapping[str, ArrayShapes], model: ArrayShapes) -> ArrayShapes:
    """Return the model's layout if any site has it, or else the one that most sites have."""
    votes = Counter(frozenset(layout.items()) for layout in layouts.values())
    return max(
        layouts.values(),
        key=lambda lay: (
            lay == model,
            votes[frozenset(lay.items())],
            len(lay.items() & model.items()),
        ),
    )


def _broadcasts(layout: ArrayShapes, expected: ArrayShapes) -> bool:
    """Tell whether NumPy would add an array of the wrong shape to the expected one in silence."""
    pairs = ((shape, expected.get(name)) for name, shape in layout.items())
    return any(
        all(m == n or 1 in (m, n) for m, n in zip(one[::-1], other[::-1], strict=False))
        for one, other in pairs
        if one is not None and other is not None and one != other
    )


def _lie_nearer_zero(replies: Iterable[ArrayRecord], model: ArrayRecord) -> bool:
    """Tell whether the replies' mean r is nearer to 0 than to the model θ, that is 2 r·θ < θ·θ."""
    lead = 0.0
    for reply in replies:
        for name, values in numbers_in(reply):
            start = counterpart(model, name, values)
            if start is not None and values.dtype.kind == "f" and np.isfinite(start).all():
                start = start.astype(np.float64)
                lead += float(np.vdot(start, start - 2.0 * values.astype(np.float64)).real)
    return lead > 0


def _laid_over(model: ArrayRecord, reply: ArrayRecord) -> ArrayRecord:
    """Return the model that a site trained, if its reply has fewer or more arrays than that."""
    shared = model.keys() & reply.keys()
    if not shared or model.keys() == reply.keys():
        return reply
    shapes, sent = layout_of(model), layout_of(reply)
    if any(shapes[name] != sent[name] for name in shared):
        return reply
    return ArrayRecord({name: reply.get(name, array) for name, array in model.items()})


def _resembles(reply: ArrayRecord, model: ArrayRecord) -> bool:
    """Tell whether a reply has any of a model's weights, and not as quantised codes."""
    weights = [(name, v) for name, v in numbers_in(model) if v.dtype.kind == "f"]
    sent = (counterpart(reply, name, values) for name, values in weights)
    return not weights or any(
        v is not None and (v.dtype.kind == "f" or v.itemsize > 2) for v in sent
    )


def _with_former_masks(model: ArrayRecord, origin: ArrayRecord) -> ArrayRecord:
    """Give back a model's own infinities, of which a weight of 0 or a subtraction makes NaN."""
    mended = {}
    for name, values in numbers_in(model):
        if (lost := ~np.isfinite(values)).any():
            former = counterpart(origin, name, values)
            if former is not None:
                is_mask = np.abs(former) >= np.float64(_LARGEST_VALUE)
                mended[name] = np.where(lost & is_mask, former, values).astype(values.dtype)
    return ArrayRecord({**model, **to_record(mended)}) if mended else model


def _with_former_dtypes(model: ArrayRecord, origin: ArrayRecord, updates: Updates) -> ArrayRecord:
    """Undo the widening that averaging brings, but never to less than the sites sent.

    So a counter stays an integer, and weights that were merely written as integers do not.
    """
    templates = {}
    for name, values in numbers_in(model):
        former = counterpart(origin, name, values)
        if former is None or former.dtype == values.dtype:
            continue
        replies = (counterpart(update.model, name, values) for update in updates.values())
        sent = {reply.dtype for reply in replies if reply is not None}
        if former.dtype.kind in "fc":
            dtype = np.result_type(former.dtype, *(d for d in sent if d.kind in "fc"))
        elif floats := [d for d in sent if d.kind in "fc"]:
            dtype = np.result_type(*floats)
        else:
            dtype = former.dtype if sent else values.dtype
        templates[name] = np.empty(0, dtype)
    return restore_dtypes(model, to_record(templates)) if templates else model
