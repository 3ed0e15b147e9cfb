"""Adapt a run's model to a new site's images, with a few labels or none, as a new run folder."""

import argparse
from pathlib import Path
from typing import Any

from fedsight.cli.new_site import Job, add_shared_flags, show
from fedsight.config import Device
from fedsight.errors import InputError
from fedsight.site_file import EncoderChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder of ga or plain.")
    parser.add_argument(
        "data",
        metavar="IMAGES",
        help="One site's images: a folder. For labels, a folder of class/image, or a manifest.",
    )
    parser.add_argument("--out", required=True, help="The new run folder.")
    add_shared_flags(parser)


def execute(run: Path, choice: EncoderChoice | None, device: Device, **flags: Any) -> None:
    """Use the labels if the images have any."""
    from fedsight.artifacts.reading import require_statistics

    job = Job.of(run, flags)
    require_statistics(run)
    data = job.settings.data
    if job.has_class_folders() or not data.is_dir():
        catalogue = job.read_labelled()
        if len(sites := [name for name, images in catalogue.sites.items() if images]) > 1:
            raise InputError(
                f"{data} has {len(sites)} sites, and a model is adapted to one. Give it one site's "
                "images, or take them all as one site with --site-column none."
            )
        images = catalogue.images
        with job.opened(images.paths, catalogue.notes, choice, device) as (new_site, writer):
            result = new_site.adapt_to_labels(images, writer)
    else:
        paths, warnings = _unlabelled_images(job)
        with job.opened(paths, warnings, choice, device) as (new_site, writer):
            result = new_site.adapt_without_labels(paths, writer)
    show(result, writer.folder)


def _unlabelled_images(job: Job) -> tuple[list[Path], list[str]]:
    from fedsight.datasets.images.files import images_under
    from fedsight.datasets.images.inspection import find_unreadable
    from fedsight.errors import listed

    data = job.settings.data
    paths, warnings = list(images_under(data)), []
    if any(path.parent != data for path in paths):
        warnings.append(
            f"No labels were used, as no folder directly in {data} is named as one of the classes: "
            f"{listed(job.settings.classes or ())}."
        )
    if job.settings.skip_unreadable and (skipped := find_unreadable(paths)):
        warnings.append(f"Left out as unreadable: {len(skipped):,} of the images.")
        paths = [path for path in paths if path not in skipped]
    return paths, warnings
