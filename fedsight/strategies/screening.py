"""GA's checks of the arrays and losses that go into a base, and of the model that comes out.

They guard against accidents in apps that GA knows nothing about: sites that diverge or have another
model, clients that send differences, and bases that break BatchNorm's statistics.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from logging import WARNING

import numpy as np
from flwr.app import ArrayRecord

from fedsight.algorithms.ga import Losses
from fedsight.config.protocol import restore_dtypes, to_record
from fedsight.core.errors import InputError, RunError, first_line, listed
from fedsight.strategies.log import log
from fedsight.strategies.probing import adds_replies_to_model
from fedsight.strategies.replies import RoundReplies, Update, Updates, counterpart, numbers_in
from fedsight.strategies.reweighting import VARIANCE, BaseTraits

# Each array's shape by its name. An array in an encoding of the app's own has none.
ArrayShapes = dict[str, tuple[int, ...] | None]

# Norms and server optimisers square the values, and the squares must fit into float32.
_LARGEST_VALUE = 1e18
_LARGEST_LOSS = float(np.finfo(np.float32).max)
# No model that is learning loses half of its length in so many rounds running.
_ROUNDS_OF_SHRINKING = 3
_REPORT_LOSSES = "Have each train reply report its two losses with fedsight.ga.with_losses."


class WarnOnce:
    """Logs a warning, unless it has logged one on the same topic: by default, the same text."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, text: str, topic: str | None = None) -> None:
        """Log the text if its topic is new."""
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            log(WARNING, "%s", text)


@dataclass
class ScreenedUpdates:
    """The updates that the base may see.

    Attributes
    ----------
    global_model
        The model that the sites started from, under the names that their replies use.
    mismatches
        How a site's arrays differ from the others', if a custom base may intend that.
    """

    global_model: ArrayRecord
    updates: dict[str, Update]
    mismatches: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def explaining_failure_of(self, base: object) -> Iterator[None]:
        """If the base fails meanwhile, name a site whose arrays may be the cause."""
        try:
            yield
        except Exception as error:
            site = next((site for site in self.mismatches if site in self.updates), None)
            if site is None or isinstance(error, InputError):
                raise
            raise RunError(
                f'{type(base).__name__} failed to aggregate: {first_line(error)}. "{site}" differs '
                f"from the other sites: {self.mismatches[site]}. Give every site the same model."
            ) from error


class Screen:
    """Makes the checks over one run, unless the app has said that it makes its own."""

    def __init__(self, traits: BaseTraits, warn_once: WarnOnce) -> None:
        self._traits = traits
        self._warn_once = warn_once
        self._has_passed_any = False
        self._shrinking_rounds = 0

    def check_updates(self, base: object, replies: RoundReplies) -> ScreenedUpdates:
        """Leave out each update that is empty, has diverged or does not fit the model."""
        origin = _under_replies_names(replies.global_model, replies.updates)
        if self._traits.is_trusted:
            return ScreenedUpdates(origin, dict(replies.updates))
        updates = {}
        for site, update in replies.updates.items():
            records = (update.model, *update.other_arrays)
            if not 0 < update.weight < _LARGEST_VALUE:
                _leave_out(site, f"it trained on {update.weight} examples")
            elif not all(_is_bounded(record, origin, _LARGEST_VALUE) for record in records):
                _leave_out(
                    site, f"its update holds NaN, infinity or a value beyond {_LARGEST_VALUE:g}"
                )
            else:
                updates[site] = update
        usable = self._match_arrays(updates, origin) if updates else ScreenedUpdates(origin, {})
        self._refuse_differences(base, replies, origin, usable.updates)
        return usable

    def drop_diverged(self, usable: ScreenedUpdates, losses: Losses) -> None:
        """Leave out each site whose loss has diverged, unless the global model is to blame."""
        if self._traits.is_trusted:
            return
        both = [losses.before, losses.after]
        blames_model = len(losses.before) > 1 and not any(
            map(_is_finite_loss, losses.before.values())
        )
        if blames_model:
            # Leaving all of them out would keep that model for good.
            log(
                WARNING,
                "The global model's loss is NaN or infinite at every site, so there are no gaps.",
            )
        for site in list(usable.updates):
            diverged = [by_site for by_site in both if not _is_finite_loss(by_site.get(site, 0))]
            if diverged and not blames_model:
                _leave_out(site, f"its loss is NaN, infinite or beyond {_LARGEST_LOSS:.2g}")
                del usable.updates[site]
                diverged = both
            for by_site in diverged:
                by_site.pop(site, None)

    def check_model(
        self, base: object, model: ArrayRecord, usable: ScreenedUpdates
    ) -> ArrayRecord | None:
        """Return the base's model, with what aggregation broke repaired, or None if it is NaN."""
        origin, updates = usable.global_model, usable.updates
        model = _with_former_dtypes(model, origin, updates)
        if self._traits.is_trusted:
            return model
        self._require_replies_are_models(base, model, updates)
        model = _with_former_masks(model, origin)
        if not _is_bounded(model, origin, math.inf):
            cause = f"{type(base).__name__} made NaN or infinity of finite updates"
            # A custom base may mean to, as for a class that no site has.
            if not self._traits.is_custom:
                log(WARNING, "%s, so the model stays as it is.", cause)
                return None
            self._warn_once(f"{cause}.")
        return self._without_negative_variances(base, model, origin, updates)

    def _match_arrays(self, updates: dict[str, Update], origin: ArrayRecord) -> ScreenedUpdates:
        """Match each site's arrays, by name and shape, with the model's or the other sites'."""
        traits = self._traits
        layouts = {site: _layout_of(update.model) for site, update in updates.items()}
        global_layout = _layout_of(origin)
        expected = (
            global_layout if traits.subtracts_model else _most_common_layout(layouts, global_layout)
        )
        if traits.rewrites_arrays and None in expected.values():
            raise InputError(
                "GA cannot read the sites' arrays, and this base needs it to put the weights into "
                "them. Send NumPy arrays in Flower's encoding, or wrap a strategy that averages."
            )
        mismatches = {
            site: _describe_mismatch(layout, expected)
            for site, layout in layouts.items()
            if layout != expected
        }
        if len(mismatches) == len(updates) and not self._has_passed_any:
            site, reason = next(iter(mismatches.items()))
            raise RunError(
                f'No site\'s arrays fit the global model, as this base needs. At "{site}", '
                f"{reason}. Give the server and the clients the same model."
            )
        if not traits.is_custom and any(
            global_layout.get(name, shape) != shape for name, shape in expected.items()
        ):
            site = next(site for site in updates if site not in mismatches)
            reason = _describe_mismatch(expected, global_layout)
            self._warn_once(f'The model changes shape, as no reply fits it. At "{site}", {reason}.')

        # A custom base may expect the sites to differ, but not that NumPy stretches an array.
        may_differ = traits.is_custom and not traits.rewrites_arrays
        for site, reason in list(mismatches.items()):
            if may_differ and not _broadcasts(layouts[site], expected):
                self._warn_once(
                    f'"{site}" differs from the other sites, which the base may intend: {reason}.',
                    topic=f"arrays of {site}",
                )
            else:
                _leave_out(site, reason)
                del updates[site], mismatches[site]
        # Flower's DP wrappers and FedAvgM pair arrays by their positions.
        order = list(global_layout if expected.keys() == global_layout.keys() else expected)
        for site, update in updates.items():
            if site not in mismatches and list(update.model) != order:
                ordered = ArrayRecord({name: update.model[name] for name in order})
                updates[site] = replace(update, model=ordered)
        self._has_passed_any |= bool(updates)
        return ScreenedUpdates(origin, updates, mismatches)

    def _refuse_differences(
        self, base: object, replies: RoundReplies, origin: ArrayRecord, updates: Updates
    ) -> None:
        """Refuse replies that are differences or gradients, where GA would take them for models."""
        taken = [u.model for u in updates.values() if self._traits.clips or not u.has_losses]
        if not _lie_nearer_zero(taken, origin):
            self._shrinking_rounds = 0
            return
        self._shrinking_rounds += 1
        fix = "Have the clients send whole models." if self._traits.clips else _REPORT_LOSSES
        may_add = self._shrinking_rounds == 1 and self._traits.is_custom
        if may_add and adds_replies_to_model(base, replies, updates):
            raise InputError(
                f"{type(base).__name__} takes differences from the sites, and GA needs the models "
                f"that they trained. {fix}"
            )
        if self._shrinking_rounds == _ROUNDS_OF_SHRINKING:
            self._warn_once(
                "The sites' replies look like differences or gradients. If they are, GA's weights "
                f"are wrong, since it takes them for trained models. {fix}"
            )

    def _require_replies_are_models(
        self, base: object, model: ArrayRecord, updates: Updates
    ) -> None:
        """Refuse replies that GA had the sites score, if the base makes another thing of them."""
        scored = [update.model for update in updates.values() if not update.has_losses]
        if self._traits.is_custom and scored and not any(_resembles(s, model) for s in scored):
            raise InputError(
                f"The train replies are unlike the model that {type(base).__name__} makes of them, "
                f"so GA cannot have the sites score them. {_REPORT_LOSSES}"
            )

    def _without_negative_variances(
        self, base: object, model: ArrayRecord, origin: ArrayRecord, updates: Updates
    ) -> ArrayRecord:
        repaired = {}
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
                repaired[name] = np.where(values < 0, former, values).astype(values.dtype)
                effect = "It is a variance, so GA keeps its former values there"
            self._warn_once(
                f"{cause}. {effect}. Keep BatchNorm's statistics away from server optimisers and "
                "noise, or use GroupNorm.",
                topic="negative variance",
            )
        return ArrayRecord({**model, **to_record(repaired)}) if repaired else model


def _layout_of(model: ArrayRecord) -> ArrayShapes:
    """Return the shapes that the arrays really have, whatever their labels say."""
    return dict.fromkeys(model) | {name: values.shape for name, values in numbers_in(model)}


def _describe_mismatch(layout: ArrayShapes, expected: ArrayShapes) -> str:
    """Describe the first way in which a site's arrays are not the expected ones."""
    if missing := [name for name in expected if name not in layout]:
        return f'it sent no array "{missing[0]}", only: {listed(layout) or "nothing"}'
    name = next(name for name in layout if name not in expected or layout[name] != expected[name])
    if name not in expected:
        return f'it sent an unexpected array "{name}"'
    found, wanted = (
        "unreadable as a NumPy array" if shape is None else f"of shape {shape}"
        for shape in (layout[name], expected[name])
    )
    return f'its array "{name}" is {found}, and should be {wanted}'


def _is_bounded(model: ArrayRecord, origin: ArrayRecord, limit: float) -> bool:
    """Tell whether all values are below the limit, but where the origin's are not, as in masks."""
    bound = np.float64(limit)  # A Python float would be cast to the array's dtype, and overflow.
    for name, values in numbers_in(model):
        if not (within := np.abs(values) < bound).all():
            original = counterpart(origin, name, values)
            if original is None:
                return False
            kept = np.isfinite(values) | np.isclose(values, original, equal_nan=True)
            if not np.all(within | (kept & ~(np.abs(original) < bound))):
                return False
    return True


def _is_finite_loss(loss: float) -> bool:
    return abs(loss) <= _LARGEST_LOSS


def _leave_out(site: str, reason: str) -> None:
    log(WARNING, '"%s" is left out of the round: %s.', site, reason)


def _under_replies_names(model: ArrayRecord, updates: Updates) -> ArrayRecord:
    """Return the global model, renamed if it is a bare list of the arrays that all sites name."""
    replies = [update.model for update in updates.values()]
    if not replies or any(r.keys() & model.keys() or list(r) != list(replies[0]) for r in replies):
        return model
    is_bare = any(all(map(str.isdigit, record)) for record in (model, replies[0]))
    if not is_bare or list(_layout_of(replies[0]).values()) != list(_layout_of(model).values()):
        return model
    return ArrayRecord(dict(zip(replies[0], model.values(), strict=True)))


def _most_common_layout(layouts: Mapping[str, ArrayShapes], model: ArrayShapes) -> ArrayShapes:
    """Return the model's layout if any site has it, or else the one that most sites have."""
    votes = Counter(frozenset(layout.items()) for layout in layouts.values())
    return max(
        layouts.values(),
        key=lambda layout: (
            layout == model,
            votes[frozenset(layout.items())],
            len(layout.items() & model.items()),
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
    margin = 0.0
    for reply in replies:
        for name, values in numbers_in(reply):
            start = counterpart(model, name, values)
            if start is not None and values.dtype.kind == "f" and np.isfinite(start).all():
                start = start.astype(np.float64)
                margin += float(np.vdot(start, start - 2.0 * values.astype(np.float64)).real)
    return margin > 0


def laid_over(model: ArrayRecord, reply: ArrayRecord) -> ArrayRecord:
    """Return the model that a site trained, if its reply has fewer or more arrays than that."""
    shared = model.keys() & reply.keys()
    if not shared or model.keys() == reply.keys():
        return reply
    shapes, sent = _layout_of(model), _layout_of(reply)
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
    repaired = {}
    for name, values in numbers_in(model):
        if (lost := ~np.isfinite(values)).any():
            former = counterpart(origin, name, values)
            if former is not None:
                is_mask = np.abs(former) >= np.float64(_LARGEST_VALUE)
                repaired[name] = np.where(lost & is_mask, former, values).astype(values.dtype)
    return ArrayRecord({**model, **to_record(repaired)}) if repaired else model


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
