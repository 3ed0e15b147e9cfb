"""A site's scores for the models of `ga` and `plain`, and the counts of any model's logits."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from flwr.app import ArrayRecord, RecordDict
from torch import nn

from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.core.arrays import Arrays, Integers, Matrix
from fedsight.core.seeds import derive_seed
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import identify_images
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.site_scores import SiteScores, TallyRequest, record_name
from fedsight.evaluation.tally import Predictions
from fedsight.training.examples import Examples
from fedsight.training.scoring import Answers, evaluate


def on_evaluate(site: Site, request: RecordDict) -> RecordDict:
    """Score each model in the message, under the name that it came with."""
    reply = RecordDict()
    for name, model in request.array_records.items():
        validation = _answers(site, site.data.validation, "validation images", model)
        test = _answers(site, site.data.test, "test images", model)
        reply[name] = protocol.CandidateReport(
            **validation_report(validation, site.recipe.by_class).model_dump(),
            test_images=len(test),
            test_correct=test.correct,
        ).pack()
        if all(part.logits.isfinite().all() for part in (validation, test)):
            logits = validation.logits.numpy(), test.logits.numpy()
            reply.update(scores_reply(site, request, name, *logits))
    return reply


def _answers(site: Site, images: ImageSet, role: str, model: ArrayRecord) -> Answers:
    """Classify by way of the features, which the site keeps for the review."""
    examples = Examples.of_features(site.features(images, role, model), images.labels)
    head = nn.Sequential(OrderedDict(head=site.network(model).get_submodule("head")))
    return evaluate(head, examples, site.task, site.recipe.batch_size)


def scores_reply(
    site: Site,
    request: RecordDict,
    model: str,
    validation_logits: Matrix | None,
    test_logits: Matrix | None,
    *,
    test_logits_alone: Matrix | None = None,
    margins: Integers | None = None,
    classifier: str = "",
) -> RecordDict:
    """Return the records with the counts of a model's (n, C) logits.

    Until the server has a rule, they are the `margins`, which by default are the validation's.
    """
    data, scores = site.data, SiteScores(margins=margins)

    def predictions(
        images: ImageSet, logits: Matrix | None, rival: Integers | None = None
    ) -> Predictions | None:
        if logits is None or not images:
            return None
        return Predictions(logits, images.labels, images.groups, seed_of(images, site), rival)

    if asked := tally_request(request):
        # Alone, a site has no threshold, so the two would not aim at the same thing.
        alone = None if asked.rule.threshold else test_logits_alone
        test = predictions(
            data.test, test_logits, None if alone is None else site.task.answers(alone)
        )
        scores = SiteScores.of(
            site.task, predictions(data.validation, validation_logits), test, asked
        )
    elif margins is None and validation_logits is not None and data.validation:
        labels, groups = data.validation.labels, data.validation.groups
        scores = SiteScores.to_calibrate(site.task, Predictions(validation_logits, labels, groups))
    reply = RecordDict()
    if test_logits is not None:
        reply.update(protocol.own_test_logits(model, test_logits))
    reply[record_name(model)] = protocol.to_record(replace(scores, classifier=classifier).arrays())
    return reply


def tally_request(request: RecordDict) -> TallyRequest | None:
    """Return the rule under which the server asks for the counts, once it has one."""
    record = request.config_records.get(protocol.RULE)
    return TallyRequest.model_validate_json(str(record[protocol.RULE])) if record else None


def count_right(site: Site, images: ImageSet, logits: Matrix) -> Counts:
    """Count a head's right answers, for a review."""
    return site.task.count_right(logits, images.labels, images.groups, seed_of(images, site))


def own_head_record(site: Site, head: Arrays, counts: Sequence[Integers]) -> ArrayRecord:
    """Return the site's own head, calibrated on counts of images that it was not fitted to."""
    calibration = site.task.fit_calibration(counts)
    return protocol.to_record(head | (calibration.tensors() if calibration else {}))


def seed_of(images: ImageSet, site: Site) -> int:
    """Return a seed that every holder of these images finds, and nobody else."""
    contents = identify_images(images.paths)
    return derive_seed(site.seed, "bootstrap", contents, *images.labels.ravel().tolist())


def validation_report(answers: Answers, by_class: bool) -> protocol.ValidationReport:
    """Return what the server needs to choose among the rounds."""
    return protocol.ValidationReport(
        validation_loss=answers.loss,
        validation_images=len(answers),
        validation_correct=answers.correct,
        validation_images_by_class=answers.by_class(answers.labels) if by_class else None,
        validation_correct_by_class=answers.by_class(answers.right_labels) if by_class else None,
    )
