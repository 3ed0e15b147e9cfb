"""A site's scores for the models of `ga` and `plain`, and the count of any test."""

from flwr.app import RecordDict

from fedsight import protocol
from fedsight.arrays import Matrix
from fedsight.client_app.site import Site
from fedsight.config import Settings
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import identify_images
from fedsight.evaluation.calibration import loss_curve
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.site_scores import SiteScores, record_name
from fedsight.evaluation.tally import Tally, tally
from fedsight.seeds import derive_seed
from fedsight.training.scoring import Answers, evaluate


def on_evaluate(site: Site, request: RecordDict) -> RecordDict:
    """Score each model in the message, under the name that it came with."""
    asked = protocol.ScoreRequest.unpack(request.config_records.get(protocol.CONFIG, {}))
    validation_examples = site.examples(site.data.validation, "validation images")
    test_examples = site.examples(site.data.test, "test images")
    reply = RecordDict()
    for name, model in request.array_records.items():
        network = site.network(model)
        validation = evaluate(network, validation_examples, site.settings.batch_size)
        test = evaluate(network, test_examples, site.settings.batch_size)
        reply[name] = protocol.CandidateReport(
            **validation_report(validation, site.settings).model_dump(),
            test_images=len(test),
            test_correct=len(test.right_labels),
        ).pack()
        if asked.in_detail and all(part.logits.isfinite().all() for part in (validation, test)):
            scores = _site_scores(site, validation.logits.numpy(), test.logits.numpy())
            reply[record_name(name)] = protocol.to_record(scores.arrays())
    return reply


def _site_scores(site: Site, validation_logits: Matrix, test_logits: Matrix) -> SiteScores:
    test, images = tally_test(site, test_logits) if site.data.test else None, site.data.validation
    if not images:
        return SiteScores(test)
    return SiteScores(
        test,
        loss_curve(validation_logits, images.labels),
        Counts.overall(validation_logits, images.labels, images.groups, seed_of(images, site)),
    )


def tally_test(site: Site, scores: Matrix, scores_alone: Matrix | None = None) -> Tally:
    """Count (n, C) logits for the site's test images."""
    test = site.data.test
    return tally(
        scores,
        test.labels,
        test.groups,
        seed_of(test, site),
        scores_alone=scores_alone,
        by_class=site.settings.min_class_images == 1,
    )


def seed_of(images: ImageSet, site: Site) -> int:
    """Return a seed that every holder of these images finds, and nobody else."""
    contents = identify_images(images.paths)
    return derive_seed(site.settings.seed, "bootstrap", contents, *images.labels.tolist())


def validation_report(answers: Answers, settings: Settings) -> protocol.ValidationReport:
    """Return what the server needs to choose among the rounds."""
    by_class = settings.select_by == "balanced-accuracy"
    return protocol.ValidationReport(
        validation_loss=answers.loss,
        validation_images=len(answers),
        validation_correct=len(answers.right_labels),
        validation_images_by_class=answers.by_class(answers.labels) if by_class else None,
        validation_correct_by_class=answers.by_class(answers.right_labels) if by_class else None,
    )
