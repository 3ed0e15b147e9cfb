"""Calibrating a model, setting its threshold and testing it, in the same way for every method."""

import logging
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from flwr.app import ConfigRecord, MessageType, RecordDict

from fedsight.config import protocol
from fedsight.core.arrays import Arrays
from fedsight.evaluation import assessment
from fedsight.evaluation.assessment import Assessment
from fedsight.evaluation.rule import Calibration
from fedsight.evaluation.site_scores import Scores, SiteScores, TallyRequest, record_name
from fedsight.evaluation.task import Task
from fedsight.server_app.reply_validation import check_scores
from fedsight.server_app.site_grid import THE_TEST, THE_THRESHOLD, SiteGrid
from fedsight.server_app.sums import TOTAL, Sums

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    """The sites' latest `replies` to a `request` to score the model in its record `model`."""

    request: RecordDict
    model: str
    replies: Mapping[str, RecordDict]

    def scores(self, record: str | None = None) -> dict[str, SiteScores]:
        """Return the scores for the model, or those in another record, of each site with any."""
        found = records_named(record or record_name(self.model), self.replies)
        return {site: SiteScores.from_arrays(arrays) for site, arrays in found.items()}


@dataclass(frozen=True)
class Calibrated:
    """The calibration of each classifier, and whose scores it came from.

    Attributes
    ----------
    classifiers
        That of each site, or of the `TOTAL` of the sites that mask their counts.
    counted
        The sites in that total.
    private
        The sites that replied with no scores.
    """

    scored: Scored
    calibrations: Mapping[str, Calibration]
    classifiers: Mapping[str, str]
    counted: Collection[str]
    private: list[str]


class Tested(NamedTuple):
    """What the test shows, and the sites' last replies."""

    assessment: Assessment
    scored: Scored


def calibrate(
    site_grid: SiteGrid, sums: Sums, task: Task, scored: Scored, outliers: Container[str] = ()
) -> Calibrated:
    """Fit the model's confidence to the counts in the sites' first replies."""
    private = sorted(scored.replies.keys() - scored.scores().keys())
    # A site that scored two models has kept the counts of only one, which may be the other.
    if sums.masked and any(protocol.OTHER in reply for reply in scored.replies.values()):
        scored = _ask_again(site_grid, task, scored, lambda _: {})
    first, counted = sums.of_counts(task, scored.scores(), None, _stage(task))
    classifiers = {name: own.classifier for name, own in first.items()}
    calibrations = assessment.calibrate(task, first, outliers)
    return Calibrated(scored, calibrations, classifiers, counted, private)


def run_test(
    site_grid: SiteGrid, sums: Sums, task: Task, model: Calibrated, outliers: Container[str] = ()
) -> Tested:
    """Set any threshold on the validation images, and have the sites test under that rule."""
    scored, counted = model.scored, model.counted
    if not model.classifiers:
        return Tested(Assessment(None), scored)
    if task.positive:
        logger.info('The sites help to set the threshold for "%s".', task.positive)
    elif task.has_findings:
        logger.info("The sites help to set a threshold for each finding.")

    def ask(requests: Mapping[str, TallyRequest]) -> Scores:
        nonlocal scored, counted

        def rule_for(site: str) -> dict[str, ConfigRecord]:
            text = (requests.get(site) or requests[TOTAL]).model_dump_json()
            return {protocol.RULE: ConfigRecord({protocol.RULE: text})}

        scored = _ask_again(site_grid, task, scored, rule_for)
        asked = requests.get(TOTAL)
        scores, counted = sums.of_counts(task, scored.scores(), asked, _stage(task), counted)
        return scores

    found = assessment.assess(task, ask, model.classifiers, model.calibrations, outliers)
    if found.operating_point:
        found.operating_point.left_out += model.private
    if TOTAL in model.classifiers:  # Only simulated sites hand over their own counts by class.
        apart = scored.scores() | scored.scores(protocol.OWN_SCORES)
        found = found.with_the_sites_of(assessment.pool_scores(task, apart, found.thresholds))
    return Tested(found, scored)


def records_named(name: str, replies: Mapping[str, RecordDict]) -> dict[str, Arrays]:
    """Return the arrays in one record of each site's reply that has it."""
    found = ((site, reply.array_records.get(name)) for site, reply in replies.items())
    return {site: protocol.from_record(record) for site, record in found if record is not None}


def _stage(task: Task) -> str:
    return THE_THRESHOLD if task.has_thresholds else THE_TEST


def _ask_again(
    site_grid: SiteGrid,
    task: Task,
    scored: Scored,
    more: Callable[[str], Mapping[str, ConfigRecord]],
) -> Scored:
    """Repeat the request, with `more` records, to the sites that have scored without fail."""
    stage = _stage(task)
    missed = {site for site, stages in site_grid.missed.items() if stage in stages}
    answers = site_grid.ask_everyone(
        lambda site: RecordDict({**scored.request, **more(site)}),
        MessageType.EVALUATE,
        stage,
        partial(check_scores, task=task),
        but=site_grid.sites.keys() - (scored.scores().keys() - missed),
    )
    if task.has_thresholds:  # A site that missed the test is not asked, so it does not count.
        stages = (set(site_grid.missed.get(site, ())) for site in site_grid.training_sites)
        site_grid.require_quorum(sum(not own & {THE_TEST, stage} for own in stages), stage)
    return replace(scored, replies={site: reply.content for site, reply in answers.items()})
