"""A site's part in FedQ: send one summary, then score the model."""

import numpy as np
from flwr.app import RecordDict

from fedsight import protocol
from fedsight.arrays import Arrays, Matrix
from fedsight.client_app.scoring import scores_reply
from fedsight.client_app.site import Site
from fedsight.datasets.images.decoding import identify_images
from fedsight.evaluation.calibration import loss_curve
from fedsight.quotient import leave_out
from fedsight.quotient.readout import LinearReadout, Scorer, own_prototypes
from fedsight.quotient.summary import contribute


def on_train(site: Site, request: RecordDict) -> RecordDict:
    """Summarise the site's training images."""
    asked = protocol.SummaryRequest.unpack(request[protocol.CONFIG])
    contribution = contribute(
        site.embed(site.data.train.paths, "training images"),
        site.data.train.labels,
        site.embed(site.anchors, "anchors"),
        classes=site.classes,
        anchors_id=identify_images(site.anchors),
        rank=asked.rank,
        readout=asked.readout,
        disclosure=site.settings.disclosure,
    )
    return protocol.pack_contribution(contribution)


def on_evaluate(site: Site, request: RecordDict) -> RecordDict:
    """Test the federation's classifier against the site's own, and help to calibrate it."""
    data, settings = site.data, site.settings
    if settings.readout == "none" or (settings.epsilon is not None and data.train):
        return RecordDict()
    model = protocol.from_record(request.array_records[protocol.ARRAYS])
    anchors = site.embed(site.anchors, "anchors")
    classify = LinearReadout.of(model, anchors)

    test = alone = validation = curve = None
    if data.test:
        embeddings = site.embed(data.test.paths, "test images")
        test = classify(embeddings)
        alone = _classifier_alone(site)(embeddings) if data.train else None
    statistics = protocol.from_record(request.array_records[leave_out.RECORD])
    if data.validation and (statistics or settings.positive is not None):
        validation = classify(site.embed(data.validation.paths, "validation images"))
    # Leaving out one image of a group leaves its near copies in, and the model far too sure.
    elif statistics and data.train and len(np.unique(data.train.groups)) == len(data.train):
        curve = _left_out_loss_curve(site, model, statistics, anchors)
    return scores_reply(
        site,
        request,
        protocol.ARRAYS,
        validation,
        test,
        test_logits_alone=alone,
        losses=curve,
        classifier=site.encoder(frozen=True).fingerprint,
    )


def _left_out_loss_curve(site: Site, model: Arrays, statistics: Arrays, anchors: Matrix) -> Matrix:
    """Score the images of the site's summary, each as if the model had been built without it."""
    train = site.data.train
    shared = np.bincount(train.labels)[train.labels] >= site.settings.min_class_images
    embeddings, labels = site.embed(train.paths, "training images")[shared], train.labels[shared]
    return loss_curve(*leave_out.left_out_scores(embeddings, labels, model, statistics, anchors))


def _classifier_alone(site: Site) -> Scorer:
    # On one site's few images, class means usually measure better than a discriminant.
    train = site.data.train
    return own_prototypes(
        site.embed(train.paths, "training images"), train.labels, len(site.classes)
    )
