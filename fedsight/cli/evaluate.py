"""Score a run's model on a site's labelled images, and write result.json and report.html."""

import argparse
from pathlib import Path
from typing import Any

from fedsight.cli.encoder_flags import add_site_flag
from fedsight.cli.new_site import Job, add_shared_flags, show
from fedsight.config import Device
from fedsight.site_file import EncoderChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument(
        "data", metavar="DATA", help="A folder of class/image or site/class/image, or a manifest."
    )
    parser.add_argument("--out", help="A folder for the scores. Default: a new one under runs/.")
    add_site_flag(parser)
    add_shared_flags(parser)


def execute(
    run: Path, site: str | None, choice: EncoderChoice | None, device: Device, **flags: Any
) -> None:
    """Score each site of the data: on its test split if it brings one, and else on all of it."""
    from fedsight.datasets.partition import held_out_images

    job = Job.of(run, flags)
    catalogue = job.read_labelled()
    sites = {name: images for name, images in catalogue.sites.items() if images}
    tests = {
        name: held_out_images(catalogue, images)
        for name, images in (sites or {job.settings.data.name: catalogue.images}).items()
    }
    paths = [path for images in tests.values() for path in images.paths]
    warnings = list(catalogue.notes)
    if len(paths) < len(catalogue.images):
        warnings.append("The data brings a test split, so its other images are not scored.")
    with job.opened(paths, warnings, choice, device, site) as (new_site, writer):
        result = new_site.evaluate(tests, writer)
    show(result, writer.folder)
