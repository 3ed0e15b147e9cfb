"""The part of result.json that every method shares."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedsight.artifacts.formats import RunResult, SiteResult
from fedsight.config import Settings
from fedsight.evaluation.figures import Accuracy
from fedsight.evaluation.site_scores import Assessment
from fedsight.report.cautions import about_the_data, with_cautions
from fedsight.report.run import Run
from fedsight.server_app.cohort import Cohort
from fedsight.server_app.roster import Roster


@dataclass(frozen=True)
class Uploads:
    """Each site's largest message, and the sum of them all, in bytes."""

    largest: dict[str, int]
    total: dict[str, int]

    @classmethod
    def so_far(cls, roster: Roster) -> Self:
        """Take these before the sites score, so that a method's bytes are not the report's."""
        return cls(dict(roster.largest_upload), dict(roster.total_upload))


def build_result(
    cohort: Cohort,
    settings: Settings,
    before_scoring: Uploads,
    assessment: Assessment,
    site_figures: Mapping[str, Mapping[str, Any]],
    absent: Container[str] = (),
    **figures: Any,
) -> RunResult:
    """Join a method's own figures, for the run and by site, with the test's and the roster's."""
    roster, test = cohort.roster, assessment.figures
    per_site = {
        name: SiteResult(
            **introduction.model_dump(include=set(SiteResult.model_fields)),
            largest_upload_bytes=before_scoring.largest[name],
            score_bytes=roster.total_upload[name] - before_scoring.total[name],
            total_upload_bytes=roster.total_upload[name],
            **_accuracies(test.per_site.get(name) if test else None),
            **site_figures.get(name, {}),
        )
        for name, introduction in roster.sites.items()
    }
    if test:
        figures["accuracy_interval"] = test.overall.accuracy.low, test.overall.accuracy.high
        figures["balanced_accuracy"] = test.by_class and test.by_class.balanced_accuracy.value
    result = RunResult(
        method=settings.method,
        classes=list(cohort.classes),
        sites=[name for name in roster.training_sites if name not in absent],
        empty_sites=list(cohort.empty_sites),
        holdout=cohort.holdout,
        missed=roster.missed,
        skipped_images=cohort.skipped_images,
        test_copies=cohort.test_copies,
        calibrated=bool(assessment.temperatures),
        bytes_per_site=max(before_scoring.largest.values()),
        per_site=per_site,
        **_accuracies(test.overall if test else None),
        **figures,
    )
    of_the_data = about_the_data(cohort.warnings, settings)
    return with_cautions(Run(result, settings.resolved(), test), of_the_data)


def _accuracies(test: Accuracy | None) -> dict[str, Any]:
    return {
        "accuracy": test.accuracy.value if test else None,
        "local_only_accuracy": test.alone.value if test and test.alone else None,
    }
