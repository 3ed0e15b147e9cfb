"""What a finished model means for one site: as a member, and as if it had never taken part."""

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsight import discriminant, protocol
from fedsight.client_app.scoring import seed_of
from fedsight.client_app.site import Site
from fedsight.datasets.image_set import ImageSet
from fedsight.discriminant import FEWEST_TO_ADAPT, Head, as_head, logits
from fedsight.evaluation.calibration import loss_curve
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.review import Comparison, Distances, SiteForecast, SiteReview
from fedsight.quotient.linalg import Matrix
from fedsight.quotient.moments import Gaussians


def on_review(site: Site, request: RecordDict) -> RecordDict:
    """Return the site's counts and sums and, if it trained, the head that is its own."""
    model = request.array_records[protocol.ARRAYS]
    federation = discriminant.from_arrays(
        protocol.from_record(request.array_records[protocol.STATISTICS])
    )
    if not site.data.train:
        return _packed(SiteReview(adapted=_adapted(site, model, federation)))

    data = site.data
    points = site.points(data.train, "training images", model)
    own = as_head(discriminant.fit_to_labels(federation, points, data.train.labels))
    validation = site.points(data.validation, "validation images", model)
    without_the_site = request.array_records.get(protocol.FORECAST)
    review = SiteReview(
        forecast=_forecast(site, protocol.from_record(without_the_site)) if without_the_site else None,
        comparison=_compare(site, model, own),
        own_loss_curve=loss_curve(logits(own, validation), data.validation.labels),
        distances=Distances.of(discriminant.distances(federation, validation)),
    )
    return RecordDict({**_packed(review), protocol.OWN_HEAD: protocol.to_record(own)})


def _packed(review: SiteReview) -> RecordDict:
    return RecordDict({protocol.REVIEW: protocol.to_record(review.arrays())})


def _forecast(site: Site, head: Head) -> SiteForecast:
    """Score a head that the other sites fitted to the frozen encoder, and that head adapted."""
    train, validation = site.data.train, site.data.validation
    labels = np.concatenate([train.labels, validation.labels])
    points = np.vstack(
        [site.points(train, "training images"), site.points(validation, "validation images")]
    )
    plain = adapted = logits(head, points)
    if len(points) >= FEWEST_TO_ADAPT:
        adapted = logits(head, points - discriminant.estimate_offset(head, head["means"], points))
    right = [np.sum(scores.argmax(axis=1) == labels) for scores in (plain, adapted)]
    return SiteForecast(np.array([len(labels), *right]), loss_curve(adapted, labels))


def _compare(site: Site, model: ArrayRecord, own: Head) -> Comparison | None:
    """Score the site's own head, the shared one and its head alone, on images that it kept back."""
    data = site.data
    images, role = (data.test, "test images") if data.test else (data.validation, "validation images")
    if not images:
        return None
    # Alone, a site would not have the encoder that the federation fine-tuned.
    frozen = site.points(data.train, "training images")
    alone = as_head(discriminant.fit_alone(frozen, data.train.labels, len(site.classes)))
    points = site.points(images, role, model)
    return Comparison(
        own=_count(site, images, logits(own, points)),
        shared=_count(site, images, logits({name: model[name].numpy() for name in own}, points)),
        alone=_count(site, images, logits(alone, site.points(images, role))),
    )


def _adapted(site: Site, model: ArrayRecord, federation: Gaussians) -> Counts | None:
    """Do what `fedsight adapt` would with the test images but not their labels, and score that."""
    images = site.data.test
    if len(images) < FEWEST_TO_ADAPT:
        return None
    points = site.points(images, "test images", model)
    head = as_head(discriminant.fit_without_labels(federation, points))
    return _count(site, images, logits(head, points))


def _count(site: Site, images: ImageSet, scores: Matrix) -> Counts:
    return Counts.overall(scores, images.labels, images.groups, seed_of(images, site))
