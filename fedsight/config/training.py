"""The settings of `ga` and `plain`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedsight.bases import BASES
from fedsight.config.fields import AbsolutePath, CommaSeparated, Group, ModelName
from fedsight.errors import InputError, did_you_mean

Augmentation = Literal["crop", "flip", "jitter", "greyscale", "rotate", "zoom", "stain"]
HeadKind = Literal["scaled", "linear"]

_HEAD_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 0.03, 0.01
_LEARNING_RATE_DROP = 0.1


def _known_base(name: str) -> str:
    if name not in BASES:
        raise ValueError(f"choose among {', '.join(BASES)}.{did_you_mean(name, BASES)}".rstrip("."))
    return name


class TrainingSettings(Group):
    """Methods ga and plain."""

    model: ModelName = "timm/resnet18.a1_in1k"
    """The pretrained model: timm/NAME, torchvision/NAME, a Hugging Face id or ./FOLDER."""
    weights: AbsolutePath | None = None
    """A file of weights for that model, to start from in place of its published ones."""
    freeze_encoder: bool = False
    """Train only a linear head on the model's features."""
    head: HeadKind = "scaled"
    """The linear head sees features that are scaled to one length, or as they are."""
    whole_image: bool = False
    """Squeeze each whole image into the model's input, instead of cutting out its centre."""
    base: Annotated[str, AfterValidator(_known_base)] = Field(
        "fedavg", description=f"The method that GA wraps, or that runs alone: {', '.join(BASES)}."
    )
    proximal_mu: float = Field(0.01, ge=0)
    """How strongly fedprox pulls a site's model towards the global one."""
    step_size: float = Field(0.05, ge=0, lt=1)
    """GA's step size d. At 0 the sites keep equal weights."""
    step_decay: bool = True
    """Let GA's step fall linearly over the run."""
    min_weight: float = Field(0, ge=0, lt=1)
    """The least weight that GA leaves a site."""
    max_weight: float = Field(1, gt=0, le=1)
    """The most weight that GA gives a site."""
    gap_images: Literal["validation", "training"] = "validation"
    """Where a site measures its gap. Training images cost two more passes in each round."""
    rounds: int = Field(20, ge=1)
    """Rounds of training."""
    head_rounds: int = Field(10, ge=0)
    """Before fine-tuning, fit the head alone for this many quick rounds of FedAvg."""
    local_epochs: int = Field(1, ge=1)
    """Passes over a site's images in each round."""
    batch_size: int = Field(16, ge=1)
    """Images in each step of SGD."""
    learning_rate: float | None = Field(None, gt=0)
    """SGD's learning rate. Unset: 0.03 for a head alone, and 0.01 for fine-tuning."""
    learning_rate_drop: float = Field(0.75, gt=0, le=1)
    """Share of the rounds after which the learning rate falls to a tenth. At 1 it stays."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, which restarts each round."""
    weight_decay: float = Field(5e-4, ge=0)
    """SGD's weight decay."""
    freeze_batchnorm: bool = True
    """Keep the pretrained BatchNorm statistics while fine-tuning."""
    augment: Annotated[tuple[Augmentation, ...], CommaSeparated] = ("flip",)
    """While fine-tuning: any of crop,flip,jitter,greyscale,rotate,zoom,stain, or none."""
    class_weighted: bool = False
    """Weight the loss so that each of a site's classes counts alike, however rare."""
    validation_fraction: float = Field(0.15, gt=0, lt=1)
    """Share of each site's images that is kept for validation."""
    select_by: Literal["accuracy", "balanced-accuracy"] = "accuracy"
    """The validation score that chooses the round to keep."""
    average_rounds: int = Field(1, ge=1)
    """Above 1, keep the mean of this many last rounds' models instead of the best round's."""
    tensorboard: bool = False
    """Also write each round's metrics for TensorBoard, in the run folder."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.freeze_encoder and (need := BASES[self.base].needs):
            raise ValueError(
                f"--base {self.base} cannot work with --freeze-encoder: it {need}. "
                "Fine-tune the model, or choose another base."
            )
        if self.batch_size < (fewest := BASES[self.base].smallest_batch):
            raise ValueError(
                f"--base {self.base} compares the images of a batch. "
                f"Raise --batch-size to {fewest} or more."
            )
        if self.average_rounds > self.rounds:
            raise ValueError(
                f"--average-rounds cannot be {self.average_rounds} in a run of {self.rounds} "
                "rounds. Lower it, or raise --rounds."
            )
        return self

    def check_weight_limits(self, num_sites: int) -> None:
        """Refuse a floor or a cap that would keep the weights from moving."""
        if not self.min_weight < 1 / num_sites < self.max_weight:
            raise InputError(
                f"With {num_sites} sites, --min-weight must be below 1/{num_sites} and "
                "--max-weight above it. Move them apart."
            )

    def learning_rate_in(self, server_round: int) -> float:
        """Return the learning rate of a round, counted from 1."""
        dropped = (server_round - 1) / self.rounds >= self.learning_rate_drop
        usual = _HEAD_LEARNING_RATE if self.freeze_encoder else _FINE_TUNING_LEARNING_RATE
        return (self.learning_rate or usual) * (_LEARNING_RATE_DROP if dropped else 1)

    @property
    def fits_the_head_first(self) -> bool:
        """Whether rounds of the head alone come before round 1."""
        return self.head_rounds > 0 and not self.freeze_encoder

    def for_fitting_the_head(self) -> Self:
        """Return the settings of the rounds that `head_rounds` asks for."""
        return self.model_copy(
            update={
                "method": "plain",
                "base": "fedavg",
                "freeze_encoder": True,
                "rounds": self.head_rounds,
                "head_rounds": 0,
                "average_rounds": 1,
                "learning_rate": None,
            }
        )
