"""The figures by subgroup, which follow the test under every method."""

import logging
from collections.abc import Mapping

import numpy as np
from flwr.app import ConfigRecord, MessageType, RecordDict

from fedsight.config import protocol
from fedsight.config.protocol import Introduction, SubgroupRequest
from fedsight.evaluation.figures import Subgroups
from fedsight.evaluation.site_scores import TallyRequest
from fedsight.evaluation.subgroup_counts import figures_of, shapes_of
from fedsight.evaluation.subgroups import Division
from fedsight.evaluation.task import Task
from fedsight.runs.subgroups import SubgroupColumns
from fedsight.server_app.participants import Participants
from fedsight.server_app.scoring import Tested, records_named
from fedsight.server_app.site_grid import SiteGrid
from fedsight.server_app.sums import LostSumError, MaskedSums, Sums

_THE_SUBGROUPS = "the subgroups"

logger = logging.getLogger(__name__)


def by_subgroup(
    participants: Participants, sums: Sums, task: Task, tested: Tested
) -> Subgroups | None:
    """Count a simulation's test as a whole, or have each partner site count its own."""
    columns, plan, scored = participants.subgroups, participants.federation, tested.scored
    if not isinstance(columns, SubgroupColumns):
        return (
            _ask_partners(participants.site_grid, sums, task, tested, columns) if columns else None
        )
    assert plan is not None
    paths = {site.name: site.test.paths for site in plan.sites}
    tests = [
        (
            paths[site],
            protocol.read_test_logits(scored.replies[site], scored.model),
            tested.assessment.rule(task, scores.classifier),
        )
        for site, scores in scored.scores().items()
        if scores.has_test
    ]
    return columns.figures(task, plan.splits, tests)


def _ask_partners(
    site_grid: SiteGrid, sums: Sums, task: Task, tested: Tested, divisions: Mapping[str, Division]
) -> Subgroups | None:
    scores, shapes = tested.scored.scores(), shapes_of(task, divisions)
    asked = {site for site, own in scores.items() if own.has_test}
    # The total must be over the sites of the test's totals, also those that add only zeros.
    members = scores.keys() & site_grid.training_sites
    masking = members if sums.masked and members & asked else set()

    def request(site: str) -> RecordDict:
        rules = tested.assessment.rule(task, scores[site].classifier).parts
        under = TallyRequest.of_parts({key: TallyRequest(rule=own) for key, own in rules.items()})
        more = {
            protocol.RULE: ConfigRecord({protocol.RULE: under.model_dump_json()}),
            protocol.SUBGROUPS: SubgroupRequest(subgroups=dict(divisions)).pack(),
        }
        return RecordDict({**tested.scored.request, **more})

    def check_reply(site: Introduction, reply: RecordDict) -> None:
        if not (site.trains and masking):
            counts = protocol.from_record(reply.array_records[protocol.SUBGROUPS])
            fits = {name: array.shape for name, array in counts.items()} == shapes
            if not (fits and all(np.isfinite(own).all() for own in counts.values())):
                raise ValueError("its counts are not those of the run's subgroups")
            figures_of(task, divisions, counts)

    unasked = site_grid.sites.keys() - asked - masking
    replies = site_grid.ask_everyone(
        request, MessageType.EVALUATE, _THE_SUBGROUPS, check_reply, unasked
    )
    contents = {site: reply.content for site, reply in replies.items() if site not in masking}
    parts = list(records_named(protocol.SUBGROUPS, contents).values())
    if masking and isinstance(sums, MaskedSums):
        try:
            total, _ = sums.total(shapes, masking & replies.keys(), _THE_SUBGROUPS, masking)
        except LostSumError as error:
            logger.warning("Warning: the run goes on without its subgroups. %s", error)
            return None
        parts.append(total)
    totals = {name: np.array([own[name] for own in parts], np.float64).sum(0) for name in shapes}
    return figures_of(task, divisions, totals) if parts else None
