"""Which runs a sweep is made of, and what it keeps of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from pydantic import BaseModel, Field

from fedsight.config import RunConfig, Settings
from fedsight.evaluation.figures import Forecast, Member
from fedsight.runs.formats import RoundRecord, Versioned

_PROTOCOL: RunConfig = {
    "tune": "full",
    "rounds": 40,
    "local-epochs": 5,
    "batch-size": 16,
    "learning-rate": 0.001,
    "learning-rate-drop": 0.8,
    "momentum": 0.9,
    "weight-decay": 5e-4,
    "step-size": 0.05,
    "step-decay": True,
    "step-damping": False,
    "gap-images": "training",
    "image-size": 224,
    "whole-image": True,
    "augment": "crop,flip,jitter,greyscale",
    "head": "linear",
    "head-rounds": 0,
    "freeze-batchnorm": False,
    "precision": "fp32",
    "validation-fraction": 0.1,
    "select-by": "accuracy",
    "average-rounds": 1,
}
_MODELS = {
    "pacs": "resnet18",
    "office-home": "resnet18",
    "terra-incognita": "resnet50",
    "domainnet": "alexnet",
}

PRESETS = {
    name: _PROTOCOL | {"model": f"torchvision/{model}.IMAGENET1K_V1"}
    for name, model in _MODELS.items()
}

STUDIES = {
    "bases": "each base plain, with equal weights and with GA",
    "ablation": "GA's step size and decay",
    "surface": "the loss surface at the held-out site",
    "joining": "what a site gains by joining with five images of each class",
}
ABLATION_STEPS = (0.01, 0.05, 0.1, 0.2)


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


@dataclass(frozen=True)
class Weighting:
    """How the sites are weighted: by their images if there is no step size, or else by GA."""

    step_size: float | None
    decay: bool = True

    @property
    def name(self) -> str:
        """What tables call it."""
        if not self.step_size:
            return "plain" if self.step_size is None else "equal"
        return f"GA {self.step_size:g}" + ("" if self.decay else " without decay")

    def applied_to(self, settings: Settings) -> Settings:
        """Return the settings of a run with this weighting."""
        if self.step_size is None:
            return settings.model_copy(update={"method": "plain"})
        changes = {"method": "ga", "step_size": self.step_size, "step_decay": self.decay}
        return settings.model_copy(update=changes)


PLAIN, EQUAL = Weighting(None), Weighting(0)


@dataclass(frozen=True)
class Key:
    """One run of a sweep. If it `joins`, the held-out site trains on a few of its images."""

    base: str
    weighting: Weighting
    holdout: str
    seed: int
    joins: bool = False


@dataclass(frozen=True)
class Plan:
    """A sweep. The ablation and the pictures use its first base."""

    settings: Settings
    bases: Sequence[str]
    holdouts: Sequence[str]
    seeds: int
    studies: Sequence[str]

    @property
    def ga(self) -> Weighting:
        """GA as the settings have it."""
        return Weighting(self.settings.step_size, self.settings.step_decay)

    @property
    def ablation(self) -> list[Weighting]:
        """The weightings of the ablation, if it is asked for."""
        steps = [Weighting(step, decay) for step, decay in product(ABLATION_STEPS, (True, False))]
        return [PLAIN, EQUAL, *steps] if "ablation" in self.studies else []

    @property
    def surfaces(self) -> list[Key]:
        """The runs whose loss surface is drawn."""
        weightings = (PLAIN, self.ga) if "surface" in self.studies else ()
        return [Key(self.bases[0], w, site, 0) for w, site in product(weightings, self.holdouts)]

    @property
    def joining(self) -> list[Key]:
        """The runs in which a small site joins."""
        folds = product(range(self.seeds), self.holdouts) if "joining" in self.studies else ()
        return [Key(self.bases[0], self.ga, site, seed, joins=True) for seed, site in folds]

    def weightings(self, base: str) -> list[Weighting]:
        """Return the weightings with which a base runs in every fold."""
        compared = [PLAIN, EQUAL, self.ga] if "bases" in self.studies else []
        return list(dict.fromkeys(compared + (self.ablation if base == self.bases[0] else [])))

    def runs(self) -> list[Key]:
        """Return every run, a seed at a time, so that a sweep cut short has whole seeds."""
        keys = [
            Key(base, weighting, holdout, seed)
            for seed, base, holdout in product(range(self.seeds), self.bases, self.holdouts)
            for weighting in self.weightings(base)
        ]
        return list(dict.fromkeys(keys + self.surfaces + self.joining))

    def settings_of(self, key: Key) -> Settings:
        """Return the settings with which `fedsight run` would repeat a run."""
        changes = {"base": key.base, "holdout": key.holdout, "seed": key.seed}
        return key.weighting.applied_to(self.settings.changed(**changes))
