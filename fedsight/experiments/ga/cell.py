"""What a sweep keeps of each run."""

from pydantic import BaseModel, Field

from fedsight.artifacts.formats import RoundRecord, Versioned
from fedsight.evaluation.figures import Forecast, Member


class Surface(BaseModel):
    """The held-out loss in a plane of weights, whose origin is the global model."""

    x: list[float]
    y: list[float]
    loss: list[list[float | None]]
    local_models: dict[str, tuple[float, float]]


class Cell(Versioned):
    """One run. If it diverged, it has no accuracy and no rounds."""

    base: str
    weighting: str
    holdout: str
    seed: int
    accuracy: float | None = None
    validation_accuracy: float | None = None
    adapted_accuracy: float | None = None
    forecast: Forecast | None = None
    members: dict[str, Member] = Field(default_factory=dict)
    rounds: list[RoundRecord] = Field(default_factory=list)
    surface: Surface | None = None

    @property
    def last_gaps(self) -> list[float]:
        """Each training site's gap in the last round."""
        return list((self.rounds[-1].gaps or {}).values()) if self.rounds else []
