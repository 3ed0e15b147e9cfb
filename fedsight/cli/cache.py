"""Show the size of the feature cache, or clear it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--clear", action="store_true", help="Delete the features. It is safe while runs go on."
    )


def execute(clear: bool) -> None:
    """Print where the cache is and how full."""
    from fedsight.models.feature_cache import GIGABYTE, LIMIT_VARIABLE, FeatureCache

    cache = FeatureCache.default()
    if clear:
        cache.clear()
    count, size = cache.usage()
    print(f"Feature cache: {cache.path}")
    print(f"{count:,} feature vectors in {size / 1e6:,.1f} MB")
    print(f"Limit: {cache.max_bytes / GIGABYTE:g} GB, which {LIMIT_VARIABLE} sets")
