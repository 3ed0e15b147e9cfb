"""The rates at which one class is detected, pooled from the sites' counts."""

from collections.abc import Sequence
from typing import Any

from fedsight.evaluation import roc
from fedsight.evaluation.figures import Detection, Estimate
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.tally import Tally, pool_histograms, sample_weights


def pool_detections(tallies: Sequence[Tally], positive: int) -> Detection | None:
    """Return the rates on the images of some tallies, which must all have their classes."""
    if not tallies:
        return None
    weights, histograms = sample_weights(tallies), pool_histograms(tallies, positive)

    def pooled(name: str) -> Counts | None:
        counts = [getattr(tally, name) for tally in tallies]
        return Counts.pool(counts, weights) if all(counts) else None

    estimates: dict[str, Estimate] = {}
    for counts, names in (
        (pooled("by_truth"), ("specificity", "sensitivity")),
        (pooled("by_answer"), ("npv", "ppv")),
    ):
        for part, name in enumerate(names):
            if counts and counts.images[0, part]:
                estimates[name] = counts.share(part)
    negatives, positives = histograms.sum(axis=1).round().astype(int).tolist()
    rates: dict[str, Any] = {}
    if negatives and positives:
        rates["auroc"] = float(roc.auroc(histograms)[0])
        if placements := pooled("placements"):
            estimates["auroc"] = placements.auroc(rates["auroc"])
    for name, estimate in estimates.items():
        rates |= {name: estimate.value, f"{name}_interval": (estimate.low, estimate.high)}
    return Detection(positives=positives, negatives=negatives, **rates)
