"""The server's part in a `fedq` run."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from flwr.app import Message, MessageType, RecordDict

from fedsight.config import Settings, protocol
from fedsight.config.site_file import EncoderChoice
from fedsight.core.arrays import Arrays
from fedsight.core.errors import UntestedError
from fedsight.core.names import spelled_as
from fedsight.evaluation.figures import Figures
from fedsight.evaluation.review import Review, SiteReview
from fedsight.runs.fedq import (
    finding_cautions,
    private_files,
    require_known_sites,
    run_figures,
    saved_model,
    site_figures,
)
from fedsight.runs.formats import QuotientInfo
from fedsight.runs.summaries import SiteSummary
from fedsight.runs.writing import RunContents, RunWriter
from fedsight.runtime.flower_internals.messages import SynchronousGrid
from fedsight.server_app.participants import Participants, SiteSource
from fedsight.server_app.reply_validation import ReplyValidator
from fedsight.server_app.results import Uploads, build_result
from fedsight.server_app.scoring import Scoring
from fedsight.server_app.site_grid import THE_TEST, SiteGrid
from fedsight.strategies import QuotientOneShot

_SUMMARY = "the summary"

logger = logging.getLogger(__name__)


def run_fedq(
    site_source: SiteSource, settings: Settings, writer: RunWriter
) -> tuple[RunContents, Sequence[str]]:
    """Collect the summaries, deliver the model, and store both."""
    writer.checkpoint_for(None)
    participants = site_source.gather({})
    site_grid, classes = participants.site_grid, participants.classes
    keep = [spelled_as(name, site_grid.training_sites) for name in settings.keep_sites or ()]
    require_known_sites(keep, site_grid.training_sites, "keep")
    writer.begin(settings, site_source.data_id)

    logger.info("Each site embeds its images and sends one summary.")
    strategy = QuotientOneShot(readout=settings.readout, rank=settings.rank, keep_sites=keep)
    strategy.min_available_nodes = 0  # The quorum is not the strategy's to wait for.
    site_grid.wait_for_sites()
    grid = SummaryGrid(site_grid)
    model = strategy.start(grid).arrays
    uploads, findings = grid.uploads, strategy.findings
    for warning in findings.warnings(classes):
        logger.warning("Warning: %s", warning)
    site_grid.require_quorum(len(uploads) - len(findings.refused), _SUMMARY)

    summaries = [
        SiteSummary(
            name, site_grid.sites[name].encoder, protocol.unpack_contribution(reply.content)
        )
        for name, reply in uploads.items()
    ]
    absent = {name for name in site_grid.training_sites if name not in uploads}
    before_scoring = Uploads.so_far(site_grid)

    logger.info("The model goes out to the sites.")
    delivery = RecordDict({protocol.ARRAYS: model})
    validator, unasked = ReplyValidator(settings, len(classes)), {*absent, *findings.refused}
    have_own_tests = _have_own_tests(participants)

    def request(site: str) -> RecordDict:
        in_model = site not in findings.outliers
        asked = protocol.OwnHeadRequest(in_model=in_model, has_own_test=have_own_tests)
        return RecordDict({**delivery, protocol.CONFIG: asked.pack()})

    def check_reply(site: protocol.Introduction, content: RecordDict) -> None:
        records = protocol.without_own(content)
        if review := records.pop(protocol.REVIEW, None):
            validator.check_review(site, RecordDict({protocol.REVIEW: review}))
        validator.check_scores(site, records)

    replies = site_grid.ask_everyone(
        request, MessageType.EVALUATE, THE_TEST, check_reply, but=unasked
    )
    contents = {name: reply.content for name, reply in replies.items()}
    scoring = Scoring(participants, delivery, protocol.ARRAYS, contents)
    assessment = scoring.assess(settings, findings.outliers)
    has_test = any(
        site.test_images for name, site in site_grid.sites.items() if name not in unasked
    )
    if has_test and settings.readout != "none" and assessment.figures is None:
        raise UntestedError

    arrays = protocol.from_record(model)
    anchors = participants.anchors
    folders = [name for name in settings.encoders if Path(name).is_absolute()]
    info = QuotientInfo(
        classes=list(classes),
        image_size=settings.image_size,
        precision=settings.precision,
        encoders=[*(summary.encoder for summary in summaries), *folders],
        scales=participants.scales,
        whole_image=settings.whole_image,
        readout=settings.readout,
        anchors=[],
        calibrations=dict(assessment.calibrations),
        positive=settings.task_for(classes).positive,
        thresholds=dict(assessment.thresholds),
    )
    saved = saved_model(info, arrays, anchors, _encoders(participants, settings))
    reviews = _records(contents, protocol.REVIEW)
    members = Review.of(
        {name: SiteReview.from_arrays(own) for name, own in reviews.items()}
    ).members
    result = build_result(
        participants,
        settings,
        before_scoring,
        assessment,
        {
            name: site_figures(findings, name) | dict(members.get(name, {}))
            for name in site_grid.sites
        },
        absent,
        better_alone=_better_alone(assessment.figures),
        **run_figures(findings),
    )
    result.cautions = finding_cautions(findings, classes)
    own_heads, (images, tests) = _records(contents, protocol.OWN_HEAD), scoring.split()
    private = private_files(anchors, arrays, summaries)
    stored = RunContents(result, saved, assessment.figures, own_heads, images, tests, private)
    return stored, participants.warnings


class SummaryGrid(SynchronousGrid):
    """The grid of FedQ's round. It checks the summaries, and keeps them as `uploads`."""

    def __init__(self, site_grid: SiteGrid) -> None:
        self.uploads: dict[str, Message] = {}
        self._site_grid = site_grid

    def get_node_ids(self) -> list[int]:
        """Return the nodes of the training sites that are connected."""
        return self._site_grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Collect the summaries. The time limit is that of the settings."""
        if self.uploads:  # The run delivers the model itself, also to sites that only test.
            return []
        self.uploads = self._site_grid.ask_trainers(
            messages, _SUMMARY, lambda _, content: protocol.unpack_contribution(content)
        )
        return list(self.uploads.values())


def _encoders(participants: Participants, settings: Settings) -> list[EncoderChoice]:
    """Return the sites' encoders, but at partners only the run's: no site picks what is loaded."""
    if participants.federation:
        return [site.encoder for site in participants.federation.sites]
    in_use = {site.encoder for site in participants.site_grid.sites.values()}
    choices = (EncoderChoice(encoder=name) for name in settings.encoders)
    return [choice for choice in choices if choice.label in in_use]


def _have_own_tests(participants: Participants) -> bool:
    """Tell whether the training sites test on their own images, and not all on the same ones."""
    if participants.federation is None:  # Partners have no images in common.
        return True
    return len({tuple(site.test.paths) for site in participants.federation.sites if site.train}) > 1


def _records(contents: Mapping[str, RecordDict], name: str) -> dict[str, Arrays]:
    """Return one record of each reply that has it."""
    found = ((site, content.array_records.get(name)) for site, content in contents.items())
    return {site: protocol.from_record(record) for site, record in found if record}


def _better_alone(figures: Figures | None) -> list[str]:
    by_site = figures.per_site if figures else {}
    return [name for name, site in by_site.items() if site.gain and site.gain.value < 0]
