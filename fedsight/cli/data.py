"""The commands that look after data: check and cache."""

import argparse

from fedsight.cli.flags import add_data_flags, add_setting_flags
from fedsight.config import Settings
from fedsight.config.common import CLASS_SETTINGS
from fedsight.core.errors import InputError


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight check`."""
    parser.add_argument("data", metavar="DATA", help=Settings.model_fields["data"].description)
    add_data_flags(parser)
    add_setting_flags(parser, CLASS_SETTINGS)


def execute_check(**flags: str) -> None:
    """Count the images by site and class, and find what would spoil a run.

    After printing the findings, it fails if a run would stop at an unreadable file.
    """
    from fedsight.datasets.catalogue import build_catalogue
    from fedsight.datasets.checking import Survey, inspect_entries
    from fedsight.datasets.sources.reading import list_data

    settings = Settings.parse(flags)
    listing = list_data(settings.data, settings.layout, settings)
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


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight cache`."""
    parser.add_argument(
        "--clear", action="store_true", help="Delete the features. It is safe while runs go on."
    )


def execute_cache(clear: bool) -> None:
    """Show the size of the feature cache, or clear it."""
    from fedsight.models.feature_cache import GIGABYTE, LIMIT_VARIABLE, FeatureCache

    cache = FeatureCache.default()
    if clear:
        cache.clear()
    count, size = cache.usage()
    print(f"Feature cache: {cache.path}")
    print(f"{count:,} feature vectors in {size / 1e6:,.1f} MB")
    print(f"Limit: {cache.max_bytes / GIGABYTE:g} GB, which {LIMIT_VARIABLE} sets")
