"""A partner site's counts by subgroup. It withholds its own small subgroups, under masks too."""

import numpy as np
from flwr.app import RecordDict

from fedsight.client_app.scoring import tally_request
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.core.errors import RefusalError
from fedsight.evaluation.subgroup_counts import shapes_of
from fedsight.runs.subgroups import SubgroupColumns


def on_subgroups(
    site: Site, columns: SubgroupColumns, request: RecordDict, scores: RecordDict, state: RecordDict
) -> RecordDict:
    """Count the logits in the site's `scores` for a request. Under masks, keep them for the sum."""
    divisions = protocol.SubgroupRequest.unpack(request[protocol.SUBGROUPS]).subgroups
    asked, (model,), test = tally_request(request), request.array_records, site.data.test
    if not (asked and divisions) or [*divisions] != [*columns.titles]:
        raise RefusalError("it is asked for other subgroups than the run's. Start a new run.")
    counts = {name: np.zeros(shape) for name, shape in shapes_of(site.task, divisions).items()}
    if test:
        rule = site.task.rule_of({key: asked.part(key).rule for key in site.task.parts})
        logits = protocol.read_test_logits(scores, model)
        counts = columns.count(site.task, divisions, test, [(test.paths, logits, rule)])
    record = protocol.to_record({name: own.astype(np.float32) for name, own in counts.items()})
    if site.masks and site.data.train:
        state["counts"] = record
        return RecordDict()
    return RecordDict({protocol.SUBGROUPS: record})
