"""What the files of a run folder hold. docs/reference.md describes them for users."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

import safetensors.numpy
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, model_validator

from fedsight.algorithms.colours import ColourMatch
from fedsight.algorithms.fedq.options import Readout
from fedsight.config import Precision
from fedsight.config.defaults import Candidate
from fedsight.config.registry import method_named
from fedsight.core.arrays import Arrays
from fedsight.evaluation.figures import (
    Baseline,
    ClassFigures,
    ClassifierFigures,
    Detection,
    Estimate,
    Figures,
    Forecast,
    Member,
    OperatingPoint,
    Subgroups,
)
from fedsight.evaluation.findings import FindingsTask
from fedsight.evaluation.rule import Calibration, FindingRules, Rule
from fedsight.evaluation.task import Task
from fedsight.models.spec import ClassifierSpec
from fedsight.runs import migrations

FORMAT_VERSION = 2
# The kind of the cautions that may name an image or a patient.
DATA_CAUTION = "data"


class Versioned(BaseModel):
    """A stored document."""

    format_version: int = FORMAT_VERSION


class Choice(BaseModel):
    """What `--tune auto` chose, and why. `scores` are each candidate's balanced scores by site."""

    candidate: Candidate
    reason: str
    scores: dict[Candidate, dict[str, float]] | None = None

    @property
    def in_words(self) -> str:
        """The choice and its reason, as the terminal and the report give them."""
        if self.candidate == "frozen":
            return f"The run chose to keep the encoder frozen. {self.reason}"
        return f"The run chose to tune, with {self.candidate} changes of colour. {self.reason}"


class StoredSettings(Versioned):
    """settings.json: the settings by run-config key, with the defaults; and a hash of the data.

    A finished run lists the `files` that it wrote, which are all that a later run may replace.
    The private folder has a settings.json too, and the same `run_id` shows that they are a pair.
    Once `--tune auto` has made its `choice`, the settings are those that it chose.
    """

    settings: dict[str, Any]
    data_id: str | None = None
    run_id: str | None = None
    files: list[str] | None = None
    choice: Choice | None = None


class TrainedRound(Versioned):
    """What is known of a round as it ends."""

    round: int
    train_loss: float
    weights: dict[str, float]
    gaps: dict[str, float] | None = None
    left_out: list[str] | None = None


class RoundRecord(TrainedRound):
    """A line of rounds.jsonl: one round of training, and the model that it made."""

    validation_loss: float
    validation_accuracy: float
    validation_balanced_accuracy: float | None = None


class Evaluation(Figures, Versioned):
    """evaluation.json: the test by site and by class."""


class SiteResult(Member):
    """One site's entry in result.json.

    `by_class`, `operating_point` and `findings` are of the images that `scored_on` names. A FedQ
    site that kept no images back has its `alone_accuracy` on the test images.
    """

    _upgrade = model_validator(mode="before")(migrations.upgrade_accuracies)

    encoder: str
    device: str | None = None
    precision: str | None = None
    kernels: str | None = None
    train_images: int | None = None
    validation_images: int | None = None
    test_images: int | None = None
    largest_upload_bytes: int
    score_bytes: int | None = None
    total_upload_bytes: int | None = None
    accuracy: float | None = None
    reliability: float | None = None
    coverage: float | None = None
    noise_scale: float | None = None
    scored_on: Literal["test", "validation"] | None = None
    by_class: dict[str, ClassFigures] | None = None
    operating_point: Detection | None = None
    findings: dict[str, Detection] | None = None


class Caution(BaseModel):
    """A warning that the terminal and the report show. docs/reading-results.md lists the kinds."""

    kind: str
    text: str


class Adaptation(BaseModel):
    """What `fedsight adapt` had. With labels, `before` and `gain` are on images it did not fit.

    Beside labelled `images` there may be `unlabelled` ones. Without labels, the model is `changed`
    only on clear evidence. A new threshold trades accuracy for its target, so with a positive class
    the `auroc_gain` tells whether adapting helped.
    """

    images: int
    labelled: bool
    unlabelled: int = 0
    changed: bool = True
    matched_colours: bool = False
    before: Estimate | None = None
    gain: Estimate | None = None
    auroc_gain: Estimate | None = None


class RunResult(Versioned):
    """result.json. It is written last, so it marks a finished run.

    `made_by` names the command, if the folder came from another run and a new site's images.
    With several `findings`, there is no `accuracy`, and the figures that are named for another
    accuracy hold the `measure`.
    """

    _upgrade = model_validator(mode="before")(migrations.upgrade_accuracies)

    fedsight_version: str = Field(default_factory=lambda: version("fedsight"))
    date: str | None = None
    method: str
    classes: list[str]
    sites: list[str]
    empty_sites: list[str] = []
    holdout: str | None = None
    missed: dict[str, list[str]] = {}
    copy_for: str | None = None
    made_by: Literal["evaluate", "adapt"] | None = None
    cautions: list[Caution] | None = None
    skipped_images: int = 0
    test_copies: int = 0
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None = None
    balanced_accuracy: float | None = None
    group_accuracy: float | None = None
    group_accuracy_interval: tuple[float, float] | None = None
    operating_point: OperatingPoint | None = None
    macro_auroc: float | None = None
    findings: dict[str, OperatingPoint] | None = None
    subgroups: Subgroups | None = None
    baseline: Baseline | None = None
    calibrated: bool = False
    secure_aggregation: bool | None = None
    class_shares: dict[str, float] | None = None
    bytes_per_site: int
    per_site: dict[str, SiteResult]

    choice: Choice | None = None
    kept_round: int | None = None
    averaged_rounds: int | None = None
    validation_accuracy: float | None = None
    validation_balanced_accuracy: float | None = None
    weights: dict[str, list[float | None]] | None = None
    gaps: dict[str, list[float | None]] | None = None
    forecast: Forecast | None = None
    adapted_accuracy: float | None = None
    adapted_accuracy_interval: tuple[float, float] | None = None
    adaptation: Adaptation | None = None

    alone_accuracy: float | None = None
    per_encoder: dict[str, ClassifierFigures] | None = None
    gate: dict[str, float] | None = None
    refused: dict[str, str] | None = None
    outliers: list[str] | None = None
    better_alone: list[str] | None = None

    @property
    def measure(self) -> str:
        """What validation, the forecast and the comparison with staying alone measure."""
        return (FindingsTask if self.findings else Task).measure

    @property
    def operating_points(self) -> list[OperatingPoint]:
        """That of each finding, or else that of the positive class, if there is one."""
        return [*(self.findings or {}).values(), *filter(None, [self.operating_point])]

    @property
    def tests_findings(self) -> bool:
        """Whether any finding was tested. One kind of image gives a rate, though no AUROC."""
        return any(point.images for point in (self.findings or {}).values())

    @property
    def sites_in_model(self) -> list[str]:
        """The `sites` but for those whose summary was refused or left out."""
        return [s for s in self.sites if s not in {*(self.refused or ()), *(self.outliers or ())}]

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return max(map(len, (self.weights or {}).values()), default=0)

    @property
    def has_equal_weights(self) -> bool:
        """Whether GA had a single round, in which it moves no weight."""
        return method_named(self.method).uses_ga and self.rounds == 1

    @property
    def one_shot(self) -> bool:
        """Whether each site kept its own frozen encoder and sent one summary, as under FedQ."""
        return method_named(self.method).one_shot


_Confidence = Annotated[float, Field(ge=0, le=1)]


class _Info(Versioned):
    _upgrade = model_validator(mode="before")(migrations.upgrade_model_info)

    classes: list[str]
    image_size: int | None = None
    precision: Precision
    positive: str | None = None
    # The recipe, so that the model needs no settings.json.
    settings: dict[str, Any] = {}
    # The SHA-256 of model.safetensors.
    checksum: str | None = None
    # The commits of the encoders that came from the Hub, by their names.
    revisions: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{40}$")]] = {}
    # The most that stand for a clip or a volume. With 0, it reads only still images.
    frames: int = Field(0, ge=0, le=64)
    # The black, white and least spread of deep images. With None, each goes by its own depth.
    scales: tuple[tuple[FiniteFloat, FiniteFloat, FiniteFloat], ...] | None = None

    @property
    def task(self) -> Task:
        """What the model tells about an image."""
        return Task(tuple(self.classes), self.positive)

    @model_validator(mode="after")
    def _require_an_intercept_for_each_class(self) -> Self:
        for _, value in self:
            for known in value.values() if isinstance(value, dict) else [value]:
                shares = known.shares if isinstance(known, Calibration) else ()
                if shares and len(shares) != len(self.classes):
                    raise ValueError("its calibration is of other classes")
        return self

    @model_validator(mode="after")
    def _require_the_positive_class(self) -> Self:
        if self.positive not in (None, *self.classes):
            raise ValueError("the positive class is none of the classes")
        return self


class TrainedInfo(_Info):
    """model.json of a `ga` or `plain` run.

    `fingerprint` identifies the pretrained encoder. If it was frozen, its weights are not stored,
    unless the run started from a file of weights: the model then `brings_weights`.
    `own_calibration` is for the members' own heads that bring no calibration with them.
    An image is unfamiliar beyond `familiar_distance` from the training images. The answer is the
    `positive` class from a confidence of `threshold`. If the classes are `findings`, each has its
    own calibration and threshold there.
    """

    kind: Literal["trained"] = "trained"
    encoder: str
    fingerprint: str
    classifier: ClassifierSpec
    brings_weights: bool = False
    calibration: Calibration | None = None
    own_calibration: Calibration | None = None
    familiar_distance: PositiveFloat | None = None
    # In a model that was adapted, what gives its site's images the training sites' colours.
    colour_match: Annotated[ColourMatch, Field(min_length=3, max_length=3)] | None = None
    threshold: _Confidence | None = None
    findings: list[Rule] | None = None

    @model_validator(mode="after")
    def _require_a_rule_for_each_finding(self) -> Self:
        if self.findings is not None and len(self.findings) != len(self.classes):
            raise ValueError("its rules are of other findings")
        return self

    @property
    def task(self) -> Task:
        """What the model tells about an image."""
        return FindingsTask(tuple(self.classes)) if self.findings else super().task

    @property
    def encoders(self) -> list[str]:
        """The one encoder, as a FedQ model lists its several."""
        return [self.encoder]

    @property
    def whole_image(self) -> bool:
        """Whether an image is squeezed into the encoder's input, and not cut."""
        return self.classifier.whole_image

    def with_rule(self, fingerprint: str, rule: Rule) -> Self:
        """Return it with another head's rule."""
        if isinstance(rule, FindingRules):
            return self.model_copy(update={"findings": rule.findings})
        threshold = rule.threshold and rule.threshold.confidence
        return self.model_copy(update={"calibration": rule.calibration, "threshold": threshold})

    def rule_for(self, fingerprint: str) -> Rule:
        """Return the rule, which is the same under any copy of the encoder."""
        if self.findings:
            return FindingRules(findings=self.findings)
        return self.task.rule(self.calibration, self.threshold)


class QuotientInfo(_Info):
    """model.json of a `fedq` run.

    `anchors` are file names, in the order of the profiles. `calibrations`, and the `positive`
    class's `thresholds`, are by the fingerprints of the encoders that have one.
    """

    kind: Literal["quotient"] = "quotient"
    encoders: list[str]
    readout: Readout
    whole_image: bool = False
    anchors: list[str]
    calibrations: dict[str, Calibration] = {}
    thresholds: dict[str, _Confidence] = {}

    def with_rule(self, fingerprint: str, rule: Rule) -> Self:
        """Return it with only the rule of another head, which is for one encoder."""
        calibrations = {fingerprint: rule.calibration} if rule.calibration else {}
        thresholds = {fingerprint: rule.threshold.confidence} if rule.threshold else {}
        return self.model_copy(update={"calibrations": calibrations, "thresholds": thresholds})

    def rule_for(self, fingerprint: str) -> Rule:
        """Return an encoder's rule."""
        return self.task.rule(self.calibrations.get(fingerprint), self.thresholds.get(fingerprint))


ModelInfo = Annotated[TrainedInfo | QuotientInfo, Field(discriminator="kind")]


@dataclass(frozen=True)
class SavedModel:
    """model.json and model.safetensors.

    `pretrained` has the weights that the run started from, if they came from a file and not a hub.
    """

    info: ModelInfo
    tensors: Arrays
    pretrained: Arrays = field(default_factory=dict)


def to_json(document: Versioned, indent: int | None = 2) -> bytes:
    """Return a document's file, in today's format even if it was read from an older one."""
    current = document.model_copy(update={"format_version": FORMAT_VERSION})
    return f"{current.model_dump_json(indent=indent)}\n".encode()


def tensors_to_bytes(tensors: Arrays) -> bytes:
    """Return a file of tensors, with the format's version."""
    return safetensors.numpy.save(dict(tensors), {"format_version": str(FORMAT_VERSION)})
