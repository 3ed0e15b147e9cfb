"""From the sites' scores for a model to its figures, its threshold and the list of the split."""

import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass

from flwr.app import ConfigRecord, MessageType, RecordDict

from fedsight import protocol
from fedsight.artifacts.split_list import TestLogits, list_images
from fedsight.artifacts.writing import RunWriter
from fedsight.config import Settings
from fedsight.evaluation.site_scores import (
    Assessment,
    SiteScores,
    TallyRequest,
    assess,
    calibrate,
    record_name,
)
from fedsight.server_app.participants import Participants
from fedsight.server_app.reply_validation import ReplyValidator
from fedsight.server_app.site_grid import THE_TEST, THE_THRESHOLD

logger = logging.getLogger(__name__)


@dataclass
class Scoring:
    """The sites' latest `replies` to a `request` to score the model in its record `model`."""

    participants: Participants
    request: RecordDict
    model: str
    replies: Mapping[str, RecordDict]

    def assess(self, settings: Settings, outliers: Container[str] = ()) -> Assessment:
        """Calibrate the model, set any threshold, and have the sites test it under that rule."""
        scores, classes = self._scores(), self.participants.classes
        target = settings.target_among(classes)
        if not scores:
            return Assessment(None)
        if target:
            logger.info('The sites help to set the threshold for "%s".', target.name)
        stage = THE_THRESHOLD if target else THE_TEST
        site_grid = self.participants.site_grid

        def ask(requests: Mapping[str, TallyRequest]) -> dict[str, SiteScores]:
            def content(site: str) -> RecordDict:
                asked = ConfigRecord({protocol.RULE: requests[site].model_dump_json()})
                return RecordDict({**self.request, protocol.RULE: asked})

            answers = site_grid.ask_everyone(
                content,
                MessageType.EVALUATE,
                stage,
                ReplyValidator(settings, len(classes)).check_scores,
                but=site_grid.sites.keys() - requests.keys(),
            )
            # A site that missed the test is not asked, so it does not count here either.
            missed = (set(site_grid.missed.get(site, ())) for site in site_grid.training_sites)
            left = sum(not stages & {THE_TEST, THE_THRESHOLD} for stages in missed)
            if target:
                site_grid.require_quorum(left, stage)
            self.replies = {site: reply.content for site, reply in answers.items()}
            return self._scores()

        classifiers = {site: own.classifier for site, own in scores.items()}
        private = [site for site in self.replies if site not in scores]
        found = assess(ask, classifiers, calibrate(scores, outliers), target, outliers)
        if found.operating_point:
            found.operating_point.left_out += private
        return found

    def record(self, assessment: Assessment, writer: RunWriter) -> None:
        """Store the figures and, in a simulation, the split. The model must be stored already."""
        if assessment.figures:
            writer.record_evaluation(assessment.figures)
        if federation := self.participants.federation:
            nodes, name = {site.name: site for site in federation.sites}, self.model
            tests = (
                TestLogits(
                    list(map(str, nodes[site].test.paths)),
                    protocol.read_test_logits(self.replies[site], name),
                    scores.classifier,
                    nodes[site].encoder.label,
                )
                for site, scores in self._scores().items()
                if scores.test
            )
            images = list_images(federation.splits, federation.classes, federation.group_names)
            writer.record_split(images, tests)

    def _scores(self) -> dict[str, SiteScores]:
        return {
            site: SiteScores.from_arrays(protocol.from_record(record))
            for site, reply in self.replies.items()
            if (record := reply.array_records.get(record_name(self.model)))
        }
