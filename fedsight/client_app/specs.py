"""What a run's settings ask of the encoder and the classifier."""

from fedsight.config import Settings
from fedsight.config.registry import BASES
from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.images.scales import Scales
from fedsight.models.spec import LORA_RANK, ClassifierSpec, EncoderSpec


def encoder_spec(
    settings: Settings, choice: EncoderChoice, scales: Scales | None = None
) -> EncoderSpec:
    """Return an encoder as the run uses it."""
    return EncoderSpec(
        choice,
        settings.image_size,
        settings.whole_image,
        scales=None if settings.scale_by == "image" else scales or (),
        precision=settings.precision,
        comparable=not settings.one_shot,
    )


def classifier_spec(settings: Settings) -> ClassifierSpec:
    """Return the classifier that the run trains."""
    return ClassifierSpec(
        frozen=settings.frozen,
        head=settings.head,
        whole_image=settings.whole_image,
        harmonised=BASES[settings.base].harmonises,
        lora_rank=LORA_RANK if settings.tune == "lora" else None,
    )
