"""From the sites' scores for a model to its figures, its threshold and the list of the split."""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from flwr.app import ConfigRecord, MessageType, RecordDict

from fedsight.config import Settings, protocol
from fedsight.datasets.earlier_split import ListedImage
from fedsight.evaluation.assessment import Assessment, assess, calibrate, pool_scores
from fedsight.evaluation.site_scores import Scores, SiteScores, TallyRequest, record_name
from fedsight.runs.split_list import TestLogits, list_images
from fedsight.server_app.masked_counts import TOTAL, MaskedCounts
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
        site_grid, classes = self.participants.site_grid, self.participants.classes
        task, scored = settings.task_for(classes), self._scores()
        if not scored:
            return Assessment(None)
        if task.positive:
            logger.info('The sites help to set the threshold for "%s".', task.positive)
        stage = THE_THRESHOLD if task.positive else THE_TEST
        masked = MaskedCounts(site_grid, settings, task, stage)
        private = [site for site in self.replies if site not in scored]

        def ask_again(content: Callable[[str], RecordDict]) -> None:
            missed = {site for site, steps in site_grid.missed.items() if stage in steps}
            answers = site_grid.ask_everyone(
                content,
                MessageType.EVALUATE,
                stage,
                ReplyValidator(settings, len(classes)).check_scores,
                but=site_grid.sites.keys() - (self._scores().keys() - missed),
            )
            self.replies = {site: reply.content for site, reply in answers.items()}
            if (
                task.positive
            ):  # A site that missed the test is not asked, so it does not count either.
                steps = (set(site_grid.missed.get(site, ())) for site in site_grid.training_sites)
                site_grid.require_quorum(sum(not own & {THE_TEST, stage} for own in steps), stage)

        def ask(requests: Mapping[str, TallyRequest]) -> Scores:
            def content(site: str) -> RecordDict:
                text = requests[masked.name_for(site)].model_dump_json()
                return RecordDict(
                    {**self.request, protocol.RULE: ConfigRecord({protocol.RULE: text})}
                )

            ask_again(content)
            return masked.join(self._scores(), requests.get(TOTAL))

        # A site that scored two models has kept the counts of only one, which may be the other.
        if settings.secure_aggregation and any(protocol.OTHER in r for r in self.replies.values()):
            ask_again(lambda _: self.request)
        first = masked.join(self._scores(), None)
        classifiers = {name: own.classifier for name, own in first.items()}
        found = assess(task, ask, classifiers, calibrate(task, first, outliers), outliers)
        if found.operating_point:
            found.operating_point.left_out += private
        if TOTAL not in first:
            return found
        # Only simulated sites hand over their own counts by class.
        apart = self._scores() | self._scores(protocol.OWN_SCORES)
        return found.with_the_sites_of(pool_scores(task, apart, found.thresholds))

    def split(self) -> tuple[list[ListedImage], list[TestLogits]]:
        """Return a simulation's images, and the logits of its test images."""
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
            return images, list(tests)
        return [], []

    def _scores(self, name: str | None = None) -> dict[str, SiteScores]:
        return {
            site: SiteScores.from_arrays(protocol.from_record(record))
            for site, reply in self.replies.items()
            if (record := reply.array_records.get(name or record_name(self.model)))
        }
