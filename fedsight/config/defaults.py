"""Every default that follows from other settings. The fixed ones stand with their fields."""

from typing import Any

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES
from fedsight.config.registry import BASES

# The number of artificial sites, for data that has none of its own.
DEFAULT_SITES = 10
MODELS = {
    "head": "google/siglip-base-patch16-224",
    "lora": "facebook/dinov2-small",
    "full": "timm/resnet18.a1_in1k",
}
ROUNDS = 20
# The sums travel in the first round. The others only let GA weigh the sites, by two losses each.
_CLOSED_FORM_ROUNDS_WITH_GA = 5
_HEAD_ROUNDS_WITHOUT_SUMS = 10
_HEAD_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE, _ADAM_LEARNING_RATE = 0.03, 0.01, 0.001


def for_sites(real: bool, can_mask: bool, adds_noise: bool) -> dict[str, Any]:
    """Return the defaults that protect real sites. Artificial ones are an experiment."""
    withholds = real and not adds_noise  # Noise hides a small class as it does any other.
    return {
        "secure_aggregation": real and can_mask,
        "min_class_images": DEFAULT_MIN_CLASS_IMAGES if withholds else 1,
    }


def for_training(tune: str, base: str | None, uses_ga: bool, masked: bool) -> dict[str, Any]:
    """Return the defaults that follow from --tune, and from --base if that is given."""
    base = base or ("discriminant" if tune == "head" else "fedavg")
    rounds = ROUNDS
    if BASES[base].closed_form:
        rounds = _CLOSED_FORM_ROUNDS_WITH_GA if uses_ga and not masked else 1
    return {"model": MODELS[tune], "base": base, "rounds": rounds}


def for_head_first(from_sums: bool, head_rounds: int | None) -> dict[str, Any]:
    """Return what the rounds that fit the head before fine-tuning do not take from the run."""
    return {
        "tune": "head",
        "base": "discriminant" if from_sums else "fedavg",
        "rounds": 1 if from_sums else head_rounds or _HEAD_ROUNDS_WITHOUT_SUMS,
        "head_rounds": 0,
        "average_rounds": 1,
        "learning_rate": None,
    }


def uses_adam(tune: str, base: str) -> bool:
    """Tell whether the steps are AdamW's, with which adapters learn faster than with SGD."""
    return tune == "lora" and not BASES[base].needs_sgd


def learning_rate(tune: str, base: str) -> float:
    """Return the learning rate of a run that names none."""
    if uses_adam(tune, base):
        return _ADAM_LEARNING_RATE
    return _HEAD_LEARNING_RATE if tune == "head" else _FINE_TUNING_LEARNING_RATE
