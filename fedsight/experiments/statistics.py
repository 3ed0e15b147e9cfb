"""Paired tests and intervals over seeds."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.stats


def paired_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Wilcoxon's signed-rank test, or 1 if nothing differs."""
    differences = np.subtract(first, second).round(12)
    return float(scipy.stats.wilcoxon(differences).pvalue) if differences.any() else 1.0


def holm(p_values: Mapping[str, float]) -> dict[str, float]:
    """Return a family of p-values under Holm's correction."""
    adjusted, largest = {}, 0.0
    for position, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - position) * p_values[name])
        adjusted[name] = min(largest, 1.0)
    return {name: adjusted[name] for name in p_values}


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% t-interval of the mean, or None if the values do not vary."""
    if np.ptp(values) < 1e-12:
        return None
    margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return float(np.mean(values) - margin), float(np.mean(values) + margin)
