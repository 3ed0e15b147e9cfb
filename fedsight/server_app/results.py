"""The result and the run folder, which every method makes in the same way."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedsight.config import Device, protocol
from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.federation import Federation
from fedsight.evaluation.assessment import Assessment
from fedsight.models.spec import EncoderSpec
from fedsight.report.documents import write_documents
from fedsight.report.gallery import write_gallery
from fedsight.runs.formats import ModelInfo, RunResult, SavedModel, SiteResult, TrainedInfo
from fedsight.runs.split_list import TestLogits, list_images
from fedsight.runs.writing import RunContents, RunWriter
from fedsight.server_app.participants import Participants
from fedsight.server_app.review import Reviewed
from fedsight.server_app.scoring import Scored, Tested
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
    method: str,
    participants: Participants,
    before_scoring: Uploads,
    tested: Tested,
    reviewed: Reviewed,
    site_figures: Mapping[str, Mapping[str, Any]] | None = None,
    absent: Container[str] = (),
    **figures: Any,
) -> RunResult:
    """Join a method's own figures with those of the test, the reviews and the uploads."""
    site_grid, assessment = participants.site_grid, tested.assessment
    per_site = {
        name: SiteResult(
            **introduction.model_dump(include=set(SiteResult.model_fields)),
            largest_upload_bytes=before_scoring.largest[name],
            score_bytes=site_grid.total_upload[name] - before_scoring.total[name],
            total_upload_bytes=site_grid.total_upload[name],
            **assessment.for_a_site(name) | dict(reviewed.figures.members.get(name, {})),
            **(site_figures or {}).get(name, {}),
        )
        for name, introduction in site_grid.sites.items()
    }
    result = RunResult(
        method=method,
        classes=list(participants.classes),
        sites=[name for name in site_grid.training_sites if name not in absent],
        empty_sites=list(participants.empty_sites),
        holdout=participants.holdout,
        missed=site_grid.missed,
        skipped_images=participants.skipped_images,
        test_copies=participants.test_copies,
        bytes_per_site=max(before_scoring.largest.values()),
        per_site=per_site,
        **assessment.for_the_result(participants.classes),
        **figures,
    )
    if not result.findings:  # An AUROC does not depend on the rule.
        _restate_by_the_rule(result, assessment)
    return result


def write_run(
    writer: RunWriter,
    participants: Participants,
    result: RunResult,
    model: SavedModel,
    tested: Tested,
    reviewed: Reviewed,
    private: Mapping[str, bytes] | None = None,
) -> RunResult:
    """Store a run, and return its result with the cautions. Only a simulation knows its split."""
    plan = participants.federation
    contents = RunContents(
        result,
        model,
        figures=tested.assessment.figures,
        own_heads=reviewed.own_heads,
        images=list_images(plan.splits, plan.classes, plan.group_names) if plan else [],
        tests=_test_logits(plan, tested.scored) if plan else [],
        private=private or {},
    )
    result = writer.finish(contents, participants.warnings)
    write_documents(writer.folder)
    if plan:
        on_cpus = all(site.device == "cpu" for site in participants.site_grid.sites.values())
        encoders = {site.name: _as_at_the_site(site.encoder, model.info) for site in plan.sites}
        device: Device = "cpu" if on_cpus else "auto"
        write_gallery(writer.folder, contents.images, contents.tests, encoders, device)
    return result


def _as_at_the_site(choice: EncoderChoice, info: ModelInfo) -> EncoderSpec:
    """Describe an encoder as its site did, so that its features are found in the cache."""
    framing = info.image_size, info.whole_image, info.scales
    return EncoderSpec(choice, *framing, info.precision, info.frames, isinstance(info, TrainedInfo))


def _test_logits(federation: Federation, scored: Scored) -> list[TestLogits]:
    data = {site.name: site for site in federation.sites}
    return [
        TestLogits(
            list(map(str, data[site].test.paths)),
            protocol.read_test_logits(scored.replies[site], scored.model),
            scores.classifier,
            data[site].encoder.label,
        )
        for site, scores in scored.scores().items()
        if scores.has_test
    ]


def _restate_by_the_rule(result: RunResult, assessment: Assessment) -> None:
    """Replace the figures of the rounds and the reviews, which the stored rule did not make."""
    for name, site in result.per_site.items():
        if site.shared_accuracy is not None:
            site.shared_accuracy = assessment.accuracies.get(name)
    if (validation := assessment.validation) and result.validation_accuracy is not None:
        result.validation_accuracy = validation.overall.accuracy.value
        if validation.by_class and result.validation_balanced_accuracy is not None:
            result.validation_balanced_accuracy = validation.by_class.balanced_accuracy.value
