"""How each base gets GA's weights, so that more weight means more influence, or why it cannot.

A base is recognised by its classes. Flower's two APIs give them the same names, so one table serves
both.
"""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsight.config.protocol import from_record, to_record
from fedsight.core.arrays import Vector
from fedsight.core.errors import InputError
from fedsight.strategies.log import log
from fedsight.strategies.replies import Round, Updates

SiteWeights = Mapping[str, float]

# Stands in for a weight of 0 where the base would divide by it.
_LEAST_WEIGHT = 1e-9
# Shares of the total weight that differ by less than this differ only by rounding.
_SHARE_ROUNDING = 1e-9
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
_CENTRES = {"FedMedian", "FedTrimmedAvg"}
_CLIP_AT_SERVER = {
    "DifferentialPrivacyServerSideFixedClipping",
    "DifferentialPrivacyServerSideAdaptiveClipping",
}
_SERVER_OPTIMISERS = {"FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"}
_FOLLOW_WEIGHTS = {"FedAvg", "FaultTolerantFedAvg", "FedAvgAndroid", *_SERVER_OPTIMISERS}


class BaseTraits:
    """What GA can tell of a base from its classes. It refuses one that cannot follow weights.

    Attributes
    ----------
    is_custom
        Some of the code that aggregates is not Flower's, and the app does not vouch for it.
    follows_weights
        It is known to average with whatever stands in the place of the counts of examples.
    clips
        It clips the updates, and adds noise that is sized for a mean over all sites that reply.
    rewrites_arrays
        GA puts the weights into the models, where no base can ignore them.
    subtracts_model
        The global model is subtracted from the replies, which must therefore have its arrays.
    configures_evaluation
        The user's code writes the evaluate messages, and may add what the clients need.
    """

    def __init__(self, base: object, is_trusted: bool) -> None:
        layers = layers_of(base)
        for layer in layers:
            _refuse_if_unweighted(layer)
        self._innermost = innermost = _known_names(layers[-1])
        self.clips = any(_known_names(layer) & _CLIP_AT_SERVER for layer in layers)
        if self.clips and innermost & (_CENTRES | _KRUM):
            reason = "under clipping a weight scales an update, which would make it an outlier"
            raise _refusal(layers[-1], reason)

        self.is_custom = not (is_trusted or _is_flowers(layers))
        is_listed = _defining_class(base).__name__ in _FOLLOW_WEIGHTS or bool(innermost & _KRUM)
        self.follows_weights = is_trusted or (is_listed and not self.is_custom)
        self.rewrites_arrays = self.clips or bool(innermost & _CENTRES)
        # FedAvgM without momentum or a learning rate is FedAvg.
        optimises = bool(innermost & _SERVER_OPTIMISERS and setting_of(base, "server_opt", True))
        self.subtracts_model = self.clips or (optimises and not self.is_custom)
        self.configures_evaluation = not _is_flowers(layers, "configure_evaluate")

    def reweight(self, round_: Round, updates: Updates, weights: SiteWeights) -> Updates:
        """Return what the base is to see, so that a site with more weight has more influence."""
        if self.clips:
            return _scaled_updates(round_, updates, weights)
        if "FedMedian" in self._innermost:
            return _replaced_by_centre(updates, weights, weighted_median)
        if "FedTrimmedAvg" in self._innermost:
            cut = int(layers_of(round_.base)[-1].beta * len(updates)) / len(updates)
            return _replaced_by_centre(updates, weights, partial(weighted_trimmed_mean, cut=cut))
        if self._innermost & _KRUM:  # It divides by the weights of only the sites that it keeps.
            weights = {site: max(weight, _LEAST_WEIGHT) for site, weight in weights.items()}
        elif not self.follows_weights:
            return as_counts(updates, weights)
        return {site: replace(update, weight=weights[site]) for site, update in updates.items()}


def is_called_by_dp_wrapper() -> bool:
    """Tell whether one of Flower's DP strategies wraps GA, which only the call stack shows."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(re.match(r"flwr\.server(app)?\.strategy\.dp", module) for module in modules)


def _is_flowers(layers: Sequence[Any], method: str | None = None) -> bool:
    """Tell whether a method runs only Flower's code: by default, the one that aggregates."""
    return all(_defining_class(layer, method).__module__.startswith("flwr.") for layer in layers)


def layers_of(base: object) -> list[Any]:
    """Return a strategy and, if it is a wrapper, those inside it."""
    inner = [value for value in vars(base).values() if isinstance(value, Strategy | LegacyStrategy)]
    is_wrapper = len(inner) == 1 and "FedAvg" not in _known_names(base)
    return [base, *layers_of(inner[0])] if is_wrapper else [base]


def setting_of(base: object, name: str, default: Any = None) -> Any:
    """Return an attribute of a strategy, or of one that it wraps."""
    return next((getattr(s, name) for s in layers_of(base) if hasattr(s, name)), default)


def _defining_class(layer: object, method: str | None = None) -> type:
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


def as_counts(updates: Updates, weights: SiteWeights) -> Updates:
    """Share out the sites' examples by weight, for a base that may round them or know their sum."""
    scale = sum(update.weight for update in updates.values()) / sum(weights.values())
    return {site: replace(update, weight=weights[site] * scale) for site, update in updates.items()}


def _scaled_updates(round_: Round, updates: Updates, weights: SiteWeights) -> Updates:
    """Scale each update to θ + M·aᵢ·(θᵢ − θ), for a base that clips them and adds noise.

    The noise is sized for a mean with equal weights, so that is what the base must take. A site
    that GA left out gets an update of zero, so that no other's share grows.
    """
    origin, mean_weight = from_record(round_.model), sum(weights.values()) / len(weights)
    models, norms = {}, []
    for site, update in updates.items():
        scale, ends = weights[site] / mean_weight, from_record(update.model)
        arrays = {name: _scaled(name, start, ends[name], scale) for name, start in origin.items()}
        with np.errstate(over="ignore"):
            norms.append(np.linalg.norm([np.linalg.norm(arrays[n] - origin[n]) for n in origin]))
        if norms[-1]:
            models[site] = to_record(arrays)
    clipping_norm = setting_of(round_.base, "clipping_norm")
    if min(norms) >= clipping_norm and len(set(weights.values())) > 1:
        log(
            WARNING,
            "GA's weights have no effect in this round: every update is clipped to the same "
            f"length. Raise the clipping norm from {clipping_norm:.3g} to above {min(norms):.3g}.",
        )
    zero, first = _barely_moved(round_.model), next(iter(updates.values()))
    return {
        site: replace(
            sent, model=models.get(site, zero), weight=1.0, metrics=updates.get(site, first).metrics
        )
        for site, sent in round_.updates.items()
    }


def _barely_moved(model: ArrayRecord) -> ArrayRecord:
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


def _replaced_by_centre(
    updates: Updates, weights: SiteWeights, centre: Callable[[NDArray[Any], Vector], NDArray[Any]]
) -> Updates:
    """Give every site the models' weighted centre, which the base then leaves as it is."""
    models = [update.model for update in updates.values()]
    vector = np.array([weights[site] for site in updates])
    combined = ArrayRecord()
    for name in models[0]:
        values = np.stack([model[name].numpy() for model in models])
        dtype = values.dtype if values.dtype.kind == "f" else np.float64
        combined.update(to_record({name: centre(values, vector).astype(dtype)}))
    return {site: replace(update, model=combined) for site, update in updates.items()}


def weighted_median(values: NDArray[Any], weights: Vector) -> NDArray[Any]:
    """Return the value along axis 0 that has half of the weight on either side.

    >>> weighted_median(np.array([1.0, 2.0, 9.0]), weights=np.array([0.2, 0.2, 0.6]))
    array(9.)
    """
    ranked, ends = _rank(values, weights)
    # These differ only where the half falls between two values.
    lower, upper = (
        np.take_along_axis(ranked, (ends >= half).argmax(axis=0, keepdims=True), axis=0)
        for half in (0.5 - _SHARE_ROUNDING, 0.5 + _SHARE_ROUNDING)
    )
    return np.asarray(np.concatenate([lower, upper]).mean(axis=0))


def weighted_trimmed_mean(values: NDArray[Any], weights: Vector, cut: float) -> NDArray[Any]:
    """Return the mean along axis 0, with the share `cut` of the weight taken off either end.

    >>> weighted_trimmed_mean(np.array([1.0, 2.0, 6.0]), np.array([0.25, 0.25, 0.5]), cut=0.25)
    array(4.)
    """
    ranked, ends = _rank(values, weights)
    kept = np.diff(ends.clip(cut, 1 - cut), axis=0, prepend=cut)
    # What rounding leaves of a trimmed value's weight must not let a huge value in.
    kept[kept < _SHARE_ROUNDING] = 0
    return np.asarray((kept * ranked).sum(axis=0) / kept.sum(axis=0))


def _rank(values: NDArray[Any], weights: Vector) -> tuple[NDArray[Any], Vector]:
    """Sort along axis 0, and return with each value the share of the weight up to its end."""
    order = values.argsort(axis=0)
    return np.take_along_axis(values, order, axis=0), (weights / weights.sum())[order].cumsum(0)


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
