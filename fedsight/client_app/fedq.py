"""A site's part in FedQ: send one summary, then score the model and choose its own head."""

from flwr.app import RecordDict

from fedsight.algorithms.fedq.own_head import FOLDS, OwnHead, choose_own_head
from fedsight.algorithms.fedq.readout import LinearReadout, Scorer, has_sums, pooled_in
from fedsight.algorithms.fedq.summary import class_means, contribute
from fedsight.client_app.scoring import count_right, own_head_record, scores_reply
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.core.arrays import Arrays, Integers, Matrix
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.partition import assign_folds
from fedsight.evaluation.review import SiteReview


def on_train(site: Site, request: RecordDict) -> RecordDict:
    """Summarise the site's training images."""
    asked = protocol.SummaryRequest.unpack(request[protocol.CONFIG])
    contribution = contribute(
        site.embed(site.data.train.paths, "training images"),
        site.data.train.labels,
        site.embed(site.anchors, "anchors"),
        classes=site.task.classes,
        anchors_id=identify_images(site.anchors),
        rank=asked.rank,
        readout=asked.readout,
        disclosure=site.disclosure,
    )
    return protocol.pack_contribution(contribution)


def on_evaluate(site: Site, request: RecordDict) -> RecordDict:
    """Test the federation's classifier against the site's own, and help to calibrate it."""
    data = site.data
    if site.readout == "none" or site.is_noised:
        return RecordDict()
    model = protocol.from_record(request.array_records[protocol.ARRAYS])
    is_test = protocol.RULE in request  # Its head must be the one that the run stores.
    anchors = (site.in_float32() if is_test else site).embed(site.anchors, "anchors")
    classify = LinearReadout.of(model, anchors).folded(anchors)

    test = alone = validation = margins = None
    if data.test:
        embeddings = site.features(data.test, "test images")
        test = classify(embeddings)
        alone = _classifier_alone(site)(embeddings) if data.train else None
    if data.validation and (has_sums(model) or site.task.positive):
        validation = classify(site.embed(data.validation.paths, "validation images"))

    about_own_head = RecordDict()
    # The later messages, which test under a rule, are about the shared model only.
    if data.train and has_sums(model) and not is_test:
        asked = protocol.OwnHeadRequest.unpack(request[protocol.CONFIG])
        own, unseen = _own_head(site, model, anchors, asked.in_model)
        margins = None if data.validation else unseen.get("shared")
        counts = [unseen[own.choice]] if unseen else []
        about_own_head[protocol.OWN_HEAD] = own_head_record(site, own.tensors, counts)
        if kept_back := (asked.has_own_test and data.test) or data.validation:
            review = _review(site, own, kept_back)
            about_own_head[protocol.REVIEW] = protocol.to_record(review.arrays())
    scores = scores_reply(
        site,
        request,
        protocol.ARRAYS,
        validation,
        test,
        test_logits_alone=alone,
        margins=margins,
        classifier=site.encoder(frozen=True).fingerprint,
    )
    return RecordDict({**scores, **about_own_head})


def _own_head(
    site: Site, model: Arrays, anchors: Matrix, in_model: bool
) -> tuple[OwnHead, dict[str, Integers]]:
    """Choose by the images of the site's summary, and count each candidate's unseen margins."""
    train = site.data.train
    shared = site.disclosure.allows(train.labels)
    embeddings, train = site.embed(train.paths, "training images")[shared], train.where(shared)
    folds = assign_folds(train, FOLDS, site.seed)  # A group's images stay in one fold.
    own = choose_own_head(pooled_in(model, anchors), embeddings, train.labels, folds, in_model)
    return own, {
        name: site.task.calibration_counts(logits, train.labels)
        for name, logits in own.logits.items()
    }


def _review(site: Site, own: OwnHead, images: ImageSet) -> SiteReview:
    embeddings = site.features(images, "kept-back images")
    counts = {
        name: count_right(site, images, own.candidates[name](embeddings))
        for name in dict.fromkeys((own.choice, "shared", "alone"))
    }
    return SiteReview(own=counts[own.choice], shared=counts["shared"], alone=counts["alone"])


def _classifier_alone(site: Site) -> Scorer:
    """Return the paper's Local-Only, which is the site's own class means."""
    train = site.data.train
    embeddings = site.embed(train.paths, "training images")
    means = class_means(embeddings, train.labels, len(site.task.classes))
    return LinearReadout.of_prototypes(means)
