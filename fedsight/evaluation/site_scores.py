"""The message with a site's scores for a model, and the figures and thresholds from all sites'.

A site's first scores only `calibrate` the model. `assess` then asks for the counts under the rule
that results, and a second time if there is a threshold, which is set on the first counts.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsight.core.arrays import Arrays, Integers
from fedsight.evaluation import roc
from fedsight.evaluation.calibration import class_sizes, fit_calibration
from fedsight.evaluation.figures import (
    Accuracy,
    ByClass,
    ByGroup,
    ClassifierFigures,
    Detection,
    Figures,
    OperatingPoint,
    Target,
    Threshold,
)
from fedsight.evaluation.operating_point import pool_detections
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.rule import Calibration, Rule
from fedsight.evaluation.tally import (
    Predictions,
    SiteTest,
    Tally,
    accuracy_of,
    pool_by_class,
    pool_figures,
    pool_histograms,
    sample_weights,
    tally,
)


def record_name(model: str) -> str:
    """Return the name of the record that holds a site's scores for a model."""
    return f"{model}-scores"


class TallyRequest(BaseModel):
    """Asks a site to count its answers under a rule.

    The histograms are the `positive` class's over the whole test, by image and by group, but flat.
    """

    rule: Rule
    positive: int | None = None
    test_histograms: list[float] | None = None
    group_histograms: list[float] | None = None


@dataclass(frozen=True)
class SiteScores:
    """A site's test, and its measurements on images that are not test images.

    Attributes
    ----------
    margins
        See `margin_counts`. The first scores have these in place of any tally.
    by_group, mixed_groups
        If some test images share a group: the test with one answer for each group, and the number
        of groups that it leaves out because their images have different labels.
    classifier
        In FedQ each encoder has a classifier of its own, so this is the encoder's fingerprint.
    """

    test: Tally | None = None
    margins: Integers | None = None
    validation: Tally | None = None
    by_group: Tally | None = None
    mixed_groups: Integers | None = None
    classifier: str = ""

    @classmethod
    def of(
        cls, validation: Predictions | None, test: Predictions | None, asked: TallyRequest
    ) -> Self:
        """Count a site's predictions."""

        def count(images: Predictions | None, histograms: list[float] | None) -> Tally | None:
            return tally(images, asked.rule, asked.positive, histograms) if images else None

        groups, mixed = test.by_group() if test and test.has_groups else (None, None)
        return cls(
            test=count(test, asked.test_histograms),
            validation=count(validation, None),
            by_group=count(groups, asked.group_histograms),
            mixed_groups=None if mixed is None else np.array([mixed]),
        )

    @property
    def group_test(self) -> Tally | None:
        """The test by group. At a site without groups, each image is one."""
        return self.test if self.mixed_groups is None else self.by_group

    def arrays(self) -> Arrays:
        """Return the arrays that are sent."""
        text = np.frombuffer(self.classifier.encode(), np.uint8)
        return dict(flatten(asdict(self) | {"classifier": text}))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `arrays`."""
        values: dict[str, Any] = {
            name: Tally(**with_counts(value)) if isinstance(value, dict) else value
            for name, value in nest(arrays).items()
        }
        values["classifier"] = arrays["classifier"].tobytes().decode()
        return cls(**values)


Scores = Mapping[str, SiteScores]
Ask = Callable[[Mapping[str, TallyRequest]], Scores]


@dataclass(frozen=True)
class Assessment:
    """What the sites' scores show.

    Attributes
    ----------
    figures
        The test's, if there was one.
    calibrations, thresholds
        Those that were found, by classifier.
    scored_on, accuracies, by_class, detections
        By site: which images are its own, and the figures on them.
    validation
        The figures of all the sites' validation images.
    by_classifier
        The tests of the classifiers, if there are several.
    """

    figures: Figures | None
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    scored_on: Mapping[str, str] = field(default_factory=dict)
    accuracies: Mapping[str, Accuracy] = field(default_factory=dict)
    by_classifier: Mapping[str, ClassifierFigures] = field(default_factory=dict)
    by_class: Mapping[str, ByClass] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    operating_point: OperatingPoint | None = None
    detections: Mapping[str, Detection] = field(default_factory=dict)
    validation: Figures | None = None

    def for_the_result(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return the fields of `RunResult` that come from the test."""
        fields: dict[str, Any] = {"accuracy": None, "operating_point": self.operating_point}
        fields["calibrated"] = bool(self.calibrations)
        if shares := next((known.shares for known in self.calibrations.values()), None):
            fields["class_shares"] = dict(zip(classes, shares, strict=True))
        if test := self.figures:
            fields["per_encoder"] = self.by_classifier or None
            by_group = test.by_group.accuracy if test.by_group else None
            for name, share in (("accuracy", test.overall.accuracy), ("group_accuracy", by_group)):
                if share:
                    fields |= {name: share.value, f"{name}_interval": (share.low, share.high)}
            fields["balanced_accuracy"] = test.by_class and test.by_class.balanced_accuracy.value
            fields["baseline"] = test.by_class and test.by_class.baseline(classes)
            fields["local_only_accuracy"] = test.overall.alone and test.overall.alone.value
        return fields

    def with_the_sites_of(self, other: "Assessment") -> "Assessment":
        """Return it with the figures by site of an assessment that kept the sites apart."""
        figures = self.figures
        if figures and other.figures:
            figures = figures.model_copy(
                update={name: getattr(other.figures, name) for name in ("per_site", "validation")}
            )
        names = ("scored_on", "accuracies", "by_class", "detections")
        return replace(self, figures=figures, **{name: getattr(other, name) for name in names})

    def for_a_site(self, site: str, classes: Sequence[str]) -> dict[str, Any]:
        """Return the fields of `SiteResult` that come from the site's scores."""
        fields: dict[str, Any] = {"operating_point": self.detections.get(site)}
        fields["scored_on"] = self.scored_on.get(site)
        if self.figures and (test := self.figures.per_site.get(site)):
            fields["accuracy"] = test.accuracy.value
            fields["local_only_accuracy"] = test.alone and test.alone.value
        if own := self.by_class.get(site):
            rows = zip(classes, own.classes, strict=True)
            fields["by_class"] = {name: row for name, row in rows if row.images}
        return fields


def calibrate(scores: Scores, outliers: Container[str] = ()) -> dict[str, Calibration]:
    """Calibrate each classifier without the outliers, for the classes' shares at all the sites."""
    margins: dict[str, list[Integers]] = {}
    for name, site in scores.items():
        if site.margins is not None and name not in outliers:
            margins.setdefault(site.classifier, []).append(site.margins)
    return {
        key: found.assuming(class_sizes(chain(*margins.values())))
        for key, own in margins.items()
        if (found := fit_calibration(own))
    }


def assess(
    ask: Ask,
    classifiers: Mapping[str, str],
    calibrations: Mapping[str, Calibration],
    target: Target | None = None,
    outliers: Container[str] = (),
    thresholds: Mapping[str, float] | None = None,
) -> Assessment:
    """Test each classifier under its rule. `classifiers` has that of each site that is to be asked.

    With a `target`, first set the thresholds on the validation images, unless they are known.
    """
    rules = {key: Rule(calibration=calibrations.get(key)) for key in classifiers.values()}

    def ask_under_the_rules(sites: Iterable[str], **more: Any) -> Scores:
        return ask({site: TallyRequest(rule=rules[classifiers[site]], **more) for site in sites})

    scores = ask_under_the_rules(classifiers)
    if target is None:
        return replace(pool_scores(scores), calibrations=calibrations)
    validations: dict[str, list[Tally]] = {}
    for site, counts in _with_classes(scores, "validation", but=outliers).items():
        validations.setdefault(scores[site].classifier, []).append(counts)
    if thresholds is None:
        found = {key: _threshold(own, target, rules[key]) for key, own in validations.items()}
        thresholds = {key: value for key, value in found.items() if value is not None}
    for key, confidence in thresholds.items():
        threshold = Threshold(target.label, confidence)
        rules[key] = Rule(calibration=calibrations.get(key), threshold=threshold)
    pooled = {
        name: pool_histograms(tallies, target.label).ravel().tolist()
        for name, part in (("test_histograms", "test"), ("group_histograms", "group_test"))
        if (tallies := list(_with_classes(scores, part).values()))
    }
    scores = ask_under_the_rules(scores, positive=target.label, **pooled)
    assessment = replace(pool_scores(scores, target.label, thresholds), calibrations=calibrations)
    set_on = min((_groups_for(target, own) for own in validations.values()), default=0)
    return _with_rates(assessment, scores, target, outliers, set_on)


def assess_here(
    sites: Mapping[str, tuple[Predictions | None, Predictions | None]],
    calibration: Calibration | None,
    target: Target | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Assessment:
    """Assess the validation and the test predictions of sites that are all on this machine."""
    return assess(
        lambda requests: {name: SiteScores.of(*sites[name], r) for name, r in requests.items()},
        dict.fromkeys(sites, ""),
        {"": calibration} if calibration else {},
        target,
        thresholds=thresholds,
    )


def pool_scores(
    scores: Scores, positive: int | None = None, thresholds: Mapping[str, float] | None = None
) -> Assessment:
    """Pool the tallies. With a `positive` class, all classifiers' confidences are ranked as one."""
    thresholds = thresholds or {}
    tests = {
        name: SiteTest(site.test, site.classifier if positive is None else "")
        for name, site in scores.items()
        if site.test
    }
    validations = {name: SiteTest(s.validation) for name, s in scores.items() if s.validation}
    figures, validated = (pool_figures(part) if part else None for part in (tests, validations))
    if figures:
        figures.by_group = _by_group(scores)
        figures.validation = validated.per_site if validated else {}
    scored_on = _scored_on(scores)
    own_tallies: dict[str, Tally] = {n: getattr(scores[n], part) for n, part in scored_on.items()}
    members: dict[str, dict[str, SiteTest]] = {}
    for name, test in tests.items():
        members.setdefault(scores[name].classifier, {})[name] = test
    return Assessment(
        figures,
        scored_on=scored_on,
        accuracies={name: accuracy_of(own.overall) for name, own in own_tallies.items()},
        by_class={
            n: found for n, own in own_tallies.items() if (found := pool_by_class([SiteTest(own)]))
        },
        by_classifier={
            key: ClassifierFigures(sites=list(own), accuracy=pool_figures(own).overall.accuracy)
            for key, own in members.items()
            if len(members) > 1
        },
        thresholds=thresholds,
        # A site's placements are among all the test's images, so they say nothing of its own AUROC.
        detections={
            name: rates.model_copy(update={"threshold": thresholds.get(scores[name].classifier)})
            for name, own in own_tallies.items()
            if positive is not None
            and own.by_class
            and (rates := pool_detections([replace(own, placements=None)], positive))
        },
        validation=validated,
    )


def _by_group(scores: Scores) -> ByGroup | None:
    sites = [site for site in scores.values() if site.test]
    if all(site.mixed_groups is None for site in sites):
        return None
    weights = sample_weights([site.test for site in sites if site.test])
    mixed = round(weights @ [0 if s.mixed_groups is None else s.mixed_groups[0] for s in sites])
    tests = [SiteTest(site.group_test, site.classifier) for site in sites if site.group_test]
    if not tests:
        return ByGroup(groups=0, mixed=mixed)
    figures = pool_figures({str(number): test for number, test in enumerate(tests)})
    return ByGroup(
        groups=figures.overall.images,
        mixed=mixed,
        accuracy=figures.overall.accuracy,
        by_class=figures.by_class,
    )


def _scored_on(scores: Scores) -> dict[str, str]:
    """Return the split that has each site's own images. A test that sites share is nobody's."""
    tests = {name: site.test for name, site in scores.items() if site.test}
    weights = sample_weights(list(tests.values()))
    own_tests = {name for name, weight in zip(tests, weights, strict=True) if weight == 1}
    return {
        name: "test" if name in own_tests else "validation"
        for name, site in scores.items()
        if name in own_tests or site.validation
    }


def _with_rates(
    assessment: Assessment, scores: Scores, target: Target, outliers: Container[str], set_on: int
) -> Assessment:
    """Add the rates at which the positive class is found: over all, and by classifier."""

    def rates(tallies: Mapping[str, Tally]) -> Detection | None:
        return pool_detections(list(tallies.values()), target.label)

    thresholds = assessment.thresholds
    by_site = {site: thresholds.get(own.classifier) for site, own in scores.items()}
    test, validation = _with_classes(scores, "test"), _with_classes(scores, "validation", outliers)
    if assessment.figures and test:
        assessment.figures.curve = roc.curve(pool_histograms(list(test.values()), target.label))
    has_groups = assessment.figures and assessment.figures.by_group
    point = OperatingPoint(
        **dict(rates(test) or Detection())
        | {"threshold": next((by_site[site] for site in (*validation, *test)), None)},
        positive=target.name,
        target_specificity=target.specificity,
        target_sensitivity=target.sensitivity,
        set_on=set_on,
        validation=rates(validation),
        by_group=rates(_with_classes(scores, "group_test")) if has_groups else None,
        left_out=[site for site in scores if site not in test | validation],
    )
    for key, alone in assessment.by_classifier.items():
        own_rates = rates({site: test[site] for site in alone.sites if site in test})
        update = {"threshold": thresholds.get(key), "auroc_interval": None}
        alone.operating_point = own_rates and own_rates.model_copy(update=update)
    return replace(assessment, operating_point=point)


def _with_classes(scores: Scores, part: str, but: Container[str] = ()) -> dict[str, Tally]:
    """Return the tallies that tell classes apart: those at a threshold, if any is."""
    tallies: dict[str, Tally] = {
        name: tally
        for name, site in scores.items()
        if (tally := getattr(site, part)) and tally.by_class and name not in but
    }
    return {name: tally for name, tally in tallies.items() if tally.by_truth} or tallies


def _threshold(tallies: Sequence[Tally], target: Target, rule: Rule) -> float | None:
    if target.share is None:
        return rule.even_odds(target.label)
    return roc.choose_threshold(pool_histograms(tallies, target.label), target)


def _groups_for(target: Target, tallies: Sequence[Tally]) -> int:
    """Count the groups that have images of the kind that the target is about."""
    groups = sum(tally.by_class.groups for tally in tallies if tally.by_class)
    return int(np.sum(groups, where=target.is_about(np.arange(target.num_classes))))


# The arrays of a message. `review` uses these too.


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield nested arrays by dotted names, with counts in the smallest type that holds them."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        elif value is not None:
            dtype = np.min_scalar_type(value.max()) if value.dtype.kind == "i" else value.dtype
            yield prefix + name, value.astype(dtype)


def nest(arrays: Arrays) -> dict[str, Any]:
    """Undo `flatten`."""
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *parents, leaf = name.split(".")
        branch = reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
        branch[leaf] = array.astype(np.int64) if array.dtype.kind == "u" else array
    return tree


def with_counts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `nest` gave, with `Counts` in place of its branches."""
    return {name: Counts(**v) if isinstance(v, dict) else v for name, v in values.items()}
