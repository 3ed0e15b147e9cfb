"""A run of `fedq`. `run_fedq` names its stages in order."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MessageType, RecordDict

from fedsight.algorithms.fedq.server import Findings
from fedsight.config import Settings, protocol
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import UntestedError
from fedsight.core.names import spelled_as
from fedsight.evaluation.assessment import Assessment
from fedsight.evaluation.task import Task
from fedsight.runs import fedq
from fedsight.runs.formats import QuotientInfo, RunResult, SavedModel
from fedsight.runs.summaries import SiteSummary
from fedsight.runs.writing import RunWriter
from fedsight.server_app.participants import Participants, SiteSource
from fedsight.server_app.reply_validation import check_scores
from fedsight.server_app.results import Uploads, build_result, write_run
from fedsight.server_app.review import read_reviews
from fedsight.server_app.rounds import TrainingNodes
from fedsight.server_app.scoring import Scored, calibrate, run_test
from fedsight.server_app.site_grid import THE_TEST, SiteGrid
from fedsight.server_app.subgroups import by_subgroup
from fedsight.server_app.sums import OpenSums
from fedsight.strategies import QuotientOneShot

_THE_SUMMARY = "the summary"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    """The model as the sites receive it, and what it was made from.

    `absent` are the training sites that sent no summary.
    """

    model: ArrayRecord
    summaries: list[SiteSummary]
    findings: Findings
    absent: set[str]

    @property
    def left_out(self) -> set[str]:
        """The sites that do not get the model, which may not fit their classes or anchors."""
        return {*self.absent, *self.findings.refused}


def run_fedq(site_source: SiteSource, settings: Settings, writer: RunWriter) -> RunResult:
    """Build a model from one summary of each site, test it, and store it."""
    writer.checkpoint_for(None)  # This refuses to resume a run of another method.

    # Check the sites.
    participants = site_source.gather({})
    sites, task = participants.site_grid, settings.task_for(participants.classes)
    keep = [spelled_as(name, sites.training_sites) for name in settings.keep_sites or ()]
    fedq.require_known_sites(keep, sites.training_sites, "keep")
    writer.begin(settings, site_source.data_id)

    # Fit the model.
    strategy = QuotientOneShot(readout=settings.readout, rank=settings.rank, keep_sites=keep)
    fitted = fit(sites, strategy, task.classes)
    uploads = Uploads.so_far(sites)

    # Deliver it. The sites' replies have the counts that calibrate it, and their own heads.
    scored = deliver(sites, task, fitted, _have_own_tests(participants))
    reviewed = read_reviews(scored.replies)

    # Calibrate it, and test it.
    calibrated = calibrate(sites, OpenSums(), task, scored, fitted.findings.outliers)
    tested = run_test(sites, OpenSums(), task, calibrated, fitted.findings.outliers)
    has_test = any(s.test_images for name, s in sites.sites.items() if name not in fitted.left_out)
    if has_test and settings.readout != "none" and tested.assessment.figures is None:
        raise UntestedError
    subgroups = by_subgroup(participants, OpenSums(), task, tested)

    # Write the run folder.
    model = _saved_model(settings, participants, task, fitted, tested.assessment)
    figures = _figures(participants, fitted, tested.assessment)
    figures["subgroups"] = subgroups
    result = build_result(settings.method, participants, uploads, tested, reviewed, **figures)
    sums = protocol.from_record(fitted.model)
    private = fedq.private_files(participants.anchors, sums, fitted.summaries)
    return write_run(writer, participants, result, model, tested, reviewed, private)


def fit(site_grid: SiteGrid, strategy: QuotientOneShot, classes: Sequence[str]) -> Fitted:
    """Collect the summaries, and have the strategy build the model from them."""
    logger.info("Each site embeds its images and sends one summary.")
    strategy.min_available_nodes = 0  # The quorum is not the strategy's to wait for.
    site_grid.wait_for_sites()
    messages = strategy.configure_train(1, ArrayRecord(), ConfigRecord(), TrainingNodes(site_grid))
    replies = site_grid.ask_trainers(
        messages, _THE_SUMMARY, lambda _, reply: protocol.unpack_contribution(reply)
    )
    model, _ = strategy.aggregate_train(1, replies.values())
    for warning in strategy.findings.warnings(classes):
        logger.warning("Warning: %s", warning)
    site_grid.require_quorum(len(replies) - len(strategy.findings.refused), _THE_SUMMARY)
    summaries = [
        SiteSummary(
            name, site_grid.sites[name].encoder, protocol.unpack_contribution(reply.content)
        )
        for name, reply in replies.items()
    ]
    return Fitted(model, summaries, strategy.findings, {*site_grid.training_sites} - {*replies})


def deliver(site_grid: SiteGrid, task: Task, fitted: Fitted, have_own_tests: bool) -> Scored:
    """Send the model out, also to the sites that only test, and return their first replies."""
    logger.info("The model goes out to the sites.")
    delivery = RecordDict({protocol.ARRAYS: fitted.model})

    def request(site: str) -> RecordDict:
        in_model = site not in fitted.findings.outliers
        asked = protocol.OwnHeadRequest(in_model=in_model, has_own_test=have_own_tests)
        return RecordDict({**delivery, protocol.CONFIG: asked.pack()})

    replies = site_grid.ask_everyone(
        request, MessageType.EVALUATE, THE_TEST, partial(check_scores, task=task), fitted.left_out
    )
    return Scored(delivery, protocol.ARRAYS, {s: reply.content for s, reply in replies.items()})


def _have_own_tests(participants: Participants) -> bool:
    """Tell whether the training sites test on their own images, and not all on the same ones."""
    if participants.federation is None:  # Partners have no images in common.
        return True
    return len({tuple(site.test.paths) for site in participants.federation.sites if site.train}) > 1


def _saved_model(
    settings: Settings,
    participants: Participants,
    task: Task,
    fitted: Fitted,
    assessment: Assessment,
) -> SavedModel:
    folders = [name for name in settings.encoders if Path(name).is_absolute()]
    info = QuotientInfo(
        classes=list(task.classes),
        image_size=settings.image_size,
        precision=settings.precision,
        encoders=[*(summary.encoder for summary in fitted.summaries), *folders],
        scales=participants.scales,
        frames=settings.frames,
        whole_image=settings.whole_image,
        readout=settings.readout,
        anchors=[],
        calibrations=dict(assessment.calibrations),
        positive=task.positive,
        thresholds=dict(assessment.thresholds),
    )
    choices = _encoders(participants, settings.encoders)
    return fedq.saved_model(info, protocol.from_record(fitted.model), participants.anchors, choices)


def _encoders(participants: Participants, of_the_run: Collection[str]) -> list[EncoderChoice]:
    """Return the sites' encoders, but at partners only the run's: no site picks what is loaded."""
    if participants.federation:
        return [site.encoder for site in participants.federation.sites]
    in_use = {site.encoder for site in participants.site_grid.sites.values()}
    choices = (EncoderChoice(encoder=name) for name in of_the_run)
    return [choice for choice in choices if choice.label in in_use]


def _figures(participants: Participants, fitted: Fitted, assessment: Assessment) -> dict[str, Any]:
    """Return the fields of `RunResult` that only FedQ has."""
    findings, sites = fitted.findings, participants.site_grid.sites
    by_site = assessment.figures.per_site if assessment.figures else {}
    return {
        "secure_aggregation": False,
        "site_figures": {name: fedq.site_figures(findings, name) for name in sites},
        "absent": fitted.absent,
        "better_alone": [name for name, own in by_site.items() if own.gain and own.gain.value < 0],
        "cautions": fedq.finding_cautions(findings, participants.classes),
        **fedq.run_figures(findings),
    }
