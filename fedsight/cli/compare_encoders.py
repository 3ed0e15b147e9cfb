"""Measure whether encoders see the classes alike, as CSV on standard output."""

import argparse
import sys
from dataclasses import asdict, fields
from itertools import combinations
from typing import Any

from fedsight.cli.flags import add_setting_flags
from fedsight.config import Settings
from fedsight.config.common import READING_SETTINGS
from fedsight.csv_output import write_csv
from fedsight.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    names = {"data", "skip_unreadable", "encoders", "rank", "image_size", "device", "precision"}
    add_setting_flags(parser, {*names, *READING_SETTINGS})


def execute(**flags: Any) -> None:
    """Write a row for each pair of encoders, from their class means over the training images."""
    from fedsight.datasets.sources.reading import read_data
    from fedsight.quotient.analysis import EncoderComparison, compare_encoders
    from fedsight.quotient.summary import class_means

    settings = Settings.parse(flags | {"method": "fedq"})
    if len(set(settings.encoders)) < 2:
        raise InputError("--encoders needs two different names to compare.")
    catalogue = read_data(settings)
    for line in (*catalogue.columns, *catalogue.notes):
        print(line, file=sys.stderr)

    from fedsight.experiments.fedq.trial import Embedder

    # The comparison may choose an encoder, so a test split that the data brings takes no part.
    embed, images = Embedder(settings), catalogue.part(catalogue.images, "train")
    means = {
        name: class_means(embed(name, images.paths), images.labels, len(catalogue.classes))
        for name in settings.encoders
    }
    rows: list[list[str]] = [["first", "second", *(f.name for f in fields(EncoderComparison))]]
    for first, second in combinations(means, 2):
        measures = asdict(compare_encoders(means[first], means[second], settings.rank))
        rows.append([first, second, *(f"{value:.3f}" for value in measures.values())])
    write_csv(sys.stdout, rows)
