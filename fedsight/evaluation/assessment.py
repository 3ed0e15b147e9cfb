"""From the sites' scores to a model's calibration, its threshold and the figures of its test.

A site's first scores only `calibrate` the model. `assess` then asks for the counts under the rule
that results, and a second time if there is a threshold, which is set on the first counts.
Both methods and `fedsight evaluate` go this way. They differ only in how the sites are asked.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

from fedsight.evaluation import roc
from fedsight.evaluation.figures import (
    ByGroup,
    ClassifierFigures,
    Detection,
    Figures,
    OperatingPoint,
)
from fedsight.evaluation.rule import Calibration
from fedsight.evaluation.site_scores import Scores, SiteScores, TallyRequest
from fedsight.evaluation.tally import (
    Predictions,
    Tally,
    pool_accuracy,
    pool_by_class,
    pool_figures,
    sample_weights,
)
from fedsight.evaluation.task import Task

Ask = Callable[[Mapping[str, TallyRequest]], Scores]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Assessment:
    """What the sites' scores show.

    Attributes
    ----------
    figures, validation
        Those of the test and of the validation images, if there were any.
    calibrations, thresholds
        Those that were found, by classifier.
    by_classifier
        The tests of the classifiers, if there are several.
    accuracies, by_site
        On each site's own images: the accuracy, and the fields of `SiteResult` by class.
    """

    figures: Figures | None
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    operating_point: OperatingPoint | None = None
    validation: Figures | None = None
    by_classifier: Mapping[str, ClassifierFigures] = field(default_factory=dict)
    accuracies: Mapping[str, float] = field(default_factory=dict)
    by_site: Mapping[str, dict[str, Any]] = field(default_factory=dict)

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
                    fields |= {name: share.value, f"{name}_interval": share.interval}
            fields["balanced_accuracy"] = test.by_class and test.by_class.balanced_accuracy.value
            fields["baseline"] = test.by_class and test.by_class.baseline(classes)
            fields["alone_accuracy"] = test.overall.alone and test.overall.alone.value
        return fields

    def for_a_site(self, site: str) -> dict[str, Any]:
        """Return the fields of `SiteResult` that come from the site's scores."""
        fields = dict(self.by_site.get(site, {}))
        if self.figures and (test := self.figures.per_site.get(site)):
            fields["accuracy"] = test.accuracy.value
            if test.alone:
                fields["alone_accuracy"] = test.alone.value
        return fields

    def with_the_sites_of(self, other: "Assessment") -> "Assessment":
        """Return it with the figures by site of an assessment that kept the sites apart."""
        figures = self.figures
        if figures and other.figures:
            by_site = {"per_site": other.figures.per_site, "validation": other.figures.validation}
            figures = figures.model_copy(update=by_site)
        return replace(self, figures=figures, accuracies=other.accuracies, by_site=other.by_site)


def calibrate(task: Task, scores: Scores, outliers: Container[str] = ()) -> dict[str, Calibration]:
    """Calibrate each classifier without the outliers, for the classes' shares at all the sites."""
    counts = {s: own.margins for s, own in scores.items() if own.margins is not None}
    members = _by_classifier(scores, {s: own for s, own in counts.items() if s not in outliers})
    everyone = list(chain(*members.values()))
    found = {key: task.fit_calibration(own, everyone) for key, own in members.items()}
    return {key: calibration for key, calibration in found.items() if calibration}


def assess(
    task: Task,
    ask: Ask,
    classifiers: Mapping[str, str],
    calibrations: Mapping[str, Calibration],
    outliers: Container[str] = (),
    thresholds: Mapping[str, float] | None = None,
) -> Assessment:
    """Test each classifier under its rule. `classifiers` has that of each site that is to be asked.

    With a positive class, first set the thresholds on the validation images, unless they are known.
    """

    def ask_under(known: Mapping[str, float], sites: Iterable[str], **pooled: Any) -> Scores:
        rules = {k: task.rule(calibrations.get(k), known.get(k)) for k in classifiers.values()}
        return ask({site: TallyRequest(rule=rules[classifiers[site]], **pooled) for site in sites})

    scores = ask_under({}, classifiers)
    if task.positive is None:
        return replace(pool_scores(task, scores), calibrations=calibrations)

    validations = _by_classifier(scores, _by_class(scores, "validation", but=outliers))
    if thresholds is None:
        found = {
            key: task.fit_threshold(own, task.rule(calibrations.get(key)))
            for key, own in validations.items()
        }
        thresholds = {key: value for key, value in found.items() if value is not None}
    pooled = {
        name: task.histograms(tallies).ravel().tolist()
        for name, part in (("test_histograms", "test"), ("group_histograms", "group_test"))
        if (tallies := list(_by_class(scores, part).values()))
    }
    scores = ask_under(thresholds, scores, **pooled)
    point = _operating_point(task, scores, thresholds, outliers)
    point.set_on = min(map(task.groups_behind_threshold, validations.values()), default=0)
    assessment = pool_scores(task, scores, thresholds)
    return replace(assessment, calibrations=calibrations, operating_point=point)


def assess_here(
    task: Task,
    sites: Mapping[str, tuple[Predictions | None, Predictions | None]],
    calibration: Calibration | None,
    thresholds: Mapping[str, float] | None = None,
) -> Assessment:
    """Assess the validation and the test predictions of sites that are all on this machine."""

    def ask(requests: Mapping[str, TallyRequest]) -> Scores:
        return {site: SiteScores.of(task, *sites[site], asked) for site, asked in requests.items()}

    calibrations = {"": calibration} if calibration else {}
    return assess(task, ask, dict.fromkeys(sites, ""), calibrations, thresholds=thresholds)


def pool_scores(
    task: Task, scores: Scores, thresholds: Mapping[str, float] | None = None
) -> Assessment:
    """Pool the tallies. With a positive class, all classifiers' confidences are ranked as one."""
    thresholds = thresholds or {}
    tests = {name: site.test for name, site in scores.items() if site.test}
    validations = {name: site.validation for name, site in scores.items() if site.validation}
    classifiers = {name: site.classifier for name, site in scores.items()}
    figures = pool_figures(tests, None if task.positive else classifiers) if tests else None
    validated = pool_figures(validations) if validations else None
    if figures:
        figures.by_group = _by_group(scores, classifiers)
        figures.validation = validated.per_site if validated else {}
        if task.positive and (by_class := list(_by_class(scores, "test").values())):
            figures.curve = roc.curve(task.histograms(by_class))

    # A test that sites share is nobody's own.
    weights = dict(zip(tests, sample_weights(list(tests.values())), strict=True))
    own = {name: (tally, "validation") for name, tally in validations.items()}
    own |= {name: (tally, "test") for name, tally in tests.items() if weights[name] == 1}
    return Assessment(
        figures,
        thresholds=thresholds,
        validation=validated,
        by_classifier=_test_each_classifier(task, scores, thresholds),
        accuracies={name: tally.overall.share().value for name, (tally, _) in own.items()},
        by_site={
            name: {"scored_on": split}
            | _own_figures(task, tally, thresholds.get(classifiers[name]))
            for name, (tally, split) in own.items()
        },
    )


def _own_figures(task: Task, tally: Tally, threshold: float | None) -> dict[str, Any]:
    """Return the fields of `SiteResult` that tell a site's classes apart."""
    if not (by_class := pool_by_class({"": tally})):
        return {}
    rows = zip(task.classes, by_class.classes, strict=True)
    fields: dict[str, Any] = {"by_class": {name: row for name, row in rows if row.images}}
    return fields | {"operating_point": _rates_of_a_part(task, [tally], threshold)}


def check_scores(task: Task, scores: SiteScores) -> None:
    """Raise an error unless figures for this task can be made from a site's scores."""
    sizes = [len(found.shares) for found in calibrate(task, {"": scores}).values()]
    for tally in (scores.test, scores.validation, scores.by_group):
        if tally and tally.by_class:
            sizes.append(len(tally.by_class.groups))
    if set(sizes) - {len(task.classes)}:
        raise ValueError("its classes differ")
    pool_scores(task, {"": scores})
    if task.positive:
        _operating_point(task, {"": scores}, {}, outliers=())


def _operating_point(
    task: Task, scores: Scores, thresholds: Mapping[str, float], outliers: Container[str]
) -> OperatingPoint:
    assert task.positive is not None
    test, validation = _by_class(scores, "test"), _by_class(scores, "validation", but=outliers)
    has_groups = any(site.mixed_groups is not None for site in scores.values())
    by_group = _by_class(scores, "group_test") if has_groups else {}
    rates = task.detection(list(test.values())) or Detection()
    if sites := [*validation, *test]:
        rates.threshold = thresholds.get(scores[sites[0]].classifier)
    return OperatingPoint(
        **dict(rates),
        positive=task.positive,
        target_specificity=task.specificity,
        target_sensitivity=task.sensitivity,
        validation=task.detection(list(validation.values())),
        by_group=task.detection(list(by_group.values())),
        left_out=[site for site in scores if site not in sites],
    )


def _test_each_classifier(
    task: Task, scores: Scores, thresholds: Mapping[str, float]
) -> dict[str, ClassifierFigures]:
    tests = {name: site.test for name, site in scores.items() if site.test}
    members, by_class = _by_classifier(scores, {s: s for s in tests}), _by_class(scores, "test")
    return {
        key: ClassifierFigures(
            sites=sites,
            accuracy=pool_accuracy([tests[site] for site in sites]).accuracy,
            operating_point=_rates_of_a_part(
                task, [by_class[site] for site in sites if site in by_class], thresholds.get(key)
            ),
        )
        for key, sites in members.items()
        if len(members) > 1
    }


def _rates_of_a_part(task: Task, tallies: list[Tally], threshold: float | None) -> Detection | None:
    if task.positive is None:
        return None
    # The placements are among all the test's images, so they say nothing of a part's AUROC.
    rates = task.detection([replace(tally, placements=None) for tally in tallies])
    return rates and rates.model_copy(update={"threshold": threshold})


def _by_group(scores: Scores, classifiers: Mapping[str, str]) -> ByGroup | None:
    sites = [site for site in scores.values() if site.test]
    if all(site.mixed_groups is None for site in sites):
        return None
    weights = sample_weights([site.test for site in sites if site.test])
    mixed = round(weights @ [0 if s.mixed_groups is None else s.mixed_groups[0] for s in sites])
    if not (tests := {name: site.group_test for name, site in scores.items() if site.group_test}):
        return ByGroup(groups=0, mixed=mixed)
    overall, by_class = pool_accuracy(list(tests.values())), pool_by_class(tests, classifiers)
    return ByGroup(groups=overall.images, mixed=mixed, accuracy=overall.accuracy, by_class=by_class)


def _by_class(scores: Scores, part: str, but: Container[str] = ()) -> dict[str, Tally]:
    """Return the tallies that tell classes apart: those at a threshold, if any is."""
    tallies: dict[str, Tally] = {
        name: tally
        for name, site in scores.items()
        if (tally := getattr(site, part)) and tally.by_class and name not in but
    }
    return {name: tally for name, tally in tallies.items() if tally.by_truth} or tallies


def _by_classifier(scores: Scores, by_site: Mapping[str, _Value]) -> dict[str, list[_Value]]:
    members: dict[str, list[_Value]] = {}
    for site, value in by_site.items():
        members.setdefault(scores[site].classifier, []).append(value)
    return members
