"""The part of result.json that every method shares."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedsight.config import Settings
from fedsight.evaluation.assessment import Assessment
from fedsight.runs.formats import RunResult, SiteResult
from fedsight.server_app.participants import Participants
from fedsight.server_app.site_grid import SiteGrid


@dataclass(frozen=True)
class Uploads:
    """Each site's largest message, and the sum of them all, in bytes."""

    largest: dict[str, int]
    total: dict[str, int]

    @classmethod
    def so_far(cls, site_grid: SiteGrid) -> Self:
        """Take these before the sites score, so that a method's bytes are not the report's."""
        return cls(dict(site_grid.largest_upload), dict(site_grid.total_upload))


def build_result(
    participants: Participants,
    settings: Settings,
    before_scoring: Uploads,
    assessment: Assessment,
    site_figures: Mapping[str, Mapping[str, Any]],
    absent: Container[str] = (),
    **figures: Any,
) -> RunResult:
    """Join a method's own figures with those of the test and the uploads."""
    site_grid = participants.site_grid
    per_site = {
        name: SiteResult(
            **introduction.model_dump(include=set(SiteResult.model_fields)),
            largest_upload_bytes=before_scoring.largest[name],
            score_bytes=site_grid.total_upload[name] - before_scoring.total[name],
            total_upload_bytes=site_grid.total_upload[name],
            **assessment.for_a_site(name) | dict(site_figures.get(name, {})),
        )
        for name, introduction in site_grid.sites.items()
    }
    result = RunResult(
        method=settings.method,
        classes=list(participants.classes),
        sites=[name for name in site_grid.training_sites if name not in absent],
        empty_sites=list(participants.empty_sites),
        holdout=participants.holdout,
        secure_aggregation=settings.secure_aggregation,
        missed=site_grid.missed,
        skipped_images=participants.skipped_images,
        test_copies=participants.test_copies,
        bytes_per_site=max(before_scoring.largest.values()),
        per_site=per_site,
        **assessment.for_the_result(participants.classes),
        **figures,
    )
    _restate_by_the_rule(result, assessment)
    return result


def _restate_by_the_rule(result: RunResult, assessment: Assessment) -> None:
    """Replace the figures of the rounds and the reviews, which the stored rule did not make."""
    for name, site in result.per_site.items():
        if site.shared_accuracy is not None:
            site.shared_accuracy = assessment.accuracies.get(name)
    if (validation := assessment.validation) and result.validation_accuracy is not None:
        result.validation_accuracy = validation.overall.accuracy.value
        if validation.by_class and result.validation_balanced_accuracy is not None:
            result.validation_balanced_accuracy = validation.by_class.balanced_accuracy.value
