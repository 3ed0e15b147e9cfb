"""From the sites' scores to a model's calibration, its threshold and the figures of its test.

A site's first scores only `calibrate` the model. `assess` then asks for the counts under the rule
that results, and a second time if there is a threshold, which is set on the first counts.
Both methods and `fedsight evaluate` go this way. They differ only in how the sites are asked.
The parts of a task, such as its findings, are assessed side by side in the same messages.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any, TypeVar

from fedsight.evaluation import roc
from fedsight.evaluation.figures import (
    ByGroup,
    ClassifierFigures,
    Detection,
    Figures,
    OperatingPoint,
)
from fedsight.evaluation.rule import Calibration, Rule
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
    operating_points
        That of each of the task's parts, if it has thresholds.
    by_classifier
        The tests of the classifiers, if there are several.
    accuracies, by_site
        On each site's own images: the accuracy, and the fields of `SiteResult` by class.
    """

    figures: Figures | None
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    operating_points: Mapping[str, OperatingPoint] = field(default_factory=dict)
    validation: Figures | None = None
    by_classifier: Mapping[str, ClassifierFigures] = field(default_factory=dict)
    accuracies: Mapping[str, float] = field(default_factory=dict)
    by_site: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def operating_point(self) -> OperatingPoint | None:
        """That of the positive class, if there is one."""
        return self.operating_points.get("")

    @property
    def has_test(self) -> bool:
        """Whether any site scored test images."""
        return bool(self.figures) or any(p.images for p in self.operating_points.values())

    def rule(self, task: Task, classifier: str = "") -> Rule:
        """Return the rule that was found. Under FedQ, each encoder's classifier has its own."""
        return task.rule_of(
            {
                key: part.rule(self.calibrations.get(name), self.thresholds.get(name))
                for key, part in task.parts.items()
                for name in [key or classifier]
            }
        )

    def for_the_result(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return the fields of `RunResult` that come from the test."""
        fields: dict[str, Any] = {"accuracy": None, "operating_point": self.operating_point}
        fields["calibrated"] = bool(self.calibrations)
        if findings := {p.positive: p for key, p in self.operating_points.items() if key}:
            areas = [point.auroc for point in findings.values() if point.auroc is not None]
            prevalence = {
                classes[int(key)]: own.shares[1] for key, own in self.calibrations.items()
            }
            fields |= {"findings": findings, "class_shares": prevalence or None}
            fields["calibrated"] = len(prevalence) == len(findings)
            return fields | {"macro_auroc": fmean(areas) if areas else None}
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
    found: dict[str, Calibration | None] = {}
    for key, part in task.parts.items():
        own = _part(scores, key)
        counts = {s: o.margins for s, o in own.items() if o.margins is not None}
        members = _by_classifier(own, {s: c for s, c in counts.items() if s not in outliers})
        everyone = list(chain(*members.values()))
        found |= {name: part.fit_calibration(sent, everyone) for name, sent in members.items()}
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

    If the task has thresholds, first set them on the validation images, unless they are known.
    """

    def ask_under(known: Mapping[str, float], sites: Iterable[str], earlier: Scores) -> Scores:
        pooled = {key: _histograms(part, _part(earlier, key)) for key, part in task.parts.items()}

        def request(key: str, classifier: str) -> TallyRequest:
            rule = task.parts[key].rule(calibrations.get(classifier), known.get(classifier))
            return TallyRequest(rule=rule, **pooled[key])

        requests = {
            name: TallyRequest.of_parts({key: request(key, key or name) for key in task.parts})
            for name in set(classifiers.values())
        }
        return ask({site: requests[classifiers[site]] for site in sites})

    first = ask_under({}, classifiers, {})
    if not task.has_thresholds:
        return replace(pool_scores(task, first), calibrations=calibrations)

    validations = {
        key: _by_classifier(own := _part(first, key), _by_class(own, "validation", but=outliers))
        for key in task.parts
    }
    if thresholds is None:
        found = {
            name: part.fit_threshold(own, part.rule(calibrations.get(name)))
            for key, part in task.parts.items()
            for name, own in validations[key].items()
        }
        thresholds = {name: value for name, value in found.items() if value is not None}
    scores, points = ask_under(thresholds, first, first), {}
    for key, part in task.parts.items():
        point = points[key] = _operating_point(part, _part(scores, key), thresholds, outliers)
        point.set_on = min(map(part.groups_behind_threshold, validations[key].values()), default=0)
        if key:  # It has its threshold even if no site labels it here.
            for rates in filter(None, (point, point.by_group)):
                rates.threshold = thresholds.get(key)
    assessment = pool_scores(task, scores, thresholds)
    return replace(assessment, calibrations=calibrations, operating_points=points)


def assess_here(
    task: Task,
    sites: Mapping[str, tuple[Predictions | None, Predictions | None]],
    calibrations: Mapping[str, Calibration],
    thresholds: Mapping[str, float] | None = None,
) -> Assessment:
    """Assess the validation and the test predictions of sites that are all on this machine."""

    def ask(requests: Mapping[str, TallyRequest]) -> Scores:
        return {site: SiteScores.of(task, *sites[site], asked) for site, asked in requests.items()}

    return assess(task, ask, dict.fromkeys(sites, ""), calibrations, thresholds=thresholds)


def pool_scores(
    task: Task, scores: Scores, thresholds: Mapping[str, float] | None = None
) -> Assessment:
    """Pool the tallies. With a positive class, all classifiers' confidences are ranked as one."""
    thresholds = thresholds or {}
    if task.has_findings:
        by_site = {site: _own_findings(task, own, thresholds) for site, own in scores.items()}
        return Assessment(None, thresholds=thresholds, by_site=by_site)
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


def _own_findings(
    task: Task, scores: SiteScores, thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """Return the fields of `SiteResult` for the findings that a site has labelled."""
    split = "test" if scores.has_test else "validation"
    findings = {
        part.positive: _rates_of_a_part(part, [tally], thresholds.get(key))
        for key, part in task.parts.items()
        if (tally := getattr(scores.part(key), split)) and tally.by_class
    }
    return {"scored_on": split, "findings": findings} if findings else {}


def check_scores(task: Task, scores: SiteScores) -> None:
    """Raise an error unless figures for this task can be made from a site's scores."""
    for key, part in task.parts.items():
        own = scores.part(key)
        sizes = [len(found.shares) for found in calibrate(part, {"": own}).values()]
        for tally in (own.test, own.validation, own.by_group):
            if tally and tally.by_class:
                sizes.append(len(tally.by_class.groups))
        if set(sizes) - {len(part.classes)}:
            raise ValueError("its classes differ")
        pool_scores(part, {"": own})
        if part.positive:
            _operating_point(part, {"": own}, {}, outliers=())


def _part(scores: Scores, key: str) -> Scores:
    """Return the scores for one of `Task.parts`, but for sites that do not label that finding."""
    parts = {site: own.part(key) for site, own in scores.items()}
    return {
        s: o for s, o in parts.items() if not key or o.test or o.validation or o.margins is not None
    }


def _histograms(task: Task, scores: Scores) -> dict[str, Any]:
    """Return the fields of a `TallyRequest` that have the whole test's histograms."""
    return {
        name: task.histograms(tallies).ravel().tolist()
        for name, part in (("test_histograms", "test"), ("group_histograms", "group_test"))
        if (tallies := list(_by_class(scores, part).values()))
    }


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
