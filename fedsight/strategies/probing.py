"""What GA finds out about a custom base by trying it on copies, since its class says nothing."""

import copy
import random
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging import WARNING
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord

from fedsight.config.protocol import to_record
from fedsight.core.errors import InputError, first_line
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    Aggregate,
    Metrics,
    RoundReplies,
    Updates,
    all_alike,
    counterpart,
    numbers_in,
)
from fedsight.strategies.reweighting import BaseTraits, as_counts


class BaseProbe:
    """Checks once, with real updates and a copy of the base, that weights change the model."""

    def __init__(self, needs_check: bool) -> None:
        self._is_checked = not needs_check
        self._unweighted_metrics: set[str] = set()

    @classmethod
    def for_base(cls, traits: BaseTraits) -> Self | None:
        """Return a probe, or None for a base that is known to follow the weights."""
        needs_check = traits.reweight is as_counts or (
            traits.is_custom and not traits.rewrites_arrays
        )
        return cls(needs_check) if needs_check or traits.is_custom else None

    def aggregate(self, base: object, replies: RoundReplies, weighted: Updates) -> Aggregate:
        """Return what the base makes of the updates, with its metrics weighted by examples."""
        # The copy goes first, so that a file which the base writes ends up as the real one's.
        trial = None if self._is_checked else self._try_other_weights(base, replies, weighted)
        real = replies.aggregate(base, weighted)
        if trial and trial.model and real.model:
            self._compare(base, trial, real)
        if not real.metrics:
            return real
        suspects = set(real.metrics)
        if len({update.weight for update in weighted.values()}) == 1:
            # A plain mean, which the base may well intend, now looks like a weighted one.
            suspects -= self._unweighted_metrics
        sent = {site: replies.updates[site] for site in weighted}
        return Aggregate(real.model, _weighted_by_examples(real.metrics, suspects, weighted, sent))

    def _try_other_weights(
        self, base: object, replies: RoundReplies, weighted: Updates
    ) -> Aggregate | None:
        if all_alike(weighted):
            return None
        # The lightest site gets most of the weight, which even a weighted median must notice.
        lightest = min(weighted, key=lambda site: weighted[site].weight)
        weights = dict.fromkeys(weighted, 1.0) | {lightest: 3.0 * len(weighted)}
        skewed = as_counts(weighted, weights, replies.global_model)
        try:
            trial, again = (_aggregate_a_copy(base, replies, skewed) for _ in range(2))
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


def adds_replies_to_model(base: object, replies: RoundReplies, updates: Updates) -> bool:
    """Tell whether a base takes differences, in that replies of zeros leave its model in place."""
    zeroed = {}
    for site, update in updates.items():
        zeros = to_record({name: np.zeros_like(v) for name, v in numbers_in(update.model)})
        zeroed[site] = replace(update, model=ArrayRecord({**update.model, **zeros}))
    try:
        model = _aggregate_a_copy(base, replies, zeroed).model or ArrayRecord()
    except Exception:
        return False
    return all(
        (made := counterpart(model, name, values)) is not None
        and np.allclose(made, values, rtol=1e-6, atol=0)
        for name, values in numbers_in(replies.global_model)
    )


def _aggregate_a_copy(base: object, replies: RoundReplies, updates: Updates) -> Aggregate:
    with copy_of(base) as twin:
        return replies.aggregate(twin, updates)


@contextmanager
def copy_of(base: object) -> Iterator[Any]:
    """Yield a copy of a base, on which a trial changes neither the base nor the random numbers."""
    # A base that adds noise must draw the same again, or noise would pass for influence.
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield copy.deepcopy(base)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _weighted_by_examples(
    metrics: Metrics, suspects: Container[str], weighted: Updates, sent: Updates
) -> Metrics:
    """Weight by examples the metrics that a base averaged itself, and so with GA's weights.

    They are known by their values, since the base may have renamed them.
    """
    means = {
        key: (by_weight, _mean(key, sent))
        for key in next(iter(sent.values())).metrics
        if (by_weight := _mean(key, weighted)) is not None
    }

    def corrected(name: str, value: Any) -> Any:
        for key in sorted(means, key=lambda key: key != name):
            by_weight, by_examples = means[key]
            is_alike = _is_numeric(value) and np.shape(value) == np.shape(by_weight)
            if is_alike and np.allclose(value, by_weight, rtol=1e-6, atol=0):
                return by_examples
        return value

    return {name: corrected(name, v) if name in suspects else v for name, v in metrics.items()}


def _mean(key: str, updates: Updates) -> Any:
    values: list[Any] = [update.metrics.get(key) for update in updates.values()]
    if not all(map(_is_numeric, values)) or len({np.shape(value) for value in values}) > 1:
        return None
    return np.average(values, axis=0, weights=[u.weight for u in updates.values()]).tolist()


def _is_numeric(value: object) -> bool:
    return np.asarray(value).dtype.kind in "iuf"
