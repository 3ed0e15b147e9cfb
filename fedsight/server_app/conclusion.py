"""The end of a `ga` or `plain` run: the test, the sites' reviews, the stored model and the result.

In a review, a site fits a head of its own and compares it with the shared one and with training
alone. The reviews also give the forecast for a new site.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import Typical
from fedsight.algorithms.discriminant import SiteSums
from fedsight.client_app.specs import classifier_spec
from fedsight.config import protocol
from fedsight.config.protocol import LAST, OTHER, CandidateReport, ForecastRequest, ScoreRequest
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.arrays import Arrays
from fedsight.core.errors import DivergenceError, RunError, UntestedError
from fedsight.evaluation.review import Review, SiteReview
from fedsight.evaluation.site_scores import record_name
from fedsight.models.encoder import Encoder
from fedsight.runs.formats import SavedModel, TrainedInfo
from fedsight.runs.writing import RunContents
from fedsight.server_app.participants import Participants
from fedsight.server_app.reply_validation import ReplyValidator
from fedsight.server_app.results import Uploads, build_result
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.scoring import Scoring
from fedsight.server_app.secure_aggregation import SecureMean
from fedsight.server_app.selection import Candidate, pool_finite
from fedsight.server_app.site_grid import THE_TEST, THE_THRESHOLD, Receiver, ReplyCheck, SiteGrid
from fedsight.training.bases.discriminant import ArrivedSums, PooledSums, shares_of

_THE_SUMS, _THE_REVIEW = "the sums", "the comparison with staying alone"
# Each is sent a d × d matrix, and more would tell little more.
_MOST_FORECAST_SITES = 20

logger = logging.getLogger(__name__)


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
    """The figures, what the model knows of its images, and the own heads of simulated sites."""

    figures: Review
    typical: Typical | None
    own_heads: dict[str, Arrays]


def conclude(
    participants: Participants, rounds: Rounds, pretrained: Encoder, start: Arrays
) -> RunContents:
    """Return the kept model and the result. `start` has any weights that came from a file."""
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
    found = reviewed.figures
    choice = EncoderChoice.of(settings)
    info = TrainedInfo(
        classes=list(participants.classes),
        image_size=choice.image_size or settings.image_size,
        encoder=choice.encoder or OWN_MODEL,
        precision=settings.precision,
        fingerprint=pretrained.fingerprint,
        revisions={choice.encoder or "": pretrained.revision} if pretrained.revision else {},
        scales=participants.scales,
        classifier=classifier_spec(settings).on(choice),
        calibration=assessment.calibrations.get(""),
        familiar_distance=found.familiar_distance,
        positive=assessment.operating_point and assessment.operating_point.positive,
        threshold=assessment.thresholds.get(""),
    )
    typical = reviewed.typical.tensors() if reviewed.typical else {}
    model = SavedModel(info, protocol.from_record(selected.kept.arrays) | typical, start)

    is_partitioned = bool(participants.federation and participants.federation.partitioned)
    sites, records = site_grid.training_sites, rounds.history.records
    has_gaps = records[-1].gaps and not settings.keeps_equal_weights
    result = build_result(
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
        gaps=_over_rounds(sites, [r.gaps or {} for r in records]) if has_gaps else None,
    )
    images, tests = scoring.split()
    return RunContents(result, model, assessment.figures, reviewed.own_heads, images, tests)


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


def gather_frozen_sums(rounds: Rounds) -> PooledSums | None:
    """Return the sums on the pretrained encoder, asking only if the rounds brought none."""
    if (pooled := rounds.pooled_sums()) or rounds.settings.closed_form:
        return pooled
    if rounds.secure:
        mean = _masked_sums(rounds)
        return mean.pool(*rounds.history.latest.arrays["head.weight"].shape) if mean else None
    sums = _open_sums(rounds)
    return PooledSums.of(sums, equally=rounds.settings.uses_ga) if sums else None


def _typical(rounds: Rounds, model: ArrayRecord, frozen: PooledSums | None) -> Typical | None:
    """Describe the training images as the model's head sees them, if sites give their sums."""
    if rounds.settings.frozen:
        terms = frozen.totals if frozen else None
    elif rounds.secure:
        terms = _masked_means(rounds, model, frozen) if frozen else None
    else:
        sums = _open_sums(rounds, model)
        shares = np.array(list(shares_of(sums, rounds.settings.uses_ga).values()))
        terms = discriminant.terms_of_means(list(sums.values()), shares) if sums else None
    if not terms:
        return None
    head = {name: model[name].numpy() for name in discriminant.HEAD}
    return discriminant.typical_of(head, *discriminant.solve_for_means(terms))


def _masked_means(rounds: Rounds, model: ArrayRecord, frozen: PooledSums) -> Arrays | None:
    """Add the means in a tuned model at just the sites of `frozen`, whose counts they repeat."""
    mean = _masked_sums(rounds, model)
    if mean and frozen.shares and frozen.shares.keys() <= mean.weights.keys():
        same = replace(mean, quorum=None, weights={s: mean.weights[s] for s in frozen.shares})
        try:
            return same.terms_of_means(*model["head.weight"].shape)[0]
        except RunError:
            if rounds.settings.quorum is None:
                raise
    logger.warning(
        "Warning: the model cannot flag unfamiliar images or adapt without labels. A site left "
        "between two masked sums, whose difference would give its counts away."
    )
    return None


def _open_sums(rounds: Rounds, model: ArrayRecord | None = None) -> dict[str, SiteSums]:
    """Ask the sites that may send them for their sums: in a model, or on the frozen encoder."""
    arrived, validator = (
        ArrivedSums(),
        ReplyValidator.of(rounds.settings, rounds.history.latest.arrays),
    )
    check_reply = partial(validator.check_sums, with_covariance=model is None)
    replies = _have_sums_made(rounds.site_grid, check_reply, model, arrived.take)
    return {name: arrived[name] for name in replies}


def _masked_sums(rounds: Rounds, model: ArrayRecord | None = None) -> SecureMean | None:
    """Have the sites make and keep those sums, and return what adds them up."""
    site_grid, settings = rounds.site_grid, rounds.settings
    if not all(site_grid.sites[name].sends_sums for name in site_grid.training_sites):
        return None  # A sum over fewer sites might be too few for the limits of one.
    sites = _have_sums_made(site_grid, lambda *_: None, model)
    weights = {s: 1 if settings.uses_ga else site_grid.sites[s].train_images or 0 for s in sites}
    return SecureMean(site_grid, settings.quorum, _THE_SUMS, weights)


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


def review(
    rounds: Rounds, model: ArrayRecord, frozen: PooledSums | None, has_holdout: bool
) -> ReviewOutcome:
    """Collect the sites' reviews. For the forecast, a site takes its own sums out of `frozen`."""
    site_grid, settings = rounds.site_grid, rounds.settings
    common: dict[str, ArrayRecord] = {protocol.ARRAYS: model}
    if typical := _typical(rounds, model, frozen):
        common[protocol.TYPICAL] = protocol.to_record(typical.tensors())
    shares, totals = (frozen.shares, frozen.totals) if frozen else ({}, {})
    for_the_forecast = {protocol.FORECAST: protocol.to_record(totals)}
    concentration = discriminant.concentration_of(np.array(list(shares.values())))
    by_size = sorted(
        site_grid.training_sites, key=lambda name: -(site_grid.sites[name].train_images or 0)
    )

    def request(site: str) -> RecordDict:
        if site not in by_size[:_MOST_FORECAST_SITES] or not shares.keys() - {site}:
            return RecordDict({**common})
        asked = ForecastRequest(share=shares.get(site, 0), concentration=concentration)
        return RecordDict({**common, **for_the_forecast, protocol.CONFIG: asked.pack()})

    unasked = [name for name, site in site_grid.sites.items() if not (site.trains or has_holdout)]
    replies = site_grid.ask_everyone(
        request,
        protocol.ASK_REVIEW,
        _THE_REVIEW,
        ReplyValidator.of(settings, model).check_review,
        [*unasked, *_just_failed(site_grid)],
    )

    def records(name: str) -> dict[str, Arrays]:
        found = ((site, reply.content.array_records.get(name)) for site, reply in replies.items())
        return {site: protocol.from_record(record) for site, record in found if record is not None}

    parts = {site: SiteReview.from_arrays(own) for site, own in records(protocol.REVIEW).items()}
    figures = Review.of(parts, stand_in=not settings.closed_form)
    return ReviewOutcome(figures, typical, records(protocol.OWN_HEAD))


def _just_failed(site_grid: SiteGrid) -> list[str]:
    """Return the sites that have just failed, and would only keep the run waiting again."""
    stages = {THE_TEST, THE_THRESHOLD, _THE_SUMS}
    return [name for name, missed in site_grid.missed.items() if stages & set(missed)]


def _over_rounds(
    sites: Sequence[str], by_round: Sequence[Mapping[str, float]]
) -> dict[str, list[float | None]]:
    return {name: [values.get(name) for values in by_round] for name in sites}
