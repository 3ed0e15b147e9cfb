"""The settings of `fedq`."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fedsight.algorithms.fedq.options import (
    DEFAULT_DELTA,
    DEFAULT_RANK,
    DEFAULT_READOUT,
    Readout,
)
from fedsight.config.fields import AbsolutePath, CommaSeparated, Group, ModelName
from fedsight.core.names import composed

SiteName = Annotated[str, AfterValidator(composed)]


class QuotientSettings(Group):
    """Method fedq."""

    encoders: Annotated[tuple[ModelName, ...], CommaSeparated] = Field(
        ("timm/resnet50.a1_in1k", "facebook/dinov2-small"), min_length=1
    )
    """Frozen encoders, separated by commas, which the sites take in turn."""
    readout: Readout = DEFAULT_READOUT
    """How an image is classified. Each of none, prototype, moments and transport sends more."""
    rank: int = Field(DEFAULT_RANK, ge=1)
    """Eigenpairs of its class Gram matrix that a site sends."""
    anchors: AbsolutePath | None = None
    """A folder of unlabelled images that all sites share. Unset: set aside from the data."""
    anchor_count: int = Field(256, ge=2)
    """The most anchors to use."""
    keep_sites: Annotated[tuple[SiteName, ...], CommaSeparated] | None = None
    """Sites, separated by commas, that are never left out as outliers."""
    epsilon: float | None = Field(None, gt=0, le=500)
    """Sites send only noised class sums, with this differential privacy. Needs prototype."""
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    """The δ that goes with epsilon."""

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.epsilon is None and self.delta != DEFAULT_DELTA:
            raise ValueError("--delta has no effect without --epsilon. Set both, or neither.")
        if self.readout == "none" and self.anchors is not None:
            raise ValueError("--readout none uses no anchors. Leave --anchors out.")
        return self
