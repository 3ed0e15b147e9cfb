"""How a trained classifier is put together. A run folder stores this, so it needs no torch."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from fedsight.algorithms.linalg import unit_rows
from fedsight.config import HeadKind, Settings
from fedsight.config.registry import BASES
from fedsight.config.site_file import EncoderChoice, EncoderOptions
from fedsight.core.arrays import Matrix

# Features of one length let one learning rate serve every encoder.
FEATURE_LENGTH = 8.0
# At this rank, DINOv2-small's adapters are 1.5% of its weights.
_LORA_RANK = 8


class ClassifierSpec(BaseModel):
    """All that is needed, beside the encoder and the weights, to build the classifier again."""

    model_config = ConfigDict(frozen=True)

    frozen: bool
    head: HeadKind = "scaled"
    whole_image: bool = False
    harmonised: bool = False
    lora_rank: PositiveInt | None = None
    # Those of a model file. Only a stored run has them, since a site has its own.
    encoder_options: EncoderOptions = EncoderOptions()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the classifier that a run trains."""
        return cls(
            frozen=settings.frozen,
            head=settings.head,
            whole_image=settings.whole_image,
            harmonised=BASES[settings.base].harmonises,
            lora_rank=_LORA_RANK if settings.tune == "lora" else None,
        )

    def on(self, choice: EncoderChoice) -> Self:
        """Return the classifier as it is stored, with the options of its encoder."""
        return self.model_copy(update={"encoder_options": EncoderOptions(**choice.options)})

    @property
    def holds_the_encoder(self) -> bool:
        """Whether the trained weights include all the encoder's, so that none is pretrained."""
        return not (self.frozen or self.lora_rank)

    def head_input(self, features: Matrix) -> Matrix:
        """Return an encoder's (n, d) features as the head's linear layer sees them."""
        if self.head == "scaled":
            return FEATURE_LENGTH * unit_rows(features)
        return np.asarray(features, np.float64)
