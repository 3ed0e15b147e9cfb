"""What a run's settings ask of the encoder, the classifier and a site's training."""

from fedsight.config import Settings
from fedsight.config.registry import BASES
from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.images.scales import Scales
from fedsight.models.spec import LORA_RANK, ClassifierSpec, EncoderSpec
from fedsight.training.loop import LocalTraining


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


def local_training(settings: Settings, server_round: int = 1) -> LocalTraining:
    """Return how a site trains in a round."""
    return LocalTraining(
        rule=BASES[settings.base].rule,
        optimiser="adamw" if settings.uses_adam else "sgd",
        learning_rate=settings.learning_rate_in(server_round),
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        epochs=settings.local_epochs,
        batch_size=settings.batch_size,
        freeze_batchnorm=settings.freeze_batchnorm,
        class_weighted=settings.class_weighted,
        proximal_mu=settings.proximal_mu,
    )
