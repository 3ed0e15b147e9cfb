"""GA's checks of the arrays and losses that go into a base, and of the model that comes out.

They guard against accidents in apps that GA knows nothing about: sites that diverge or have another
model, clients that send differences, and bases that break BatchNorm's statistics.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fedsight.core.errors import InputError, RunError, listed
from fedsight.strategies.log import WarnOnce, log
from fedsight.strategies.probing import BaseProbe, adds_replies_to_model
from fedsight.strategies.replies import (
    Aggregate,
    Round,
    Update,
    Updates,
    counterpart,
    numbers_in,
    shapes_of,
    with_arrays,
)
from fedsight.strategies.reweighting import VARIANCE, BaseTraits

Shapes = Mapping[str, tuple[int, ...] | None]

# Norms and server optimisers square the values, and the squares must fit into float32. A Python
# float would be cast to an array's dtype, and overflow.
_LARGEST_VALUE = np.float64(1e18)
# No model that is learning loses half of its length in so many rounds running.
_ROUNDS_OF_SHRINKING = 3
_REPORT_LOSSES = "Have each train reply report its two losses with fedsight.ga.with_losses."


class Screen:
    """Makes the checks over one run."""

    def __init__(self, traits: BaseTraits, warn_once: WarnOnce) -> None:
        self._traits, self._warn_once = traits, warn_once
        needs_check = not (traits.follows_weights or traits.rewrites_arrays)
        self._probe = BaseProbe(needs_check) if needs_check or traits.is_custom else None
        self._has_passed_any = False
        self._shrinking_rounds = 0

    def usable_updates(self, round_: Round) -> dict[str, Update]:
        """Leave out each update that is empty, has diverged or does not fit the model."""
        updates = {}
        for site, update in round_.updates.items():
            records = (update.model, *update.other_arrays)
            if not 0 < update.examples < _LARGEST_VALUE:
                _leave_out(site, f"it trained on {update.examples} examples")
            elif not all(_is_bounded(record, round_.model, _LARGEST_VALUE) for record in records):
                reason = f"its update holds NaN, infinity or a value beyond {_LARGEST_VALUE:g}"
                _leave_out(site, reason)
            else:
                updates[site] = update
        updates = updates and self._matching(updates, round_.model)
        self._refuse_differences(round_, updates)
        return updates

    def aggregate(self, round_: Round, weighted: Updates, sent: Updates) -> Aggregate:
        """Return the base's model, with what aggregation broke repaired, or None if it is NaN."""
        name = type(round_.base).__name__
        if self._probe:
            model, metrics = self._probe.aggregate(round_, weighted)
        else:
            model, metrics = round_.aggregate(round_.base, weighted)
        if model is None:
            return Aggregate(None, metrics)

        model = _with_former_masks(with_former_dtypes(model, round_.model, sent), round_.model)
        scored = [update.model for update in sent.values() if not update.has_losses]
        if self._traits.is_custom and scored and not any(_resembles(s, model) for s in scored):
            raise InputError(
                f"The train replies are unlike the model that {name} makes of them, so GA cannot "
                f"have the sites score them. {_REPORT_LOSSES}"
            )
        if not _is_bounded(model, round_.model, np.float64("inf")):
            cause = f"{name} made NaN or infinity of finite updates"
            if not self._traits.is_custom:
                log(WARNING, "%s, so the model stays as it is.", cause)
                return Aggregate(None, metrics)
            self._warn_once(f"{cause}.")  # It may mean to, as for a class that no site has.
        return Aggregate(self._without_negative_variances(round_, model, sent), metrics)

    def _matching(self, updates: Updates, model: ArrayRecord) -> dict[str, Update]:
        """Match each site's arrays, by name and shape, with the model's or the other sites'."""
        traits, of_model = self._traits, shapes_of(model)
        of_site = {site: shapes_of(update.model) for site, update in updates.items()}
        expected = of_model if traits.subtracts_model else _most_common(of_site.values(), of_model)
        if traits.rewrites_arrays and None in expected.values():
            raise InputError(
                "GA cannot read the sites' arrays, and this base needs it to put the weights into "
                "them. Send NumPy arrays in Flower's encoding, or wrap a strategy that averages."
            )
        site, shapes = next(iter(of_site.items()))
        if expected not in of_site.values() and not self._has_passed_any:
            raise RunError(
                f'No site\'s arrays fit the global model, as this base needs. At "{site}", '
                f"{_describe_mismatch(shapes, expected)}. Give the server and the clients the "
                "same model."
            )

        # Flower's DP wrappers and FedAvgM pair arrays by their positions.
        order = list(of_model if expected.keys() == of_model.keys() else expected)
        matching = {}
        for site, update in updates.items():
            if of_site[site] == expected:
                ordered = ArrayRecord({name: update.model[name] for name in order})
                is_ordered = list(update.model) == order
                matching[site] = update if is_ordered else replace(update, model=ordered)
                continue
            reason = _describe_mismatch(of_site[site], expected)
            # A custom base may expect the sites to differ, but not that NumPy stretches an array.
            may_differ = traits.is_custom and not traits.rewrites_arrays
            if may_differ and not _broadcasts(of_site[site], expected):
                matching[site] = update
                self._warn_once(
                    f'"{site}" differs from the other sites, which the base may intend: {reason}.',
                    topic=f"arrays of {site}",
                )
            else:
                _leave_out(site, reason)
        self._has_passed_any |= bool(matching)
        return matching

    def _refuse_differences(self, round_: Round, updates: Updates) -> None:
        """Refuse replies that are differences or gradients, where GA would take them for models."""
        taken = [u.model for u in updates.values() if self._traits.clips or not u.has_losses]
        is_shrinking = _lie_nearer_zero(taken, round_.model)
        self._shrinking_rounds = self._shrinking_rounds + 1 if is_shrinking else 0
        fix = "Have the clients send whole models." if self._traits.clips else _REPORT_LOSSES
        may_add = self._shrinking_rounds == 1 and self._traits.is_custom
        if may_add and adds_replies_to_model(round_, updates):
            raise InputError(
                f"{type(round_.base).__name__} takes differences from the sites, and GA needs the "
                f"models that they trained. {fix}"
            )
        if self._shrinking_rounds == _ROUNDS_OF_SHRINKING:
            self._warn_once(
                "The sites' replies look like differences or gradients. If they are, GA's weights "
                f"are wrong, since it takes them for trained models. {fix}"
            )

    def _without_negative_variances(
        self, round_: Round, model: ArrayRecord, updates: Updates
    ) -> ArrayRecord:
        repaired = {}
        for name, values, former in _with_former(model, round_.model):
            # In a bare list, an array with zeros is more likely a bias that began at 0.
            may_be_variance = former.all() if name.isdigit() else VARIANCE.search(name)
            if not may_be_variance or not np.any(values < 0):
                continue
            sent = (counterpart(update.model, name, values) for update in updates.values())
            if any(array is None or np.any(array < 0) for array in (former, *sent)):
                continue
            if name.isdigit():
                effect = "If it is a BatchNorm variance, the model's outputs are NaN"
            else:
                # Not the sites' mean, which would get round a DP wrapper's noise.
                repaired[name] = np.where(values < 0, former, values).astype(values.dtype)
                effect = "It is a variance, so GA keeps its former values there"
            self._warn_once(
                f'{type(round_.base).__name__} made array "{name}" negative, though no site did. '
                f"{effect}. Keep BatchNorm's statistics away from server optimisers and noise, or "
                "use GroupNorm.",
                topic="negative variance",
            )
        return with_arrays(model, repaired)


def _leave_out(site: str, reason: str) -> None:
    log(WARNING, '"%s" is left out of the round: %s.', site, reason)


def _with_former(
    model: ArrayRecord, origin: ArrayRecord
) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Yield the name and both values of each array that two models have in the same shape."""
    for name, values in numbers_in(model):
        if (former := counterpart(origin, name, values)) is not None:
            yield name, values, former


def _describe_mismatch(shapes: Shapes, expected: Shapes) -> str:
    """Describe the first way in which a site's arrays are not the expected ones."""
    if missing := [name for name in expected if name not in shapes]:
        return f'it sent no array "{missing[0]}", only: {listed(shapes) or "nothing"}'
    name = next(name for name in shapes if name not in expected or shapes[name] != expected[name])
    if name not in expected:
        return f'it sent an unexpected array "{name}"'
    found, wanted = (
        "unreadable as a NumPy array" if shape is None else f"of shape {shape}"
        for shape in (shapes[name], expected[name])
    )
    return f'its array "{name}" is {found}, and should be {wanted}'


def _is_bounded(model: ArrayRecord, origin: ArrayRecord, limit: np.float64) -> bool:
    """Tell whether all values are below the limit, but where the origin's are not, as in masks."""
    for name, values in numbers_in(model):
        if not (within := np.abs(values) < limit).all():
            original = counterpart(origin, name, values)
            if original is None:
                return False
            kept = np.isfinite(values) | np.isclose(values, original, equal_nan=True)
            if not np.all(within | (kept & ~(np.abs(original) < limit))):
                return False
    return True


def _most_common(of_sites: Collection[Shapes], of_model: Shapes) -> Shapes:
    """Return the model's shapes if any site has them, or else those that most sites have."""
    votes = Counter(frozenset(shapes.items()) for shapes in of_sites)
    return max(of_sites, key=lambda shapes: (shapes == of_model, votes[frozenset(shapes.items())]))


def _broadcasts(shapes: Shapes, expected: Shapes) -> bool:
    """Tell whether NumPy would add an array of the wrong shape to the expected one in silence."""
    pairs = ((shape, expected.get(name)) for name, shape in shapes.items())
    return any(
        all(m == n or 1 in (m, n) for m, n in zip(one[::-1], other[::-1], strict=False))
        for one, other in pairs
        if one is not None and other is not None and one != other
    )


def _lie_nearer_zero(replies: Iterable[ArrayRecord], model: ArrayRecord) -> bool:
    """Tell whether the replies' mean r is nearer to 0 than to the model θ, that is 2 r·θ < θ·θ."""
    margin = 0.0
    for reply in replies:
        for _, values, start in _with_former(reply, model):
            if values.dtype.kind == "f" and np.isfinite(start).all():
                start = start.astype(np.float64)
                margin += float(np.vdot(start, start - 2.0 * values.astype(np.float64)).real)
    return margin > 0


def _resembles(reply: ArrayRecord, model: ArrayRecord) -> bool:
    """Tell whether a reply has any of a model's weights, and not as quantised codes."""
    weights = [(name, v) for name, v in numbers_in(model) if v.dtype.kind == "f"]
    sent = (counterpart(reply, name, values) for name, values in weights)
    return not weights or any(
        v is not None and (v.dtype.kind == "f" or v.itemsize > 2) for v in sent
    )


def _with_former_masks(model: ArrayRecord, origin: ArrayRecord) -> ArrayRecord:
    """Give back a model's own infinities, of which a weight of 0 or a subtraction makes NaN."""
    repaired = {}
    for name, values, former in _with_former(model, origin):
        if (lost := ~np.isfinite(values)).any():
            is_mask = np.abs(former) >= _LARGEST_VALUE
            repaired[name] = np.where(lost & is_mask, former, values).astype(values.dtype)
    return with_arrays(model, repaired)


def with_former_dtypes(model: ArrayRecord, origin: ArrayRecord, updates: Updates) -> ArrayRecord:
    """Undo the widening that averaging brings, but never to less than the sites sent.

    So a counter stays an integer, and weights that were merely written as integers do not.
    """
    restored = {}
    for name, values, former in _with_former(model, origin):
        if former.dtype == values.dtype:
            continue
        replies = (counterpart(update.model, name, values) for update in updates.values())
        sent = {reply.dtype for reply in replies if reply is not None}
        if floats := [dtype for dtype in (former.dtype, *sent) if dtype.kind in "fc"]:
            restored[name] = values.astype(np.result_type(*floats))
        elif sent:
            restored[name] = values.round().astype(former.dtype)
    return with_arrays(model, restored)
