"""The settings of `ga` and `plain`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedsight.config.fields import AbsolutePath, CommaSeparated, Group, ModelName
from fedsight.config.registry import BASES
from fedsight.core.errors import did_you_mean

Augmentation = Literal["crop", "flip", "jitter", "greyscale", "rotate", "zoom", "stain"]
HeadKind = Literal["scaled", "linear"]
Tuning = Literal["head", "lora", "full"]

DEFAULT_MODELS: dict[str, str] = {
    "head": "google/siglip-base-patch16-224",
    "lora": "facebook/dinov2-small",
    "full": "timm/resnet18.a1_in1k",
}
# Settings that only fine-tuning uses, and those that any training by SGD does.
FINE_TUNING = ("augment", "head_rounds", "freeze_batchnorm")
SGD = (
    *("local_epochs", "batch_size", "learning_rate", "learning_rate_drop"),
    *("momentum", "weight_decay", "class_weighted"),
)

_HEAD_ROUNDS_WITHOUT_SUMS = 10
_HEAD_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE, _ADAM_LEARNING_RATE = 0.03, 0.01, 0.001
_LEARNING_RATE_DROP = 0.1


def _known_base(name: str) -> str:
    if name not in BASES:
        raise ValueError(f"choose among {', '.join(BASES)}.{did_you_mean(name, BASES)}".rstrip("."))
    return name


class TrainingSettings(Group):
    """Methods ga and plain."""

    model: ModelName = Field(
        DEFAULT_MODELS["head"],
        description="The pretrained model: timm/NAME, torchvision/NAME, a Hugging Face id, "
        "./FOLDER or FILE.toml. Unset: {head} for a head alone, {lora} for LoRA, and {full} to "
        "tune in full.".format_map(DEFAULT_MODELS),
    )
    weights: AbsolutePath | None = None
    """A file of weights for that model, to start from in place of its published ones."""
    tune: Tuning = "head"
    """What the sites train: the head alone, LoRA adapters too, or the full model."""
    head: HeadKind = "scaled"
    """The linear head sees features that are scaled to one length, or as they are."""
    base: Annotated[str, AfterValidator(_known_base)] = Field(
        "fedavg",
        description=f"The method that GA wraps, or that runs alone: {', '.join(BASES)}. "
        "Unset: discriminant under --tune head, and else fedavg.",
    )
    proximal_mu: float = Field(0.01, ge=0)
    """How strongly fedprox pulls a site's model towards the global one."""
    step_size: float = Field(0.05, ge=0, lt=1)
    """GA's step size d. At 0 the sites keep equal weights."""
    step_decay: bool = True
    """Let GA's step fall linearly over the run."""
    step_damping: bool = True
    """Shorten GA's step as far as the differences between the gaps may be noise."""
    min_weight: float = Field(0, ge=0, lt=1)
    """The least weight that GA leaves a site."""
    max_weight: float = Field(1, gt=0, le=1)
    """The most weight that GA gives a site."""
    gap_images: Literal["validation", "training"] = "validation"
    """Where a site measures its gap. Training images cost two more passes in each round."""
    rounds: int = Field(20, ge=1)
    """Rounds of training. Unset: 20. For discriminant it is 1, or 5 under ga without masks."""
    head_rounds: int | None = Field(None, ge=0)
    """Before fine-tuning, fit the head by this many rounds of FedAvg. Unset: in closed form."""
    local_epochs: int = Field(1, ge=1)
    """Passes over a site's images in each round."""
    batch_size: int = Field(16, ge=1)
    """Images in each step of SGD."""
    learning_rate: float | None = Field(None, gt=0)
    """The learning rate. Unset: 0.03 for a head alone, 0.001 for LoRA's AdamW, and else 0.01."""
    learning_rate_drop: float = Field(0.75, gt=0, le=1)
    """Share of the rounds after which the learning rate falls to a tenth. At 1 it stays."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, or AdamW's first beta. It restarts each round."""
    weight_decay: float = Field(5e-4, ge=0)
    """The weight decay of SGD or AdamW."""
    freeze_batchnorm: bool = True
    """Keep the pretrained BatchNorm statistics while fine-tuning."""
    augment: Annotated[tuple[Augmentation, ...], CommaSeparated] = ("flip",)
    """While fine-tuning: any of crop,flip,jitter,greyscale,rotate,zoom,stain, or none."""
    class_weighted: bool = False
    """Weight the loss so that each of a site's classes counts alike, however rare."""
    select_by: Literal["accuracy", "balanced-accuracy"] = "accuracy"
    """The validation score that chooses the round to keep."""
    average_rounds: int = Field(1, ge=1)
    """Above 1, keep the mean of this many last rounds' models instead of the best round's."""
    tensorboard: bool = False
    """Also write each round's metrics for TensorBoard, in the run folder."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.frozen and (need := BASES[self.base].needs):
            raise ValueError(
                f"--base {self.base} cannot work with --tune head: it {need}. "
                "Use --tune full, or choose another base."
            )
        if self.closed_form and not self.frozen:
            raise ValueError(
                f"--base {self.base} fits a head to a frozen encoder. "
                "Use --tune head, or choose another base."
            )
        if self.batch_size < (fewest := BASES[self.base].smallest_batch):
            raise ValueError(
                f"--base {self.base} compares the images of a batch. "
                f"Raise --batch-size to {fewest} or more."
            )
        return self

    @property
    def frozen(self) -> bool:
        """Whether the sites train the head alone."""
        return self.tune == "head"

    @property
    def closed_form(self) -> bool:
        """Whether the head follows from the sites' sums, without SGD."""
        return BASES[self.base].closed_form

    @property
    def uses_adam(self) -> bool:
        """Whether the steps are AdamW's, with which adapters learn faster than with SGD."""
        return self.tune == "lora" and not BASES[self.base].needs_sgd

    @property
    def initial_learning_rate(self) -> float:
        """The learning rate until it drops."""
        usual = _HEAD_LEARNING_RATE if self.frozen else _FINE_TUNING_LEARNING_RATE
        return self.learning_rate or (_ADAM_LEARNING_RATE if self.uses_adam else usual)

    def learning_rate_in(self, server_round: int) -> float:
        """Return the learning rate of a round, counted from 1."""
        dropped = (server_round - 1) / self.rounds >= self.learning_rate_drop
        return self.initial_learning_rate * (_LEARNING_RATE_DROP if dropped else 1)

    @property
    def fits_the_head_first(self) -> bool:
        """Whether rounds of the head alone come before round 1."""
        return self.head_rounds != 0 and not self.frozen

    def for_fitting_the_head(self, from_sums: bool) -> Self:
        """Return the settings of the rounds that come before fine-tuning."""
        # Equal weights under GA, as in its first round, keep a large site from standing alone.
        method = {} if from_sums and getattr(self, "uses_ga", False) else {"method": "plain"}
        return self.model_copy(
            update={
                **method,
                "base": "discriminant" if from_sums else "fedavg",
                "tune": "head",
                "rounds": 1 if from_sums else self.head_rounds or _HEAD_ROUNDS_WITHOUT_SUMS,
                "head_rounds": 0,
                "average_rounds": 1,
                "learning_rate": None,
            }
        )
