"""Phrases that the page and the terminal share."""

from fedsight.core.wording import decimal, percent
from fedsight.evaluation.figures import Estimate
from fedsight.runs.formats import RoundRecord, RunResult


def interval(estimate: Estimate) -> str:
    """Return the interval of a share."""
    return f"{percent(estimate.low)} to {percent(estimate.high)}"


def effect_of(gain: Estimate) -> str:
    """Return what a change did, as far as the interval of its gain shows."""
    return "helped" if gain.low > 0 else "did harm" if gain.high < 0 else "is not shown to help"


def kept_model(result: RunResult) -> str:
    """Return which model a `ga` or `plain` run kept, and why."""
    if (result.averaged_rounds or 1) > 1:
        return f"the mean of the last {result.averaged_rounds} rounds' models"
    measure, score = choosing_score(result)
    if result.operating_point:
        return f"round {result.kept_round}, by its validation {measure} without the threshold"
    return f"round {result.kept_round}, by its validation {measure} of {decimal(score)}"


def choosing_score(scored: RunResult | RoundRecord) -> tuple[str, float | None]:
    """Return the name and the value of the validation score that picks the round."""
    if scored.validation_balanced_accuracy is None:
        return "accuracy", scored.validation_accuracy
    return "balanced accuracy", scored.validation_balanced_accuracy
