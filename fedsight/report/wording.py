"""The score by which a round is chosen."""

from fedsight.runs.formats import RoundRecord


def choosing_score(scored: RoundRecord) -> tuple[str, float]:
    """Return the name and the value of the validation score that picks the round."""
    if scored.validation_balanced_accuracy is None:
        return "accuracy", scored.validation_accuracy
    return "balanced accuracy", scored.validation_balanced_accuracy
