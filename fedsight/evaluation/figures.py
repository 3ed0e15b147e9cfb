"""The figures that evaluation.json and result.json hold. The field names are stored keys."""

from pydantic import BaseModel


class Estimate(BaseModel):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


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
    gain_interval: tuple[float, float] | None = None

    @property
    def gain(self) -> Estimate | None:
        """What joining changed, if the site compared the two."""
        if self.own_accuracy is None or self.alone_accuracy is None or not self.gain_interval:
            return None
        low, high = self.gain_interval
        return Estimate(value=self.own_accuracy - self.alone_accuracy, low=low, high=high)


class Figures(BaseModel):
    """All that the test showed. `shared` tells whether sites scored the same images.

    `validation` is by site too, but of images that are not the test's.
    """

    overall: Accuracy
    per_site: dict[str, Accuracy]
    shared: bool
    by_class: ByClass | None
    confidence: list[ConfidenceBand]
    validation: dict[str, Accuracy] = {}
