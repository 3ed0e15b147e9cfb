"""Descriptions of an encoder and of the classifier on it. They need no torch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from fedsight.algorithms.linalg import unit_rows
from fedsight.config import HeadKind, Precision
from fedsight.config.site_file import EncoderChoice, EncoderOptions
from fedsight.core.arrays import Matrix
from fedsight.datasets.images.scales import Scales

# Features of one length let one learning rate serve every encoder.
FEATURE_LENGTH = 8.0
# At this rank, DINOv2-small's adapters are 1.5% of its weights.
LORA_RANK = 8


@dataclass(frozen=True)
class EncoderSpec:
    """Which encoder to load, and how it sees images.

    Attributes
    ----------
    choice
        The model, with any weights or code of a site's own.
    image_size
        Side of the input, if not the model's own. The choice's image size overrides this one.
    whole_image
        Squeeze each image into the input, instead of cutting out its centre.
    scales
        What brings deep images to 8 bits. None scales each image by itself.
    precision
        The arithmetic of the forward pass. The weights stay float32.
    frames
        The most that stand for a clip or a volume. With 0, it reads only still images.
    comparable
        All sites must have this same encoder, so its fingerprint may not depend on the machine.
    """

    choice: EncoderChoice
    image_size: int | None = None
    whole_image: bool = False
    scales: Scales | None = None
    precision: Precision = "fp32"
    frames: int = 0
    comparable: bool = False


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
