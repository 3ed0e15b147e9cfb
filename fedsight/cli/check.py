"""Count the images by site and class, and find what would spoil a run."""

import argparse
import io
import sys

from fedsight.cli.flags import add_data_flags
from fedsight.config import Settings
from fedsight.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("data", metavar="DATA", help=Settings.model_fields["data"].description)
    add_data_flags(parser)


def execute(**flags: str) -> None:
    """Print the survey, and then fail if a run would stop at an unreadable file."""
    from fedsight.datasets.catalogue import build_catalogue
    from fedsight.datasets.checking import Survey, inspect_entries
    from fedsight.datasets.sources.reading import list_data

    settings = Settings.parse(flags)
    listing = list_data(settings.data, settings.layout, settings)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be UTF-8.
    for line in listing.columns:
        print(line, flush=True)
    build_catalogue(listing)  # It refuses what a run would refuse.
    survey = Survey(listing, *inspect_entries(listing.entries))
    for line in survey.lines():
        print(line)
    if survey.unreadable:
        raise InputError(
            f"{len(survey.unreadable)} of {len(survey.listing.entries)} files cannot be read. "
            "Replace or remove them, or run with --skip-unreadable."
        )
