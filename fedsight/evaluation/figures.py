"""The figures that evaluation.json and result.json hold. The field names are stored keys."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

Interval = tuple[float, float]


class Estimate(BaseModel):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def interval(self) -> Interval:
        """The two limits."""
        return self.low, self.high


class Accuracy(BaseModel):
    """How often a model is right on some images.

    `alone` is the same for the sites' own class means, and `gain` is the paired difference.
    """

    images: int
    groups: int
    accuracy: Estimate
    alone: Estimate | None = None
    gain: Estimate | None = None


class ClassFigures(BaseModel):
    """One class against the rest. A figure is None if the test lacks the images for it."""

    images: int
    sensitivity: Estimate | None
    specificity: float | None
    auroc: float | None


class ByClass(BaseModel):
    """The figures that tell classes apart. `confusion` lists (true, predicted, images)."""

    balanced_accuracy: Estimate
    classes: list[ClassFigures]
    confusion: list[tuple[int, int, float]]

    def baseline(self, names: Sequence[str]) -> "Baseline":
        """Return the best that can be done without looking at the images."""
        sizes = [row.images for row in self.classes]
        return Baseline(answer=names[sizes.index(max(sizes))], accuracy=max(sizes) / sum(sizes))


class Baseline(BaseModel):
    """The test's commonest class, and the accuracy of always answering that."""

    answer: str
    accuracy: float


class ByGroup(BaseModel):
    """The test with one answer for each group. It leaves out those whose labels are `mixed`."""

    groups: int
    mixed: int
    accuracy: Estimate | None = None
    by_class: ByClass | None = None


def fewest_images_for(share: float) -> int:
    """Return the least n for which n / (n + 1), the share below the highest of n, is enough."""
    return math.ceil(round(share / (1 - share), 6))


class Threshold(NamedTuple):
    """The positive class, and the confidence from which it is the answer."""

    label: int
    confidence: float


class _Rates(BaseModel):
    def estimate(self, rate: str) -> Estimate | None:
        """Return one of the rates with its interval."""
        if not (interval := getattr(self, f"{rate}_interval")):
            return None
        return Estimate(value=getattr(self, rate), low=interval[0], high=interval[1])


class Detection(_Rates):
    """How well the positive class is told from the rest. What the images cannot show is None.

    `ppv` and `npv` are the predictive values: the shares of right answers among the positive and
    among the negative answers.
    """

    threshold: float | None = None
    positives: int = 0
    negatives: int = 0
    sensitivity: float | None = None
    sensitivity_interval: Interval | None = None
    specificity: float | None = None
    specificity_interval: Interval | None = None
    ppv: float | None = None
    ppv_interval: Interval | None = None
    npv: float | None = None
    npv_interval: Interval | None = None
    auroc: float | None = None
    auroc_interval: Interval | None = None
    average_precision: float | None = None
    average_precision_interval: Interval | None = None

    @property
    def images(self) -> int:
        """The images of both kinds."""
        return self.positives + self.negatives


class OperatingPoint(Detection):
    """The threshold, and the rates of the test images at it.

    `set_on` counts the validation groups of the kind that the target is about. `left_out` names
    the sites whose images are in none of these figures. If it was `set_in_adapting`, the validation
    was a cross-validation of the new site's labelled images.
    """

    positive: str
    target_specificity: float | None = None
    target_sensitivity: float | None = None
    set_on: int = 0
    set_in_adapting: bool = False
    validation: Detection | None = None
    by_group: Detection | None = None
    left_out: list[str] = []

    @property
    def target(self) -> tuple[str, float] | None:
        """The rate at which the threshold was to be set, and its value."""
        if self.target_specificity:
            return "specificity", self.target_specificity
        return ("sensitivity", self.target_sensitivity) if self.target_sensitivity else None


# The figures of a `Subgroup` and of its `Detection`s, with what a sentence calls them.
SUBGROUP_FIGURES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auroc": "AUROC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
}


class Shortfall(BaseModel):
    """A figure that is clearly lower in a subgroup than in the test's `others`.

    It may be `about` a finding or the positive class.
    """

    figure: str
    about: str | None
    value: float
    others: float


class Subgroup(_Rates):
    """The test's main figures for the images with one value of a column, or in one `band` of it."""

    images: int
    groups: int
    band: tuple[float | None, float | None] | None = None
    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    balanced_accuracy: float | None = None
    balanced_accuracy_interval: Interval | None = None
    operating_point: Detection | None = None
    macro_auroc: float | None = None
    findings: dict[str, Detection] | None = None
    worse: list[Shortfall] = []


# By column, and then by value or band.
Subgroups = dict[str, dict[str, Subgroup]]


class ClassifierFigures(BaseModel):
    """The test of one of FedQ's classifiers alone, at the `sites` that have its encoder."""

    sites: list[str]
    accuracy: Estimate
    operating_point: Detection | None = None


class ConfidenceBand(BaseModel):
    """The test images whose confidence lies in one tenth of the range."""

    low: float
    high: float
    images: float
    confidence: float
    accuracy: float


class Forecast(BaseModel):
    """Accuracy at each training site, of a head that was fitted without that site.

    `adapted_mean` is after adapting to the site without its labels. `stand_in` tells that the run
    trained by SGD, and that these are the figures of a closed-form head on its frozen encoder.
    `dealt` tells that the sites are random parts of one data set, which say nothing of a real site.
    """

    low: float
    high: float
    mean: float
    adapted_mean: float
    by_site: dict[str, float]
    stand_in: bool
    dealt: bool = False


class Member(BaseModel):
    """A training site's three choices, on the same images that it kept back.

    `gain_interval` is the paired 95% interval of its own accuracy less its accuracy alone.
    """

    kept_back_images: int | None = None
    alone_accuracy: float | None = None
    shared_accuracy: float | None = None
    own_accuracy: float | None = None
    gain_interval: Interval | None = None

    @property
    def gain(self) -> Estimate | None:
        """What joining changed, if the site compared the two."""
        if self.own_accuracy is None or self.alone_accuracy is None or not self.gain_interval:
            return None
        low, high = self.gain_interval
        return Estimate(value=self.own_accuracy - self.alone_accuracy, low=low, high=high)


class Figures(BaseModel):
    """All that the test showed. `shared` tells whether sites scored the same images.

    `validation` is by site too, but of images that are not the test's. With a positive class,
    `curve` has the numbers of false and of true positives as the threshold falls.
    """

    overall: Accuracy
    per_site: dict[str, Accuracy]
    shared: bool
    by_class: ByClass | None
    confidence: list[ConfidenceBand]
    validation: dict[str, Accuracy] = {}
    by_group: ByGroup | None = None
    curve: list[tuple[float, float]] | None = None
