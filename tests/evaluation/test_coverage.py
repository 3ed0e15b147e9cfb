"""Every kind of interval, on simulated patients whose true rates are known."""

import numpy as np
import pytest
from scipy.stats import norm

from fedsight.evaluation.assessment import assess_here
from fedsight.evaluation.tally import Predictions
from fedsight.evaluation.task import Task

SIZES = {
    "one": lambda generator, count: np.ones(count, int),
    "few": lambda generator, count: generator.integers(1, 6, count),
    "many": lambda generator, count: generator.integers(1, 12, count),
    "skewed": lambda generator, count: np.ceil(generator.lognormal(1, 1, count)).astype(int),
}


def estimates(generator, count, sizes, alike, gap):
    """Test two sites. A third of the patients are positive, and `alike` of the noise is theirs."""
    groups = np.repeat(np.arange(count), SIZES[sizes](generator, count))
    labels = 1 * (generator.random(count) < 1 / 3)[groups]

    def noise():
        patients, images = generator.normal(size=count)[groups], generator.normal(size=len(groups))
        return np.sqrt(alike) * patients + np.sqrt(1 - alike) * images

    margins = gap / 2 + (shared := noise())
    rival = np.where(gap / 2 - 0.3 + 0.8 * shared + 0.6 * noise() > 0, labels, 1 - labels)
    logits = margins[:, None] * np.eye(2)[labels]
    sites = {
        str(seed): (None, Predictions(logits[own], labels[own], groups[own], seed, rival[own]))
        for seed, own in zip(
            generator.integers(2**60, size=2), (groups % 2 == 0, groups % 2 == 1), strict=True
        )
    }
    found = assess_here(Task(("well", "ill"), "ill"), sites, {}, {"": 0.5})
    overall, rates = found.figures.overall, ("sensitivity", "specificity", "ppv", "npv", "auroc")
    return {
        "accuracy": overall.accuracy,
        "balanced": found.figures.by_class.balanced_accuracy,
        "gain": overall.gain,
        **{rate: found.operating_point.estimate(rate) for rate in rates},
    }


@pytest.mark.parametrize(
    ("trials", "count", "sizes", "alike", "area"),
    [
        (50, 30, "skewed", 0.9, 0.95),
        *(
            pytest.param(500, *patients, area, marks=pytest.mark.slow)
            for patients in (
                (40, "one", 0),
                (30, "many", 0.6),
                (60, "skewed", 0.9),
                (150, "few", 0.6),
            )
            for area in (0.7, 0.95)
        ),
    ],
)
def test_the_intervals_cover_the_truth(trials, count, sizes, alike, area):
    gap, generator = np.sqrt(2) * norm.ppf(area), np.random.default_rng(0)
    right = norm.cdf(gap / 2)
    truth = dict.fromkeys(("accuracy", "balanced", "sensitivity", "specificity"), right)
    truth |= {"ppv": right / (2 - right), "npv": 2 * right / (1 + right), "auroc": area}
    truth["gain"] = right - norm.cdf(gap / 2 - 0.3)
    runs = [estimates(generator, count, sizes, alike, gap) for _ in range(trials)]
    for name, value in truth.items():
        values, lows, highs = np.transpose(
            [list(dict(run[name]).values()) for run in runs if run[name]]
        )
        coverage, width = np.mean((lows <= value) & (value <= highs)), np.mean(highs - lows)
        print(f"{name}: coverage {coverage:.3f}, width {width:.3f}")
        assert coverage >= 0.94
        # An interval from 0 to 1 would cover too.
        assert width < 3 * 2 * 1.96 * np.std(values)
