"""What a finished model means for one site: as a member, and as if it had never taken part."""

from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import (
    FEWEST_TO_ADAPT,
    Typical,
    keeps_match,
)
from fedsight.algorithms.colours import match_between
from fedsight.algorithms.discriminant import as_head, logits
from fedsight.algorithms.moments import Gaussians
from fedsight.client_app.ga import sums_of
from fedsight.client_app.scoring import count_right
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.config.protocol import ForecastRequest
from fedsight.core.arrays import Arrays, Matrix, Vector
from fedsight.datasets.catalogue import ImageSet
from fedsight.evaluation.review import SiteReview, sum_distances
from fedsight.evaluation.tally import Predictions


def on_review(site: Site, request: RecordDict) -> RecordDict:
    """Return the site's counts and sums and, if it trained, the head that is its own."""
    model, reply = request.array_records[protocol.ARRAYS], RecordDict()
    typical = Typical.take_from(_read(request, protocol.TYPICAL))
    if site.data.train:
        own, reply[protocol.OWN_HEAD] = _own_head(site, model)
        review = _as_a_member(site, model, own)
        if typical:
            review = replace(review, distances=_distances(site, model, typical))
    else:
        review = _as_held_out(site, model, typical) if typical else SiteReview()
    if protocol.FORECAST in request:
        review = _with_forecast(review, site, _other_sites(site, request))
    reply[protocol.REVIEW] = protocol.to_record(review.arrays())
    return reply


def on_forecast(site: Site, request: RecordDict) -> RecordDict:
    """Return only the forecast: on the frozen encoder, or in the tuned model that came."""
    model = request.array_records.get(protocol.ARRAYS)
    review = _with_forecast(SiteReview(), site, _other_sites(site, request, model), model)
    return RecordDict({protocol.REVIEW: protocol.to_record(review.arrays())})


def _own_head(site: Site, model: ArrayRecord) -> tuple[Arrays, ArrayRecord]:
    """Correct the shared head by the site's labels, and return it and its calibrated record."""
    train, validation = site.data.train, site.data.validation
    shared, points = _head(model), site.points(train, "training images", model)
    own = site.task.fit_to_labels(logits(shared, points), points, train.labels).applied_to(shared)
    points = site.points(validation, "validation images", model)
    kept_back = Predictions(logits(own, points), validation.labels, validation.groups)
    tensors = dict(own)
    for part, calibration in site.task.calibrations(kept_back).items():
        tensors |= calibration.tensors(part)
    return own, protocol.to_record(tensors)


def _as_a_member(site: Site, model: ArrayRecord, own: Arrays) -> SiteReview:
    """Score the site's own head against the shared one and the site's head alone."""
    train, kept_back = site.data.train, site.data.test or site.data.validation
    if not kept_back:
        return SiteReview()
    shared, points = _head(model), site.points(kept_back, "kept-back images", model)
    # Alone, a site would not have an encoder that the federation fine-tuned.
    frozen = site.points(train, "training images")
    alone = as_head(discriminant.fit_alone(frozen, train.labels, site.task.outputs))
    return SiteReview(
        own=count_right(site, kept_back, logits(own, points)),
        shared=count_right(site, kept_back, logits(shared, points)),
        alone=count_right(site, kept_back, logits(alone, site.points(kept_back, "images"))),
    )


def _distances(site: Site, model: ArrayRecord, typical: Typical) -> Vector:
    points = site.points(site.data.validation, "validation images", model)
    (blank,) = typical.distances(site.blank_point(model))
    return sum_distances(typical.distances(points), blank)


def _as_held_out(site: Site, model: ArrayRecord, typical: Typical) -> SiteReview:
    """Do what `fedsight adapt` would with the test images but not their labels, and score that."""
    test = site.data.test
    if len(test) < FEWEST_TO_ADAPT:
        return SiteReview()
    head, points = _head(model), site.points(test, "test images", model)
    if typical.colours is not None:
        colours = site.colours(test)
        matched = site.matched_test_points(model, match_between(colours, typical.colours))
        if keeps_match(matched, points, colours, partial(logits, head), typical):
            points = matched
    return SiteReview(adapted=count_right(site, test, _adapted(site, head, points, typical)))


def _other_sites(site: Site, request: RecordDict, model: ArrayRecord | None = None) -> Gaussians:
    """Return the classes that the federation would have found without this site."""
    totals, asked = (
        _read(request, protocol.FORECAST),
        ForecastRequest.unpack(request[protocol.CONFIG]),
    )
    if not asked.share:
        return discriminant.classes_of(totals, site.task.has_findings)
    sums = sums_of(site, model, with_views=bool(model) or site.recipe.base.closed_form)
    return discriminant.without(
        totals, sums, asked.share, asked.concentration, site.task.has_findings
    )


def _with_forecast(
    review: SiteReview, site: Site, others: Gaussians, model: ArrayRecord | None = None
) -> SiteReview:
    """Score the head of the other sites, as it is and adapted."""
    train, validation = site.data.train, site.data.validation
    labels = ImageSet.join([train, validation]).labels
    points = np.vstack(
        [
            site.points(train, "training images", model),
            site.points(validation, "validation images", model),
        ]
    )
    head = as_head(others)
    adapted = _adapted(site, head, points, discriminant.typical_of(head, others.means, others.held))
    right = [site.task.count_correct(own, labels) for own in (logits(head, points), adapted)]
    return replace(review, forecast=np.array([len(labels), *right]))


def _adapted(site: Site, head: Arrays, points: Matrix, typical: Typical) -> Matrix:
    scores = logits(head, points)
    shift = site.task.find_shift(scores, points, typical)
    return scores - shift.offset if shift else scores


def _head(model: ArrayRecord) -> Arrays:
    return {name: model[name].numpy() for name in discriminant.HEAD}


def _read(request: RecordDict, name: str) -> Arrays:
    return protocol.from_record(request.array_records.get(name, ArrayRecord()))
