"""Whether encoders see the classes alike, as FedQ needs them to."""

import logging
from dataclasses import asdict, fields
from itertools import combinations

from fedsight.algorithms.fedq.analysis import EncoderComparison, compare_encoders
from fedsight.algorithms.fedq.summary import class_means
from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError
from fedsight.experiments.fedq_trial import encoder_of
from fedsight.models.embedding import embed
from fedsight.runs.data import catalogue_of, scales_of

logger = logging.getLogger(__name__)


def comparison_table(settings: Settings) -> list[list[str]]:
    """Return a row for each pair of encoders, from their class means over the training images."""
    if len(set(settings.encoders)) < 2:
        raise InputError("--encoders needs two different names to compare.")
    catalogue = catalogue_of(settings)
    settings.task_for(catalogue.classes, catalogue.images.has_findings)  # It refuses findings.
    for line in (*catalogue.columns, *catalogue.notes):
        logger.info("%s", line)

    # The comparison may choose an encoder, so a test split that the data brings takes no part.
    images = catalogue.part(catalogue.images, "train")
    scales, means = scales_of([images.paths], settings), {}
    for name in settings.encoders:
        features = embed(encoder_of(settings, EncoderChoice(encoder=name), scales), images.paths)
        means[name] = class_means(features, images.labels, len(catalogue.classes))
    rows: list[list[str]] = [["first", "second", *(f.name for f in fields(EncoderComparison))]]
    for first, second in combinations(means, 2):
        measures = asdict(compare_encoders(means[first], means[second], settings.rank))
        rows.append([first, second, *(f"{value:.3f}" for value in measures.values())])
    return rows
