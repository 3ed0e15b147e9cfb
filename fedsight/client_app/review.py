"""What a finished model means for one site: as a member, and as if it had never taken part."""

from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import (
    FEWEST_TO_ADAPT,
    IMAGES_TO_TRY_A_MATCH,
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
from fedsight.core.arrays import Arrays, Integers, Matrix, Vector
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import first_by_content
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
        review = replace(review, forecast=_forecast(site, _other_sites(site, request)))
    reply[protocol.REVIEW] = protocol.to_record(review.arrays())
    return reply


def on_forecast(site: Site, request: RecordDict) -> RecordDict:
    """Score the other sites' head: on the frozen encoder, or in the tuned model that came."""
    model = request.array_records.get(protocol.ARRAYS)
    head, (points, labels) = as_head(_other_sites(site, request, model)), _labelled(site, model)
    # An exact fraction would show the classes' sizes.
    score = round(site.task.balanced_score(logits(head, points), labels), 2)
    return RecordDict({protocol.METRICS: protocol.ForecastReport(score=score).pack()})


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
        colours, some = site.colours(test), first_by_content(test.paths, IMAGES_TO_TRY_A_MATCH)
        match = match_between(colours, typical.colours)
        tried = site.matched_points(test.take(np.array(some)), model, match)
        if keeps_match(tried, points[some], colours, partial(logits, head), typical):
            points = site.matched_points(test, model, match)
    adapted = _adapted(site, head, points, typical, is_tuned=not site.recipe.classifier.frozen)
    return SiteReview(adapted=count_right(site, test, adapted))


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


def _forecast(site: Site, others: Gaussians) -> Integers:
    """Count the images, and the right answers of the other sites' head as it is and adapted."""
    head, (points, labels) = as_head(others), _labelled(site)
    adapted = _adapted(site, head, points, discriminant.typical_of(head, others.means, others.held))
    right = [site.task.count_correct(own, labels) for own in (logits(head, points), adapted)]
    return np.array([len(labels), *right])


def _labelled(site: Site, model: ArrayRecord | None = None) -> tuple[Matrix, Integers]:
    """Return the points and the labels of the site's training and validation images."""
    parts = {"training images": site.data.train, "validation images": site.data.validation}
    points = [site.points(images, role, model) for role, images in parts.items()]
    return np.vstack(points), ImageSet.join(parts.values()).labels


def _adapted(
    site: Site, head: Arrays, points: Matrix, typical: Typical, is_tuned: bool = False
) -> Matrix:
    scores = logits(head, points)
    found = site.task.fit_without_labels(scores, points, typical, points if is_tuned else None)
    return found.correction(scores, points) if found else scores


def _head(model: ArrayRecord) -> Arrays:
    return {name: model[name].numpy() for name in discriminant.HEAD}


def _read(request: RecordDict, name: str) -> Arrays:
    return protocol.from_record(request.array_records.get(name, ArrayRecord()))
