"""Choosing the model to keep, by the validation of each round. No test score has a part in that.

The model that round r makes is validated by the train replies of round r + 1, and the last model
by the one evaluation that ends the rounds.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, MessageType, RecordDict

from fedsight.config import protocol
from fedsight.config.protocol import LAST, OTHER, CandidateReport, ValidationReport
from fedsight.core.arrays import Arrays
from fedsight.core.errors import DivergenceError, RunError
from fedsight.evaluation.site_scores import record_name
from fedsight.evaluation.task import Task
from fedsight.runs.formats import RoundRecord, TrainedRound
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.reply_validation import check_candidates
from fedsight.server_app.scoring import Scored
from fedsight.server_app.site_grid import THE_TEST, SiteGrid


@dataclass(frozen=True)
class Validation:
    """A model's scores on the training sites' validation images, taken together."""

    accuracy: float
    loss: float
    balanced_accuracy: float | None = None
    by_site: Mapping[str, ValidationReport] = field(default_factory=dict, compare=False)

    @classmethod
    def pool(cls, reports: Mapping[str, ValidationReport]) -> Self:
        """Pool the sites' reports. Where the loss is not a number, all answers count as wrong."""
        by_site = {site: report for site, report in reports.items() if report.validation_images}
        finite = [report for report in by_site.values() if math.isfinite(report.validation_loss)]
        if not finite:
            return cls(0, math.inf, by_site=by_site)
        total_loss = sum(report.validation_loss * report.validation_images for report in finite)
        return cls(
            sum(report.validation_correct for report in finite) / _images(by_site.values()),
            total_loss / _images(finite),
            _balanced_accuracy(by_site.values(), finite),
            by_site,
        )

    def at(self, sites: Collection[str]) -> Self:
        """Return the scores at some of the sites."""
        return self.pool({site: r for site, r in self.by_site.items() if site in sites})

    @property
    def rank(self) -> tuple[float, float]:
        """Balanced accuracy if the run measures it, or else accuracy; on a tie, the lower loss."""
        score = self.accuracy if self.balanced_accuracy is None else self.balanced_accuracy
        return score, -self.loss


@dataclass(frozen=True)
class Candidate:
    """The model that a round made, or the mean of several that ended with that round."""

    round: int
    arrays: ArrayRecord
    validation: Validation


def better(best: Candidate | None, challenger: Candidate) -> Candidate:
    """Return the one that ranks higher at the sites that scored both, or else the later one.

    Otherwise a round would win merely because a hard site had missed it.
    """
    if best is None:
        return challenger
    both = best.validation.by_site.keys() & challenger.validation.by_site.keys()
    if not both:
        return challenger
    return max(best, challenger, key=lambda candidate: candidate.validation.at(both).rank)


@dataclass(frozen=True, kw_only=True)
class History:
    """The records of the rounds so far, and the models that may be kept.

    Attributes
    ----------
    model, latest
        The latest round's model and figures. It gets its record once the model is validated.
    model_sum
        The sum of the models that `--average-rounds` asks for.
    """

    model: ArrayRecord
    latest: TrainedRound = field(
        default_factory=partial(TrainedRound, round=0, train_loss=math.nan, weights={})
    )
    records: tuple[RoundRecord, ...] = ()
    best: Candidate | None = None
    model_sum: Arrays = field(default_factory=dict)

    def after(
        self, figures: TrainedRound, model: ArrayRecord, incoming: Validation, recipe: Recipe
    ) -> Self:
        """Take in a round, and the validation that it brought for the one before."""
        total, averaged = dict(self.model_sum), recipe.average_rounds
        if averaged > 1 and figures.round > recipe.rounds - averaged:
            for name, array in model.items():
                total[name] = np.asarray(total.get(name, 0) + array.numpy().astype(np.float64))
        validated = self.validated(incoming) if self.latest.round else self
        # A head that is yet to be fitted again says little of its encoder, so the last is kept.
        best = None if recipe.base.refits_head else validated.best
        return replace(validated, model=model, latest=figures, model_sum=total, best=best)

    def validated(self, validation: Validation) -> Self:
        """Record the latest round, whose model may be the best so far."""
        record = RoundRecord(
            **dict(self.latest),
            validation_loss=validation.loss,
            validation_accuracy=validation.accuracy,
            validation_balanced_accuracy=validation.balanced_accuracy,
        )
        best = better(self.best, Candidate(record.round, self.model, validation))
        return replace(self, records=(*self.records, record), best=best)


@dataclass(frozen=True)
class Selected:
    """The model that is kept, every round's record, and the sites' first replies about it."""

    kept: Candidate
    records: tuple[RoundRecord, ...]
    scored: Scored

    @property
    def accuracy(self) -> float | None:
        """On all the sites' test images, if they have any, and under no rule."""
        reports = _reports(self.scored.replies, self.scored.model).values()
        images = sum(report.test_images for report in reports)
        return sum(report.test_correct for report in reports) / images if images else None


def select_model(site_grid: SiteGrid, task: Task, recipe: Recipe, history: History) -> Selected:
    """Validate the last model and choose the one to keep. The replies also calibrate it."""
    last, mean = history.latest.round, _mean_model(history, recipe.average_rounds)
    candidates = {LAST: history.model}
    # Which is kept is not known until the last is validated, so its rival is scored too.
    if other := mean or (history.best and history.best.arrays):
        candidates[OTHER] = other
    check_reply = partial(check_candidates, task=task, names=candidates, by_class=recipe.by_class)
    request = RecordDict({**candidates})
    answers = site_grid.ask_everyone(request, MessageType.EVALUATE, THE_TEST, check_reply)
    replies = {site: reply.content for site, reply in answers.items()}

    history = history.validated(pool_finite(_reports(replies, LAST), last))
    kept = (
        Candidate(last, mean, pool_finite(_reports(replies, OTHER), last)) if mean else history.best
    )
    assert kept is not None
    name = LAST if kept.round == last and not mean else OTHER
    # A site sends no scores for a model whose logits are not finite there.
    faults = {
        site: DivergenceError(f'The model of round {kept.round} gives NaN at site "{site}"')
        for site, reply in replies.items()
        if record_name(name) not in reply
    }
    site_grid.leave_out(faults, THE_TEST)
    replies = {site: reply for site, reply in replies.items() if site not in faults}
    scored = Scored(RecordDict({name: kept.arrays}), name, replies)
    return Selected(kept, history.records, scored)


def _reports(replies: Mapping[str, RecordDict], model: str) -> dict[str, CandidateReport]:
    return {site: CandidateReport.unpack(reply[model]) for site, reply in replies.items()}


def _mean_model(history: History, rounds: int) -> ArrayRecord | None:
    mean = {name: total / rounds for name, total in history.model_sum.items()}
    return protocol.restore_dtypes(protocol.to_record(mean), history.model) if mean else None


def pool_finite(reports: Mapping[str, ValidationReport], number: int) -> Validation:
    """Pool the validation of a round's model, which must have a finite loss somewhere."""
    pooled = Validation.pool(reports)
    if not pooled.by_site:
        raise RunError(
            f"No site that has validation images scored the model of round {number}. "
            "Once one is back, --resume goes on with the run in --out."
        )
    if not math.isfinite(pooled.loss):
        raise DivergenceError(f"The model of round {number} has a finite loss at no site")
    return pooled


def _images(reports: Collection[ValidationReport]) -> int:
    return sum(report.validation_images for report in reports)


def _balanced_accuracy(
    reports: Collection[ValidationReport], finite: Collection[ValidationReport]
) -> float | None:
    """Return the mean sensitivity of the classes that have a validation image."""
    if any(report.validation_images_by_class is None for report in reports):
        return None
    images = np.array([report.validation_images_by_class for report in reports]).sum(axis=0)
    correct = np.array([report.validation_correct_by_class for report in finite]).sum(axis=0)
    return float(np.mean(correct[images > 0] / images[images > 0]))
