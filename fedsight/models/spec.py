"""How a trained classifier is put together. A run folder stores this, so it needs no torch."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedsight.arrays import Matrix
from fedsight.config import HeadKind, TrainingSettings
from fedsight.quotient.linalg import unit_rows
from fedsight.registry import BASES

# Features of one length let one learning rate serve every encoder.
FEATURE_LENGTH = 8.0


class ClassifierSpec(BaseModel):
    """All that is needed, beside the encoder and the weights, to build the classifier again."""

    model_config = ConfigDict(frozen=True)

    frozen: bool
    head: HeadKind = "scaled"
    whole_image: bool = False
    harmonised: bool = False

    @classmethod
    def of(cls, settings: TrainingSettings) -> Self:
        """Return the classifier that a run trains."""
        return cls(
            frozen=settings.freeze_encoder,
            head=settings.head,
            whole_image=settings.whole_image,
            harmonised=BASES[settings.base].harmonises,
        )

    def head_input(self, features: Matrix) -> Matrix:
        """Return an encoder's (n, d) features as the head's linear layer sees them."""
        if self.head == "scaled":
            return FEATURE_LENGTH * unit_rows(features)
        return np.asarray(features, np.float64)
