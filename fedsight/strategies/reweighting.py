"""How each base gets GA's weights, so that more weight means more influence, or why it cannot.

Flower's two APIs give their strategies the same names, so one table serves both.
"""

import copy
import random
import re
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import log
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsight.arrays import Vector
from fedsight.errors import InputError, first_line
from fedsight.protocol import from_record, to_record
from fedsight.strategies.ga_rule import weighted_median, weighted_trimmed_mean
from fedsight.strategies.replies import (
    Aggregate,
    Metrics,
    RoundReplies,
    Update,
    counterpart,
    numbers_in,
)

Updates = Mapping[str, Update]
SiteWeights = Mapping[str, float]
# Takes the sites' updates, their weights and the global model; returns what the base is to see.
Reweighting = Callable[[Updates, SiteWeights, ArrayRecord], Updates]

# Stands in for a weight of 0 where the base would divide by it.
_LEAST_WEIGHT = 1e-9
# BatchNorm's variances, as PyTorch, Keras and Flax call them.
VARIANCE = re.compile(r"(^|[./])(running_var|moving_variance|var)(:\d+)?$")

_SELECTS = "it selects among the updates and does not weight them"
_JOINS_TREES = "it joins trees and does not average models"
_CLIPS_AT_SITES = (
    "the sites clip their own updates, so unequal weights would exceed what its noise hides"
)
_REFUSALS = {
    "Bulyan": _SELECTS,
    "QFedAvg": "it has weights of its own",
    "DifferentialPrivacyClientSideFixedClipping": _CLIPS_AT_SITES,
    "DifferentialPrivacyClientSideAdaptiveClipping": _CLIPS_AT_SITES,
    "DPFedAvgFixed": _CLIPS_AT_SITES,
    "FedXgbBagging": _JOINS_TREES,
    "FedXgbCyclic": _JOINS_TREES,
    "FedXgbNnAvg": _JOINS_TREES,
    "QuotientOneShot": "it has one round and no shared model",
    "Adjuster": "it sets the weights itself",
}
_KRUM = {"Krum", "MultiKrum"}
_ROBUST = {"FedMedian", "FedTrimmedAvg", *_KRUM}
_CLIP_AT_SERVER = {
    "DifferentialPrivacyServerSideFixedClipping",
    "DifferentialPrivacyServerSideAdaptiveClipping",
}
_SERVER_OPTIMISERS = {"FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"}
_FOLLOW_WEIGHTS = {"FedAvg", "FaultTolerantFedAvg", "FedAvgAndroid", *_SERVER_OPTIMISERS}


@dataclass(frozen=True)
class Traits:
    """What GA can tell of a base from its classes."""

    hand_over: Reweighting
    # Some of the code that aggregates is neither Flower's nor fedsight's.
    is_users_own: bool
    # It is one of fedsight's, whose app has vetted the replies and will vet the model.
    is_vetted: bool
    # It adds noise that is sized for a mean over all the sites that reply.
    clips: bool
    # The global model is subtracted from the replies, which must therefore have its arrays.
    subtracts_model: bool
    # The user's code writes the evaluate messages, and may add what the clients need.
    configures_evaluation: bool

    @property
    def rewrites_arrays(self) -> bool:
        """Whether GA puts the weights into the models, where no base can ignore them."""
        return self.hand_over not in (as_weights, as_counts, as_positive_weights)


def traits_of(base: object) -> Traits:
    """Return what GA needs to know of a base, or raise the reason why it cannot work over it."""
    layers, is_own = layers_of(base), _is_users_own(base)
    clips = any(_known_names(layer) & _CLIP_AT_SERVER for layer in layers)
    # FedAvgM without momentum or a learning rate is FedAvg.
    optimises = _known_names(layers[-1]) & _SERVER_OPTIMISERS and setting_of(
        base, "server_opt", True
    )
    return Traits(
        hand_over=_handover_for(base),
        is_users_own=is_own,
        is_vetted=_is_marked(base),
        clips=clips,
        subtracts_model=clips or (bool(optimises) and not is_own),
        configures_evaluation=not all(
            _author(layer, "configure_evaluate").__module__.startswith("flwr.") for layer in layers
        ),
    )


def _handover_for(base: object) -> Reweighting:
    """Return the way to give this base GA's weights, or raise the reason why there is none.

    A base of which nothing is known gets `as_counts`, and has yet to show that it follows them.
    """
    layers = layers_of(base)
    for layer in layers:
        _refuse_if_unweighted(layer)
    innermost = _known_names(layers[-1])
    for layer in layers:
        if _known_names(layer) & _CLIP_AT_SERVER:
            if innermost & _ROBUST:
                reason = "under clipping a weight scales an update, which would make it an outlier"
                raise _refusal(layers[-1], reason)
            return partial(as_scaled_updates, layer)
    if "FedMedian" in innermost:
        return as_median
    if "FedTrimmedAvg" in innermost:
        return partial(as_trimmed_mean, layers[-1])
    if innermost & _KRUM:
        return as_positive_weights
    is_tested = _is_marked(base) or _author(base).__name__ in _FOLLOW_WEIGHTS
    return as_weights if is_tested and not _is_users_own(base) else as_counts


def is_called_by_dp_wrapper() -> bool:
    """Tell whether one of Flower's DP strategies wraps GA, which only the call stack shows."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(re.match(r"flwr\.server(app)?\.strategy\.dp", module) for module in modules)


def _is_users_own(base: object) -> bool:
    """Tell whether any of the code that aggregates is neither Flower's nor fedsight's."""
    return not all(
        _is_marked(layer) or _author(layer).__module__.startswith("flwr.")
        for layer in layers_of(base)
    )


def layers_of(base: object) -> list[Any]:
    """Return a strategy and, if it is a wrapper, those inside it."""
    inner = [value for value in vars(base).values() if isinstance(value, Strategy | LegacyStrategy)]
    is_wrapper = len(inner) == 1 and "FedAvg" not in _known_names(base)
    return [base, *layers_of(inner[0])] if is_wrapper else [base]


def setting_of(base: object, name: str, default: Any = None) -> Any:
    """Return an attribute of a strategy, or of one that it wraps."""
    return next((getattr(s, name) for s in layers_of(base) if hasattr(s, name)), default)


def _is_marked(layer: object) -> bool:
    """Tell whether this is one of fedsight's bases, whose own tests show that weights count."""
    return getattr(layer, "_follows_weights", False)


def _author(layer: object, method: str | None = None) -> type:
    """Return the class whose code a method runs: by default, the one that aggregates."""
    method = method or ("aggregate_train" if isinstance(layer, Strategy) else "aggregate_fit")
    return next(cls for cls in type(layer).__mro__ if method in vars(cls))


def _known_names(layer: object) -> set[str]:
    classes = type(layer).__mro__
    return {cls.__name__ for cls in classes if cls.__module__.startswith(("flwr.", "fedsight."))}


def _refuse_if_unweighted(layer: Any) -> None:
    names = _known_names(layer)
    if refused := names & _REFUSALS.keys():
        raise _refusal(layer, _REFUSALS[min(refused)])
    if names & _KRUM:
        setting = "num_nodes_to_select" if isinstance(layer, Strategy) else "num_clients_to_keep"
        if getattr(layer, setting) < 2:
            raise _refusal(layer, f"{_SELECTS}, unless its {setting} is 2 or more")


def _refusal(layer: object, reason: str) -> InputError:
    return InputError(
        f"GA cannot work over {type(layer).__name__}: {reason}. Wrap a strategy that averages, "
        "such as FedAvg, FedMedian, or FedAvg under server-side clipping."
    )


def as_weights(updates: Updates, weights: SiteWeights, _: ArrayRecord) -> Updates:
    """Put each weight in the place of the site's count of examples."""
    return {site: replace(update, weight=weights[site]) for site, update in updates.items()}


def as_counts(updates: Updates, weights: SiteWeights, model: ArrayRecord) -> Updates:
    """Share out the sites' examples by weight, for a base that may round them or know their sum."""
    scale = sum(update.weight for update in updates.values()) / sum(weights.values())
    return as_weights(updates, {site: a * scale for site, a in weights.items()}, model)


def as_positive_weights(updates: Updates, weights: SiteWeights, model: ArrayRecord) -> Updates:
    """Keep the weights above 0, for a base that averages only some of the sites."""
    return as_weights(updates, {site: max(a, _LEAST_WEIGHT) for site, a in weights.items()}, model)


def as_median(updates: Updates, weights: SiteWeights, _: ArrayRecord) -> Updates:
    """Give every site the weighted median, which the base's own median then leaves as it is."""
    return _agreed(updates, weights, weighted_median)


def as_trimmed_mean(base: Any, updates: Updates, weights: SiteWeights, _: ArrayRecord) -> Updates:
    """Likewise, and trim as much weight as the base's whole sites would hold if all were equal."""
    cut = int(base.beta * len(updates)) / len(updates)
    return _agreed(updates, weights, lambda values, a: weighted_trimmed_mean(values, a, cut))


def as_scaled_updates(
    base: Any, updates: Updates, weights: SiteWeights, model: ArrayRecord
) -> Updates:
    """Scale each update to θ + M·aᵢ·(θᵢ − θ), for a base that clips them and adds noise.

    The noise is sized for a mean with equal weights, so that is what the base must take.
    """
    origin, mean_weight = from_record(model), sum(weights.values()) / len(weights)
    scaled, norms = {}, []
    for site, update in updates.items():
        scale, ends = weights[site] / mean_weight, from_record(update.model)
        arrays = {name: _scaled(name, start, ends[name], scale) for name, start in origin.items()}
        with np.errstate(over="ignore"):
            norms.append(np.linalg.norm([np.linalg.norm(arrays[n] - origin[n]) for n in origin]))
        scaled[site] = replace(
            update, model=to_record(arrays) if norms[-1] else _still(model), weight=1.0
        )
    if min(norms) >= base.clipping_norm and len(set(weights.values())) > 1:
        log(
            WARNING,
            "GA's weights have no effect in this round: every update is clipped to the same "
            "length. Raise the clipping norm from %.3g to above %.3g.",
            base.clipping_norm,
            min(norms),
        )
    return scaled


def with_still_updates(handed: Updates, sent: Updates, model: ArrayRecord) -> Updates:
    """Give each site that GA left out an update of zero, so that no other's share grows."""
    if handed.keys() == sent.keys():
        return handed
    still = Update(_still(model), 1.0, next(iter(handed.values())).metrics)
    return {site: handed.get(site, still) for site in sent}


def _still(model: ArrayRecord) -> ArrayRecord:
    """Return the model with one value moved by a rounding error: Flower divides by the distance."""
    arrays = {name: _widened(values) for name, values in from_record(model).items()}
    first = next(values for values in arrays.values() if values.size)
    first.flat[0] += np.finfo(first.dtype).eps * max(abs(first.flat[0]), 1)
    return to_record(arrays)


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    """Return a copy that can be scaled and clipped: float16 overflows, and integers are refused."""
    return values.astype(np.promote_types(values.dtype, np.float32))


def _scaled(name: str, start: NDArray[Any], end: NDArray[Any], scale: float) -> NDArray[Any]:
    is_count, end = end.dtype.kind in "biu", _widened(end)
    if is_count or VARIANCE.search(name):
        return end
    scaled: NDArray[Any] = start + scale * (end - start)
    # In a bare list of arrays, any that is positive throughout may be a variance.
    if name.isdigit() and np.all(np.minimum(start, end) > 0) and np.any(scaled <= 0):
        return end
    return scaled


def _agreed(
    updates: Updates, weights: SiteWeights, centre: Callable[[NDArray[Any], Vector], NDArray[Any]]
) -> Updates:
    models = [update.model for update in updates.values()]
    vector = np.array([weights[site] for site in updates])
    agreed = ArrayRecord()
    for name in models[0]:
        values = np.stack([model[name].numpy() for model in models])
        dtype = values.dtype if values.dtype.kind == "f" else np.float64
        agreed.update(to_record({name: centre(values, vector).astype(dtype)}))
    return {site: replace(update, model=agreed) for site, update in updates.items()}


@contextmanager
def counting_examples(base: object, hook: str, restore: Callable[[Any], Any]) -> Iterator[None]:
    """While this lasts, the base's function for metrics gets its entries through `restore`."""
    holder = next((layer for layer in layers_of(base) if getattr(layer, hook, None)), None)
    if holder is None:
        yield
        return
    function = getattr(holder, hook)
    setattr(holder, hook, lambda entries, *rest: function(list(map(restore, entries)), *rest))
    try:
        yield
    finally:
        setattr(holder, hook, function)


def recounted(
    metrics: Metrics, suspects: Container[str], handed: Updates, sent: Updates
) -> Metrics:
    """Mend the metrics that a base averaged by hand, and so with GA's weights.

    They are known by their values, since the base may have renamed them.
    """
    means = {
        key: (by_weight, _mean(key, sent))
        for key in next(iter(sent.values())).metrics
        if (by_weight := _mean(key, handed)) is not None
    }

    def mended(name: str, value: Any) -> Any:
        for key in sorted(means, key=lambda key: key != name):
            by_weight, by_examples = means[key]
            is_alike = _is_numeric(value) and np.shape(value) == np.shape(by_weight)
            if is_alike and np.allclose(value, by_weight, rtol=1e-6, atol=0):
                return by_examples
        return value

    return {name: mended(name, v) if name in suspects else v for name, v in metrics.items()}


def _mean(key: str, updates: Updates) -> Any:
    values: list[Any] = [update.metrics.get(key) for update in updates.values()]
    if not all(map(_is_numeric, values)) or len({np.shape(value) for value in values}) > 1:
        return None
    return np.average(values, axis=0, weights=[u.weight for u in updates.values()]).tolist()


def _is_numeric(value: object) -> bool:
    return np.asarray(value).dtype.kind in "iuf"


class OwnBase:
    """Checks once, with real updates and a copy of the base, that weights change the model."""

    def __init__(self, needs_check: bool) -> None:
        self._is_checked = not needs_check
        self._unweighted_metrics: set[str] = set()

    def aggregate(self, base: object, round_: RoundReplies, handed: Updates) -> Aggregate:
        """Return what the base makes of the updates, with its metrics weighted by examples."""
        # The copy goes first, so that a file which the base writes ends up as the real one's.
        trial = None if self._is_checked else self._try_other_weights(base, round_, handed)
        real = round_.aggregate(base, handed)
        if trial and trial.model and real.model:
            self._compare(base, trial, real)
        if not real.metrics:
            return real
        suspects = set(real.metrics)
        if len({update.weight for update in handed.values()}) == 1:
            # A plain mean, which the base may well intend, now looks like a weighted one.
            suspects -= self._unweighted_metrics
        sent = {site: round_.updates[site] for site in handed}
        return Aggregate(real.model, recounted(real.metrics, suspects, handed, sent))

    def _try_other_weights(
        self, base: object, round_: RoundReplies, handed: Updates
    ) -> Aggregate | None:
        if all_alike(handed):
            return None
        # The lightest site gets most of the weight, which even a weighted median must notice.
        lightest = min(handed, key=lambda site: handed[site].weight)
        weights = dict.fromkeys(handed, 1.0) | {lightest: 3.0 * len(handed)}
        skewed = as_counts(handed, weights, round_.global_model)
        try:
            trial, again = (_aggregate_a_copy(base, round_, skewed) for _ in range(2))
        except Exception as error:
            cause = f"a copy of it failed: {first_line(error)}"
        else:
            if trial.model == again.model:
                return trial
            cause = "the same updates give it different models"
        self._is_checked = True
        log(
            WARNING,
            "GA could not check that %s follows its weights, since %s. "
            "Make sure that it weights each update by the site's count of examples.",
            type(base).__name__,
            cause,
        )
        return None

    def _compare(self, base: object, trial: Aggregate, real: Aggregate) -> None:
        if trial.model == real.model:
            raise InputError(
                f"GA would have no effect over {type(base).__name__}, which made the same model "
                "from different weights. Have it weight each update by the site's count of "
                "examples, in whose place GA puts its weight."
            )
        self._is_checked = True
        other = trial.metrics or {}
        self._unweighted_metrics = {
            name for name, value in (real.metrics or {}).items() if other.get(name) == value
        }


def adds_replies_to_model(base: object, round_: RoundReplies, updates: Updates) -> bool:
    """Tell whether a base takes differences, in that replies of zeros leave its model in place."""
    zeroed = {}
    for site, update in updates.items():
        zeros = to_record({name: np.zeros_like(v) for name, v in numbers_in(update.model)})
        zeroed[site] = replace(update, model=ArrayRecord({**update.model, **zeros}))
    try:
        model = _aggregate_a_copy(base, round_, zeroed).model or ArrayRecord()
    except Exception:
        return False
    return all(
        (made := counterpart(model, name, values)) is not None
        and np.allclose(made, values, rtol=1e-6, atol=0)
        for name, values in numbers_in(round_.global_model)
    )


def _aggregate_a_copy(base: object, round_: RoundReplies, updates: Updates) -> Aggregate:
    with copy_of(base) as twin:
        return round_.aggregate(twin, updates)


@contextmanager
def copy_of(base: object) -> Iterator[Any]:
    """Lend a copy of a base, on which a trial changes neither the base nor the random numbers."""
    # A base that adds noise must draw the same again, or noise would pass for influence.
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield copy.deepcopy(base)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def all_alike(updates: Updates) -> bool:
    """Tell whether all the sites sent the same model, which no weights can change."""
    first, *others = (update.model for update in updates.values())
    return all(model == first for model in others)
