"""A site's part in secure aggregation: it keeps its update or its sums, and sends them only masked.

They wait in the node's state from the message that made them until the server asks for their sum.
Each is added once, since the same values under other weights would give them away. A partner also
refuses to make them again for another sum, which `partner/earlier_sums.py` sees to.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedsight.algorithms import discriminant
from fedsight.algorithms.discriminant import SiteSums
from fedsight.algorithms.fixed_point import Layout, to_integers
from fedsight.client_app.scoring import tally_request
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.config.protocol import LEAST_WEIGHT_RATIO, SumRequest, TrainReport
from fedsight.core.arrays import Arrays, Vector
from fedsight.core.errors import RefusalError, RunError
from fedsight.evaluation.assessment import pool_scores
from fedsight.evaluation.site_scores import SiteScores, record_name
from fedsight.evaluation.task import Task
from fedsight.evaluation.totals import take_out_counts
from fedsight.runtime.flower_internals import secagg


def withhold(site: Site, request: RecordDict, reply: RecordDict, state: RecordDict) -> RecordDict:
    """Return a reply without its model, its sums and its counts, which go into the state."""
    sums, trained = reply.pop(protocol.SUMS, None), reply.array_records.get(protocol.ARRAYS)
    if site.data.train:  # A site that only tests is in no sum.
        _withhold_counts(site.task, request, reply, state)
    if sums is not None:
        state["means"] = state["covariance"] = sums
    elif trained is not None:
        try:
            state["update"] = _update(request.array_records[protocol.ARRAYS], trained)
        except OverflowError:  # The server cannot see that training diverged, so the loss says it.
            state.pop("update", None)
            report = TrainReport.unpack(reply[protocol.METRICS])
            reply[protocol.METRICS] = report.model_copy(update={"train_loss": np.inf}).pack()
    reply.pop(protocol.ARRAYS, None)
    return reply


def _update(start: ArrayRecord, trained: ArrayRecord) -> ArrayRecord:
    before, after = protocol.views_of(start), protocol.take_arrays(trained)
    changes = ((name, after.pop(name) - array) for name, array in before.items())
    parts = Layout.of_an_update(before).fractions(changes)
    return protocol.to_record((name, part.astype(np.float32, copy=False)) for name, part in parts)


def _withhold_counts(task: Task, request: RecordDict, reply: RecordDict, state: RecordDict) -> None:
    """Take the counts by class out of each model's scores. The state keeps the last model's."""
    asked = tally_request(request)
    for name in map(record_name, request.array_records):
        if record := reply.array_records.get(name):
            if asked:
                reply[protocol.OWN_SCORES] = record
            scores = SiteScores.from_arrays(protocol.from_record(record))
            rest, counts = take_out_counts(task, scores, asked)
            reply[name], state["counts"] = map(protocol.to_record, (rest.arrays(), counts))


def own_figures(site: Site, request: RecordDict, reply: RecordDict) -> dict[str, Any]:
    """Return the fields of `SiteResult` that the server cannot know, as the counts were masked."""
    asked, record = tally_request(request), reply.array_records.get(protocol.OWN_SCORES)
    if not (asked and record):
        return {}
    scores = SiteScores.from_arrays(protocol.from_record(record))
    rules = {key: asked.part(key).rule for key in site.task.parts}
    thresholds = {key: rule.threshold.confidence for key, rule in rules.items() if rule.threshold}
    fields = pool_scores(site.task, {"": scores}, thresholds).for_a_site("")
    own = {
        name: fields.get(name) for name in ("scored_on", "by_class", "operating_point", "findings")
    }
    return dict(TypeAdapter(dict[str, Any]).dump_python(own, mode="json"))


def on_sum(request: RecordDict, state: RecordDict, demanded: int | None = None) -> RecordDict:
    """Answer one of the four stages of a sum, unless it could isolate this site.

    `demanded` is the least number of sites that a partner's file sets.
    """
    asked, least_sites = SumRequest.unpack(request[protocol.CONFIG]), demanded or 2
    counted = secagg.parties_to_unmask(request, asked.present)
    if asked.of not in state and counted is None:
        raise RunError("it no longer has this round's update, as happens after a restart.")
    if (threshold := secagg.threshold_in(request)) is not None and threshold < least_sites:
        raise RefusalError(
            f"it adds its update only among {least_sites} sites or more, and the run would go on "
            f"with {threshold}. Raise --quorum, or bring more sites."
        )
    _require_company(
        asked, range(1, len(asked.weights) + 1) if counted is None else counted, least_sites
    )

    def vector() -> NDArray[np.int32]:
        record = state.array_records.pop(asked.of)
        if asked.of == "update":
            parts, digits = protocol.take_arrays(record), 1
        else:
            kept = protocol.views_of(record)
            terms = kept if asked.of == "counts" else _terms(SiteSums(kept), asked, request)
            layout = Layout.of_statistics({name: term.shape for name, term in terms.items()})
            parts, digits = _fractions(layout, terms), layout.digits
        return to_integers(parts, asked.own_weight, secagg.bits_for(len(asked.weights)), digits)

    return secagg.answer_stage(request, asked.party, state, vector)


def _require_company(asked: SumRequest, parties: Collection[int], least_sites: int) -> None:
    company = sum(
        asked.weights[party - 1] >= LEAST_WEIGHT_RATIO * asked.own_weight for party in parties
    )
    if company < least_sites:
        raise RefusalError(
            f"the weights would isolate it. It needs {least_sites} sites in the sum, itself "
            f"included, that each have at least {LEAST_WEIGHT_RATIO:.0%} of its weight, and there "
            f"are {company}. Use --method ga, which starts from equal weights, or add sites. "
            "With --no-secure-aggregation, the server sees each site's part."
        )


def _terms(sums: SiteSums, asked: SumRequest, request: RecordDict) -> Arrays:
    if asked.of == "means":
        return discriminant.terms_of_means([sums], np.ones(1))
    means = request.array_records[protocol.STATISTICS]["means"].numpy()
    concentration = discriminant.concentration_of(np.divide(asked.weights, sum(asked.weights)))
    return discriminant.terms_of_covariance([sums], np.ones(1), means, concentration)


def _fractions(layout: Layout, arrays: Arrays) -> dict[str, Vector]:
    try:
        return {name: part.astype(np.float64) for name, part in layout.fractions(arrays.items())}
    except OverflowError as error:
        raise RefusalError(
            f'its values in "{error}" overflow the range of secure aggregation. Use --head scaled.'
        ) from None
