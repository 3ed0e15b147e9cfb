"""Every default that follows from other settings. The fixed ones stand with their fields."""

from collections.abc import Mapping
from typing import Any, Literal

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES
from fedsight.config.registry import BASES

# The number of artificial sites, for data that has none of its own.
DEFAULT_SITES = 10
# The most frames that stand for a clip or a volume.
FRAMES = 16
MODELS = {
    "head": "google/siglip-base-patch16-224",
    "lora": "facebook/dinov2-small",
    "full": "timm/resnet18.a1_in1k",
}
# Until it has chosen, a run under auto is a frozen one.
FROZEN = ("auto", "head")
# The settings that refit has no use for.
BY_EPOCHS = ("local_epochs", "learning_rate_drop", "class_weighted")
SELECTION = ("select_by", "average_rounds")
ROUNDS = 20
# What --tune auto chooses among: the frozen encoder, or tuning with these changes of colour.
Candidate = Literal["frozen", "strong", "mild"]
_AUGMENTATIONS = {
    "strong": ("flip", "rotate", "rescale", "recolour", "blur"),
    "mild": ("flip", "rotate", "zoom", "tint"),
}
REFIT_ROUNDS, TRIAL_ROUNDS = 10, 3
_REFIT = {
    "rounds": REFIT_ROUNDS,
    "batch_size": 8,
    "weight_decay": 0.01,
    "augment": _AUGMENTATIONS["strong"],
}
# At half its usual side, this model can be tuned on a CPU in minutes.
_REFIT_MODEL, _REFIT_IMAGE_SIZE = MODELS["lora"], 112
# The sums travel in the first round. The others only let GA weigh the sites, by two losses each.
_CLOSED_FORM_ROUNDS_WITH_GA = 5
_HEAD_ROUNDS_WITHOUT_SUMS = 10
_HEAD_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE, _ADAM_LEARNING_RATE = 0.03, 0.01, 0.001
# AdamW moves each weight by about its rate, and models' weights differ tenfold in size.
_RELATIVE_LEARNING_RATE = 0.002


def for_sites(real: bool, can_mask: bool, adds_noise: bool) -> dict[str, Any]:
    """Return the defaults that protect real sites. Artificial ones are an experiment."""
    withholds = real and not adds_noise  # Noise hides a small class as it does any other.
    return {
        "secure_aggregation": real and can_mask,
        "min_class_images": DEFAULT_MIN_CLASS_IMAGES if withholds else 1,
    }


def for_training(given: Mapping[str, Any], uses_ga: bool, masked: bool) -> dict[str, Any]:
    """Return the defaults that follow from --tune and --base, for the settings that are given."""
    names_a_recipe = given.keys() & {"model", "weights", "base", "rounds", *SELECTION}
    tune = given.get("tune", "head" if names_a_recipe else "auto")
    # A rate that was meant for SGD would ruin a model under AdamW.
    asks_for_sgd = given.keys() & {"learning_rate", "momentum", *BY_EPOCHS, *SELECTION}
    to_tune = "fedavg" if asks_for_sgd else "refit"
    base = given.get("base", "discriminant" if tune in FROZEN else to_tune)
    usual = {
        "tune": tune,
        "base": base,
        "model": MODELS.get(tune, MODELS["head"]),
        "rounds": ROUNDS,
    }
    if BASES[base].closed_form:
        usual["rounds"] = _CLOSED_FORM_ROUNDS_WITH_GA if uses_ga and not masked else 1
    if BASES[base].refits_head:
        usual |= _REFIT | {"model": _REFIT_MODEL}
        if given.get("model", _REFIT_MODEL) == _REFIT_MODEL:
            usual["image_size"] = _REFIT_IMAGE_SIZE
    return usual


def for_candidate(candidate: Candidate, model: str, is_trial: bool) -> dict[str, Any]:
    """Return what a candidate of --tune auto changes. None stands for the default."""
    if candidate == "frozen":
        return {"tune": "head"}
    return {
        "tune": "full",
        "base": None,
        "model": model_to_tune(model),
        "rounds": TRIAL_ROUNDS if is_trial else None,
        "augment": _AUGMENTATIONS[candidate],
    }


def model_to_tune(model: str) -> str:
    """Return the model that --tune auto would tune. The default for a head is too large."""
    return _REFIT_MODEL if model == MODELS["head"] else model


def for_head_first(from_sums: bool, head_rounds: int | None) -> dict[str, Any]:
    """Return what the rounds that fit the head before fine-tuning do not take from the run."""
    return {
        "tune": "head",
        "base": "discriminant" if from_sums else "fedavg",
        "rounds": 1 if from_sums else head_rounds or _HEAD_ROUNDS_WITHOUT_SUMS,
        "head_rounds": 0,
        "average_rounds": 1,
        "step_size": 0,
        "learning_rate": None,
    }


def uses_adam(tune: str, base: str) -> bool:
    """Tell whether the steps are AdamW's, with which adapters learn faster than with SGD."""
    return BASES[base].refits_head or (tune == "lora" and not BASES[base].needs_sgd)


def has_relative_rate(tune: str, base: str) -> bool:
    """Tell whether `learning_rate` is a share of the typical size of the encoder's weights."""
    return BASES[base].refits_head and tune == "full"


def learning_rate(tune: str, base: str) -> float:
    """Return the learning rate of a run that names none."""
    if has_relative_rate(tune, base):
        return _RELATIVE_LEARNING_RATE
    if uses_adam(tune, base):
        return _ADAM_LEARNING_RATE
    return _HEAD_LEARNING_RATE if tune in FROZEN else _FINE_TUNING_LEARNING_RATE
