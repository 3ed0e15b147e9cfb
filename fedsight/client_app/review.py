"""What a finished model means for one site: as a member, and as if it had never taken part."""

from dataclasses import replace

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsight import discriminant, protocol
from fedsight.arrays import Arrays, Matrix
from fedsight.client_app.scoring import seed_of
from fedsight.client_app.site import Site
from fedsight.datasets.catalogue import ImageSet
from fedsight.discriminant import FEWEST_TO_ADAPT, as_head, distances, logits
from fedsight.evaluation.calibration import fit_calibration, margin_counts
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.review import SiteReview, sum_distances
from fedsight.quotient.moments import Gaussians


def on_review(site: Site, request: RecordDict) -> RecordDict:
    """Return the site's counts and sums and, if it trained, the head that is its own."""
    model, federation = request.array_records[protocol.ARRAYS], _read(request, protocol.STATISTICS)
    reply = RecordDict()
    if site.data.train:
        review, own = _as_a_member(site, model, federation)
        reply[protocol.OWN_HEAD] = protocol.to_record(own)
    else:
        review = _as_held_out(site, model, federation)
    if protocol.FORECAST in request:
        review = _with_forecast(review, site, _read(request, protocol.FORECAST))
    reply[protocol.REVIEW] = protocol.to_record(review.arrays())
    return reply


def _as_a_member(
    site: Site, model: ArrayRecord, federation: Gaussians
) -> tuple[SiteReview, Arrays]:
    """Fit the site's own head, and score it against the shared one and the site's head alone."""
    train, validation, test = site.data.train, site.data.validation, site.data.test
    points = site.points(train, "training images", model)
    own = as_head(discriminant.fit_to_labels(federation, points, train.labels))
    points = site.points(validation, "validation images", model)
    (blank,) = distances(federation, site.blank_point(model))
    review = SiteReview(distances=sum_distances(distances(federation, points), blank))
    if calibration := fit_calibration([margin_counts(logits(own, points), validation.labels)]):
        own |= calibration.tensors()
    if not (kept_back := test or validation):
        return review, own

    points = site.points(test, "test images", model) if test else points
    shared = {name: model[name].numpy() for name in ("head.weight", "head.bias")}
    # Alone, a site would not have an encoder that the federation fine-tuned.
    frozen = site.points(train, "training images")
    alone = as_head(discriminant.fit_alone(frozen, train.labels, len(site.classes)))
    return replace(
        review,
        own=_count(site, kept_back, logits(own, points)),
        shared=_count(site, kept_back, logits(shared, points)),
        alone=_count(site, kept_back, logits(alone, site.points(kept_back, "images"))),
    ), own


def _as_held_out(site: Site, model: ArrayRecord, federation: Gaussians) -> SiteReview:
    """Do what `fedsight adapt` would with the test images but not their labels, and score that."""
    test = site.data.test
    if len(test) < FEWEST_TO_ADAPT:
        return SiteReview()
    points = site.points(test, "test images", model)
    head = as_head(discriminant.fit_without_labels(federation, points))
    return SiteReview(adapted=_count(site, test, logits(head, points)))


def _with_forecast(review: SiteReview, site: Site, others: Gaussians) -> SiteReview:
    """Score the head of the other sites on the frozen encoder, as it is and adapted."""
    train, validation = site.data.train, site.data.validation
    labels = np.concatenate([train.labels, validation.labels])
    points = np.vstack(
        [site.points(train, "training images"), site.points(validation, "validation images")]
    )
    plain = adapted = logits(as_head(others), points)
    if len(points) >= FEWEST_TO_ADAPT:
        adapted = logits(as_head(discriminant.fit_without_labels(others, points)), points)
    right = [np.sum(scores.argmax(axis=1) == labels) for scores in (plain, adapted)]
    return replace(
        review,
        forecast=np.array([len(labels), *right]),
        forecast_margins=margin_counts(np.where(others.held, adapted, -np.inf), labels),
    )


def _read(request: RecordDict, name: str) -> Gaussians:
    return discriminant.from_arrays(protocol.from_record(request.array_records[name]))


def _count(site: Site, images: ImageSet, scores: Matrix) -> Counts:
    return Counts.overall(scores, images.labels, images.groups, seed_of(images, site))
