"""The end of a `ga` or `plain` run: the test, the sites' reviews, the stored model and the result.

In a review, a site fits a head of its own and compares it with the shared one and with training
alone. The reviews also give the forecast for a new site.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from fedsight import protocol
from fedsight.arrays import Arrays
from fedsight.artifacts.formats import RunResult, TrainedCard
from fedsight.artifacts.writing import RunWriter
from fedsight.bases.discriminant import ArrivedSums
from fedsight.config import Settings
from fedsight.discriminant import Pool, SiteSums, to_arrays
from fedsight.errors import DivergenceError, UntestedError
from fedsight.evaluation.review import Review, SiteReview
from fedsight.evaluation.site_scores import record_name
from fedsight.models.spec import ClassifierSpec
from fedsight.protocol import LAST, OTHER, CandidateReport, ScoreRequest
from fedsight.server_app.participants import Participants
from fedsight.server_app.reply_validation import ReplyValidator
from fedsight.server_app.results import Uploads, build_result
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.scoring import Scoring
from fedsight.server_app.secure_aggregation import SecureMean
from fedsight.server_app.selection import Candidate, pool_finite
from fedsight.server_app.site_grid import THE_TEST, THE_THRESHOLD, Receiver, ReplyCheck, SiteGrid
from fedsight.site_file import OWN_MODEL, EncoderChoice

_THE_SUMS, _THE_REVIEW = "the sums", "the comparison with staying alone"
# Each is sent a d × d matrix of its own, and more would tell little more.
_MOST_FORECAST_SITES = 20


@dataclass(frozen=True)
class SelectedModel:
    """The model that is kept, and each site's report on it and whole reply.

    `name` is what the messages call the model.
    """

    kept: Candidate
    reports: dict[str, CandidateReport]
    name: str
    replies: dict[str, RecordDict]

    @property
    def accuracy(self) -> float | None:
        """On all the sites' test images, if they have any."""
        images = sum(report.test_images for report in self.reports.values())
        correct = sum(report.test_correct for report in self.reports.values())
        return correct / images if images else None


@dataclass(frozen=True)
class ReviewOutcome:
    """The figures, the federation's class statistics, and the own heads of simulated sites."""

    figures: Review
    statistics: Arrays
    own_heads: dict[str, Arrays]


def conclude(
    participants: Participants, writer: RunWriter, rounds: Rounds, fingerprint: str
) -> RunResult:
    """Store the kept model, and return the result. `fingerprint` is the pretrained encoder's."""
    site_grid, settings = rounds.site_grid, rounds.settings
    frozen_sums = gather_frozen_sums(rounds)
    before_scoring = Uploads.so_far(site_grid)
    selected = select_and_test(rounds, in_detail=True)
    request = _score_request({selected.name: selected.kept.arrays}, in_detail=True)
    scoring = Scoring(participants, request, selected.name, selected.replies)
    assessment = scoring.assess(settings)
    if assessment.figures is None:
        raise UntestedError
    reviewed = review(rounds, selected.kept.arrays, frozen_sums, bool(participants.holdout))
    found = reviewed.figures if reviewed else Review.of({})
    choice = EncoderChoice.of(settings)
    card = TrainedCard(
        classes=list(participants.classes),
        image_size=choice.image_size or settings.image_size,
        encoder=choice.encoder or OWN_MODEL,
        precision=settings.precision,
        fingerprint=fingerprint,
        classifier=ClassifierSpec.of(settings).on(choice),
        calibration=assessment.calibrations.get(""),
        # It was found on the frozen encoder's features, and fits no others.
        adapted_calibration=found.adapted_calibration if settings.frozen else None,
        familiar_distance=found.familiar_distance,
        positive=assessment.operating_point and assessment.operating_point.positive,
        threshold=assessment.thresholds.get(""),
    )
    writer.record_model(card, protocol.from_record(selected.kept.arrays))
    scoring.record(assessment, writer)
    if reviewed:
        writer.record_statistics(reviewed.statistics)
        if reviewed.own_heads:
            writer.record_own_heads(reviewed.own_heads)

    is_partitioned = bool(participants.federation and participants.federation.partitioned)
    sites, records = site_grid.training_sites, rounds.history.records
    return build_result(
        participants,
        settings,
        before_scoring,
        assessment,
        {name: dict(member) for name, member in found.members.items()},
        forecast=found.forecast and found.forecast.model_copy(update={"dealt": is_partitioned}),
        adapted_accuracy=found.adapted and found.adapted.value,
        adapted_accuracy_interval=found.adapted and (found.adapted.low, found.adapted.high),
        kept_round=selected.kept.round,
        averaged_rounds=settings.average_rounds,
        validation_accuracy=selected.kept.validation.accuracy,
        validation_balanced_accuracy=selected.kept.validation.balanced_accuracy,
        weights=_over_rounds(sites, [record.weights for record in records]),
        gaps=_over_rounds(sites, [r.gaps or {} for r in records]) if records[-1].gaps else None,
    )


def select_and_test(rounds: Rounds, in_detail: bool = False) -> SelectedModel:
    """Validate the last model, choose the one to keep, and test it, all in one exchange."""
    site_grid, history = rounds.site_grid, rounds.history
    mean = history.mean_model()
    candidates = {LAST: history.latest.arrays}
    # Which is kept is not known until the last is validated, so its rival is scored too.
    if other := mean or (history.best and history.best.arrays):
        candidates[OTHER] = other
    request = _score_request(candidates, in_detail)
    validator = ReplyValidator.of(rounds.settings, history.latest.arrays)
    check_reply = partial(validator.check_candidates, names=candidates)
    answers = site_grid.ask_everyone(request, MessageType.EVALUATE, THE_TEST, check_reply)
    replies = {site: reply.content for site, reply in answers.items()}
    reports = {
        name: {site: CandidateReport.unpack(reply[name]) for site, reply in replies.items()}
        for name in candidates
    }
    last = history.latest.number
    kept = history.validate_latest(pool_finite(reports[LAST], last))
    if mean:
        kept = Candidate(last, mean, pool_finite(reports[OTHER], last))
    name = LAST if kept.round == last and not mean else OTHER
    # A site sends no scores for a model whose logits are not finite there.
    faults = {
        site: DivergenceError(f'The model of round {kept.round} gives NaN at site "{site}"')
        for site, reply in replies.items()
        if in_detail and record_name(name) not in reply
    }
    site_grid.leave_out(faults, THE_TEST)
    replies = {site: reply for site, reply in replies.items() if site not in faults}
    return SelectedModel(kept, {site: reports[name][site] for site in replies}, name, replies)


def _score_request(models: Mapping[str, ArrayRecord], in_detail: bool) -> RecordDict:
    return RecordDict({**models, protocol.CONFIG: ScoreRequest(in_detail=in_detail).pack()})


def gather_frozen_sums(rounds: Rounds) -> dict[str, SiteSums]:
    """Return the sites' sums on the pretrained encoder, asking only if the rounds brought none."""
    if rounds.settings.secure_aggregation:
        return {}
    validator = ReplyValidator.of(rounds.settings, rounds.history.latest.arrays)
    return rounds.sums or _ask_for_sums(rounds.site_grid, validator)


def _ask_for_sums(
    site_grid: SiteGrid, validator: ReplyValidator, model: ArrayRecord | None = None
) -> dict[str, SiteSums]:
    """Ask the sites that may send them for their sums: in a model, or on the frozen encoder."""
    arrived = ArrivedSums()
    replies = _have_sums_made(site_grid, validator.check_sums, model, arrived.take)
    return {name: arrived[name] for name in replies}


def _have_sums_made(
    site_grid: SiteGrid,
    check_reply: ReplyCheck,
    model: ArrayRecord | None,
    receive: Receiver | None = None,
) -> dict[str, Message]:
    unasked = [
        name for name, site in site_grid.sites.items() if not (site.trains and site.sends_sums)
    ]
    request = RecordDict({protocol.ARRAYS: model} if model else {})
    but = [*unasked, *_just_failed(site_grid)]
    return site_grid.ask_everyone(request, protocol.ASK_SUMS, _THE_SUMS, check_reply, but, receive)


def _statistics(rounds: Rounds, model: ArrayRecord, frozen: Pool | None) -> Arrays | None:
    """Return the federation's classes in the inputs of the model's head, if sites give sums."""
    site_grid, settings = rounds.site_grid, rounds.settings
    if not settings.secure_aggregation:
        final = frozen
        if not settings.frozen:
            sums = _ask_for_sums(site_grid, ReplyValidator.of(settings, model), model)
            final = _pooled(sums, settings)
        return to_arrays(final.classes()) if final else None
    if rounds.secure and rounds.secure.statistics:
        return rounds.secure.statistics
    if not all(site_grid.sites[name].sends_sums for name in site_grid.training_sites):
        return None  # A sum over fewer sites might be too few for the limits of one.
    sites = _have_sums_made(site_grid, lambda *_: None, None if settings.frozen else model)
    weights = {s: 1 if settings.uses_ga else site_grid.sites[s].train_images or 0 for s in sites}
    mean = SecureMean(site_grid, settings.quorum, _THE_SUMS, weights)
    return to_arrays(mean.pool(*model["head.weight"].shape)[0])


def review(
    rounds: Rounds, model: ArrayRecord, frozen: Mapping[str, SiteSums], has_holdout: bool
) -> ReviewOutcome | None:
    """Collect the sites' reviews, for which each gets the class statistics with and without it.

    `frozen` are the sums on the pretrained encoder, from which the forecast is made.
    """
    site_grid, settings = rounds.site_grid, rounds.settings
    validator = ReplyValidator.of(settings, model)
    pooled = _pooled(frozen, settings)
    if not (statistics := _statistics(rounds, model, pooled)):
        return None
    common = {protocol.ARRAYS: model, protocol.STATISTICS: protocol.to_record(statistics)}
    by_size = sorted(
        site_grid.training_sites, key=lambda name: -(site_grid.sites[name].train_images or 0)
    )

    def request(site: str) -> RecordDict:
        content = RecordDict(dict(common))
        if pooled and site in by_size[:_MOST_FORECAST_SITES] and frozen.keys() - {site}:
            others = (
                pooled.without(list(frozen).index(site)) if site in frozen else pooled.classes()
            )
            content[protocol.FORECAST] = protocol.to_record(to_arrays(others))
        return content

    unasked = [name for name, site in site_grid.sites.items() if not (site.trains or has_holdout)]
    replies = site_grid.ask_everyone(
        request,
        protocol.ASK_REVIEW,
        _THE_REVIEW,
        validator.check_review,
        [*unasked, *_just_failed(site_grid)],
    )

    def records(name: str) -> dict[str, Arrays]:
        found = ((site, reply.content.array_records.get(name)) for site, reply in replies.items())
        return {site: protocol.from_record(record) for site, record in found if record is not None}

    parts = {site: SiteReview.from_arrays(own) for site, own in records(protocol.REVIEW).items()}
    figures = Review.of(parts, stand_in=not settings.closed_form)
    return ReviewOutcome(figures, statistics, records(protocol.OWN_HEAD))


def _pooled(sums: Mapping[str, SiteSums], settings: Settings) -> Pool | None:
    """Weight the sites as the method's first round does."""
    weights = [1 if settings.uses_ga else float(site.counts.sum()) for site in sums.values()]
    return Pool(list(sums.values()), weights) if sums else None


def _just_failed(site_grid: SiteGrid) -> list[str]:
    """Return the sites that have just failed, and would only keep the run waiting again."""
    stages = {THE_TEST, THE_THRESHOLD, _THE_SUMS}
    return [name for name, missed in site_grid.missed.items() if stages & set(missed)]


def _over_rounds(
    sites: Sequence[str], by_round: Sequence[Mapping[str, float]]
) -> dict[str, list[float | None]]:
    return {name: [values.get(name) for values in by_round] for name in sites}
