"""The end of a `ga` or `plain` run: one evaluation, the stored model and the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from flwr.app import MessageType, RecordDict

from fedsight import protocol
from fedsight.artifacts.formats import RunResult, TrainedCard
from fedsight.artifacts.writing import RunWriter
from fedsight.errors import DivergenceError, RunError, UntestedError
from fedsight.evaluation.review import Review
from fedsight.evaluation.site_scores import SiteScores, assess, record_name
from fedsight.models.spec import ClassifierSpec
from fedsight.protocol import CandidateReport, ScoreRequest
from fedsight.server_app.cohort import Cohort
from fedsight.server_app.history import History
from fedsight.server_app.results import Uploads, build_result
from fedsight.server_app.review import gather_sums, review
from fedsight.server_app.roster import THE_TEST, Roster
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.selection import Candidate, pool_finite
from fedsight.server_app.vetting import Expectations

_LAST, _OTHER = "last", "other"


@dataclass(frozen=True)
class Verdict:
    """The model that is kept, and each site's report on it. `scores` come only on request."""

    kept: Candidate
    reports: dict[str, CandidateReport]
    scores: dict[str, SiteScores]

    @property
    def accuracy(self) -> float | None:
        """On all the sites' test images, if they have any."""
        images = sum(report.test_images for report in self.reports.values())
        correct = sum(report.test_correct for report in self.reports.values())
        return correct / images if images else None


def judge(roster: Roster, history: History, in_detail: bool = False) -> Verdict:
    """Validate the last model, choose the one to keep, and test it, all in one exchange."""
    mean = history.mean_model()
    finalists = {_LAST: history.latest.arrays}
    # Which is kept is not known until the last is validated, so its rival is scored too.
    if other := mean or (history.best and history.best.arrays):
        finalists[_OTHER] = other
    request = RecordDict({**finalists, protocol.CONFIG: ScoreRequest(in_detail=in_detail).pack()})
    expected = Expectations.of(history.settings, history.latest.arrays)
    vet = partial(expected.check_finalists, names=finalists)
    answers = roster.ask_everyone(request, MessageType.EVALUATE, THE_TEST, vet)
    replies = {site: reply.content for site, reply in answers.items()}
    reports = {
        name: {site: CandidateReport.unpack(reply[name]) for site, reply in replies.items()}
        for name in finalists
    }
    last = history.latest.number
    kept = history.validate_latest(pool_finite(reports[_LAST], last))
    if mean:
        kept = Candidate(last, mean, pool_finite(reports[_OTHER], last))
    name = _LAST if kept.round == last and not mean else _OTHER
    if not in_detail:
        return Verdict(kept, reports[name], {})
    scores = {
        site: SiteScores.from_arrays(protocol.from_record(record))
        for site, reply in replies.items()
        if (record := reply.array_records.get(record_name(name)))
    }
    # A site sends no scores for a model whose logits are not finite there.
    findings = {
        site: f'The model of round {kept.round} gives NaN at site "{site}"'
        for site in replies
        if site not in scores
    }
    if findings and history.settings.quorum is None:
        raise DivergenceError(next(iter(findings.values())))
    roster.go_on_without({site: RunError(f"{text}.") for site, text in findings.items()}, THE_TEST)
    return Verdict(kept, {site: reports[name][site] for site in scores}, scores)


def conclude(
    cohort: Cohort, writer: RunWriter, rounds: Rounds, history: History, fingerprint: str
) -> RunResult:
    """Store the kept model, and return the result. `fingerprint` is the pretrained encoder's."""
    roster, settings = cohort.roster, history.settings
    expected = Expectations.of(settings, history.latest.arrays)
    frozen_sums = rounds.sums or gather_sums(roster, expected)
    before_scoring = Uploads.so_far(roster)
    verdict = judge(roster, history, in_detail=True)
    if verdict.accuracy is None:
        raise UntestedError
    assessment = assess(verdict.scores)
    reviewed = review(roster, expected, verdict.kept.arrays, frozen_sums, bool(cohort.holdout))
    found = reviewed.figures if reviewed else Review.of({})
    card = TrainedCard(
        classes=list(cohort.classes),
        image_size=settings.image_size,
        encoder=settings.model,
        precision=settings.precision,
        fingerprint=fingerprint,
        classifier=ClassifierSpec.of(settings),
        temperature=assessment.temperatures.get(""),
        own_temperature=found.own_temperature,
        # It was found on the frozen encoder's features, and fits no others.
        adapted_temperature=found.adapted_temperature if settings.freeze_encoder else None,
        familiar_distance=found.familiar_distance,
    )
    writer.record_model(card, protocol.from_record(verdict.kept.arrays))
    if assessment.figures:
        writer.record_evaluation(assessment.figures)
    if reviewed:
        writer.record_statistics(reviewed.statistics)
        if reviewed.own_heads:
            writer.record_own_heads(reviewed.own_heads)

    sites, records = roster.training_sites, history.records
    return build_result(
        cohort,
        settings,
        before_scoring,
        assessment,
        {name: dict(member) for name, member in found.members.items()},
        forecast=found.forecast and found.forecast.model_copy(update={"dealt": cohort.dealt}),
        adapted_accuracy=found.adapted and found.adapted.value,
        adapted_accuracy_interval=found.adapted and (found.adapted.low, found.adapted.high),
        kept_round=verdict.kept.round,
        averaged_rounds=settings.average_rounds,
        validation_accuracy=verdict.kept.validation.accuracy,
        validation_balanced_accuracy=verdict.kept.validation.balanced_accuracy,
        weights=_over_rounds(sites, [record.weights for record in records]),
        gaps=_over_rounds(sites, [r.gaps or {} for r in records]) if records[-1].gaps else None,
    )


def _over_rounds(
    sites: Sequence[str], by_round: Sequence[Mapping[str, float]]
) -> dict[str, list[float | None]]:
    return {name: [values.get(name) for values in by_round] for name in sites}
