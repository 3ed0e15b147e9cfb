"""What a run's settings ask of the encoder, the classifier and a site's training."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from fedsight.config import Augmentation, Settings
from fedsight.config.defaults import has_relative_rate
from fedsight.config.registry import BASES, Base
from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.images.scales import Scales
from fedsight.models.spec import LORA_RANK, ClassifierSpec, EncoderSpec
from fedsight.training.loop import Budget, LocalTraining


@dataclass(frozen=True)
class SiteRecipe:
    """What a site trains under `ga` and `plain`, and what it measures.

    Attributes
    ----------
    training_in
        How it trains in a round, counted from 1.
    gap_on_validation
        It measures its gap on its validation images if it can, and not on its training images.
    step_damping
        It also reports the standard error of that gap.
    by_class
        It reports its validation by class.
    """

    base: Base
    classifier: ClassifierSpec
    training_in: Callable[[int], LocalTraining]
    augment: Collection[Augmentation]
    batch_size: int
    gap_on_validation: bool
    step_damping: bool
    by_class: bool


def site_recipe(settings: Settings) -> SiteRecipe:
    """Return a site's part in the run's rounds."""
    return SiteRecipe(
        base=BASES[settings.base],
        classifier=classifier_spec(settings),
        training_in=partial(local_training, settings),
        augment=settings.augment,
        batch_size=settings.batch_size,
        gap_on_validation=settings.gap_images == "validation",
        step_damping=settings.step_damping,
        by_class=settings.select_by == "balanced-accuracy",
    )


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
        frames=settings.frames,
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
    is_relative = settings.learning_rate is None and has_relative_rate(settings.tune, settings.base)
    budget = Budget(settings.local_steps, server_round, settings.rounds, is_relative)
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
        budget=budget if settings.refits_head else None,
    )
