"""What GA finds out about a custom base by trying it on copies, since its class says nothing."""

import copy
import random
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedsight.core.errors import InputError, first_line
from fedsight.strategies.log import log
from fedsight.strategies.replies import (
    Aggregate,
    Metrics,
    Round,
    Updates,
    all_alike,
    counterpart,
    numbers_in,
    with_arrays,
)
from fedsight.strategies.reweighting import as_counts


class BaseProbe:
    """Checks once, with real updates and a copy of the base, that weights change the model."""

    def __init__(self, needs_check: bool) -> None:
        self._needs_check = needs_check
        self._unweighted_metrics: set[str] = set()

    def aggregate(self, round_: Round, weighted: Updates) -> Aggregate:
        """Return what the base makes of the updates, with its metrics weighted by examples."""
        # The copy goes first, so that a file which the base writes ends up as the real one's.
        can_check = self._needs_check and not all_alike(weighted)
        trial = self._try_other_weights(round_, weighted) if can_check else None
        real = round_.aggregate(round_.base, weighted)
        if trial and trial.model and real.model:
            self._compare(round_.base, trial, real)
        if not real.metrics:
            return real
        suspects = set(real.metrics)
        if len({update.weight for update in weighted.values()}) == 1:
            # A plain mean, which the base may well intend, now looks like a weighted one.
            suspects -= self._unweighted_metrics
        return Aggregate(real.model, _weighted_by_examples(real.metrics, suspects, weighted))

    def _try_other_weights(self, round_: Round, weighted: Updates) -> Aggregate | None:
        # The lightest site gets most of the weight, which even a weighted median must notice.
        lightest = min(weighted, key=lambda site: weighted[site].weight)
        weights = dict.fromkeys(weighted, 1.0) | {lightest: 3.0 * len(weighted)}
        skewed = as_counts(weighted, weights)
        try:
            trial, again = (_aggregate_a_copy(round_, skewed) for _ in range(2))
        except Exception as error:
            cause = f"a copy of it failed: {first_line(error)}"
        else:
            if trial.model == again.model:
                return trial
            cause = "the same updates give it different models"
        self._needs_check = False
        log(
            WARNING,
            "GA could not check that %s follows its weights, since %s. "
            "Make sure that it weights each update by the site's count of examples.",
            type(round_.base).__name__,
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
        self._needs_check = False
        other = trial.metrics or {}
        self._unweighted_metrics = {
            name for name, value in (real.metrics or {}).items() if other.get(name) == value
        }


def adds_replies_to_model(round_: Round, updates: Updates) -> bool:
    """Tell whether a base takes differences, in that replies of zeros leave its model in place."""
    zeroed = {}
    for site, update in updates.items():
        zeros = {name: np.zeros_like(values) for name, values in numbers_in(update.model)}
        zeroed[site] = replace(update, model=with_arrays(update.model, zeros))
    try:
        model = _aggregate_a_copy(round_, zeroed).model or ArrayRecord()
    except Exception:
        return False
    return all(
        (made := counterpart(model, name, values)) is not None
        and np.allclose(made, values, rtol=1e-6, atol=0)
        for name, values in numbers_in(round_.sent_model)
    )


def _aggregate_a_copy(round_: Round, updates: Updates) -> Aggregate:
    with copy_of(round_.base) as twin:
        return round_.aggregate(twin, updates)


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


def _weighted_by_examples(metrics: Metrics, suspects: Container[str], updates: Updates) -> Metrics:
    """Weight by examples the metrics that a base averaged itself, and so with GA's weights.

    They are known by their values, since the base may have renamed them.
    """
    weights, examples = np.array([(u.weight, u.examples) for u in updates.values()]).T
    sent = {}
    for key in next(iter(updates.values())).metrics:
        values: list[Any] = [update.metrics.get(key) for update in updates.values()]
        if all(map(_is_numeric, values)) and len({np.shape(value) for value in values}) == 1:
            sent[key] = values

    def corrected(name: str, value: Any) -> Any:
        for key in sorted(sent, key=lambda key: key != name):
            by_weight = np.average(sent[key], axis=0, weights=weights)
            is_alike = _is_numeric(value) and np.shape(value) == np.shape(by_weight)
            if is_alike and np.allclose(value, by_weight, rtol=1e-6, atol=0):
                return np.average(sent[key], axis=0, weights=examples).tolist()
        return value

    return {name: corrected(name, v) if name in suspects else v for name, v in metrics.items()}


def _is_numeric(value: object) -> bool:
    return np.asarray(value).dtype.kind in "iuf"
