"""A site's round of `ga` or `plain`."""

import math
from dataclasses import replace

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict
from torch import nn

from fedsight.algorithms.colours import COLOURS
from fedsight.algorithms.discriminant import SiteSums, as_head, pool
from fedsight.client_app.scoring import validation_report
from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.core.errors import RefusalError
from fedsight.core.seeds import derive_seed
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import first_by_content
from fedsight.models.classifier import get_weights, set_weights
from fedsight.models.embedding import altered_view
from fedsight.training.loop import TrainingOutcome, train
from fedsight.training.scoring import Answers, evaluate

_MOST_VIEWS = 200


def on_train(site: Site, request: RecordDict) -> RecordDict:
    """Validate the incoming model, train it, and return it with the losses that GA needs."""
    asked = protocol.TrainRequest.unpack(request[protocol.CONFIG])
    if asked.head_only:
        site = replace(site, recipe=site.head_recipes[asked.send_sums])
    recipe, data = site.recipe, site.data
    network = site.network(request.array_records[protocol.ARRAYS])

    def score(images: ImageSet, role: str) -> Answers:
        return evaluate(network, site.examples(images, role), site.task, recipe.batch_size)

    validation = _few(data.validation) if recipe.base.refits_head else data.validation
    incoming, gap_images = score(validation, "validation images"), _gap_images(site, validation)
    before = None
    if asked.measure_gap:
        before = incoming if gap_images is validation else score(gap_images, "images")

    reply = RecordDict()
    if recipe.base.closed_form:
        # A head that fine-tuning will change is not worth the encoding of views.
        sums = sums_of(site, with_views=not asked.head_only)
        # The head that the site would fit alone gives GA its gap, and is not part of the model.
        set_weights(network, as_head(pool([sums], [1])))
        effort = TrainingOutcome(steps=1, loss=score(data.train, "training images").loss)
        if asked.send_sums:
            reply[protocol.SUMS] = _with_colours(site, sums)
    else:
        effort = _descend(site, network, request, asked.server_round)

    losses = {}
    if before is not None:
        after = score(gap_images, "images")
        losses = {"loss_before": before.loss, "loss_after": after.loss}
        if recipe.step_damping:
            losses["gap_error"] = _standard_error(before.losses - after.losses)
    shares_counts = recipe.base.shares_class_counts
    reply[protocol.ARRAYS] = protocol.to_record(get_weights(network))
    reply[protocol.METRICS] = protocol.TrainReport(
        **validation_report(incoming, recipe.by_class).model_dump() | losses,
        num_examples=len(data.train),
        local_steps=effort.steps,
        train_loss=effort.loss,
        class_counts=incoming.by_class(torch.tensor(data.train.labels)) if shares_counts else None,
    ).pack()
    return reply


def on_sums(site: Site, request: RecordDict) -> RecordDict:
    """Sum the training images' features: in the model that came, or else the frozen encoder's."""
    asked = protocol.SumsRequest.unpack(request.config_records.get(protocol.CONFIG, {}))
    sums = sums_of(site, request.array_records.get(protocol.ARRAYS), asked.with_views)
    return RecordDict({protocol.SUMS: _with_colours(site, sums)})


def _with_colours(site: Site, sums: SiteSums) -> ArrayRecord:
    return protocol.to_record({**sums.arrays, COLOURS: site.colours(site.data.train)})


def _descend(
    site: Site, network: nn.Module, request: RecordDict, server_round: int
) -> TrainingOutcome:
    correction = protocol.from_record(request.array_records.get(protocol.CORRECTION, ArrayRecord()))
    return train(
        network,
        site.examples(site.data.train, "training images", site.recipe.augment),
        site.task,
        site.recipe.training_in(server_round),
        derive_seed(site.seed, "train", site.data.name, str(server_round)),
        {name: torch.from_numpy(values) for name, values in correction.items()},
    )


def sums_of(site: Site, model: ArrayRecord | None = None, with_views: bool = False) -> SiteSums:
    """Sum the training images' features. A tuned model needs only the means, but for its head."""
    if not site.sends_sums:
        raise RefusalError("its limits do not allow it to send the sums of its features.")
    images = site.data.train
    points = site.points(images, "training images", model)
    if model and with_views:
        views = site.altered_points(images, model)
        return SiteSums.with_views(points, views, images.labels, site.task.outputs)
    changes = None if model else points[:0]
    if with_views:
        some = first_by_content(images.paths, _MOST_VIEWS)
        views = site.embed([images.paths[i] for i in some], "altered views", altered_view)
        changes = site.recipe.classifier.head_input(views) - points[some]
    return SiteSums.of(points, images.labels, site.task.outputs, changes)


def _few(images: ImageSet) -> ImageSet:
    """Return at most the images that a round of `refit` scores, from all over the set."""
    count = min(len(images), protocol.MOST_ROUND_VALIDATION)
    return images.take(np.arange(count) * len(images) // max(count, 1))


def _gap_images(site: Site, validation: ImageSet) -> ImageSet:
    """Return the images on which the site compares the global model with its own."""
    train = _few(site.data.train) if site.recipe.base.refits_head else site.data.train
    if site.recipe.base.closed_form:
        # The site's own head rules out a class that it lacks, at a loss that would swamp the gap.
        validation = validation.of_classes(train.class_sizes(len(site.task.classes)) > 0)
    return validation if site.recipe.gap_on_validation and validation else train


def _standard_error(values: torch.Tensor) -> float:
    """Return that of the values' mean. A single value may be all noise."""
    return float(values.std() / math.sqrt(len(values)) if len(values) > 1 else values.abs().sum())
