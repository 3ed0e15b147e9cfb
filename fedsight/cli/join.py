"""Take part in a real federation as a site, until stopped."""

import argparse
from pathlib import Path

from fedsight.locations import absolute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "kit", type=Path, metavar="SITE_KIT", help="The folder that the server's operator sent you."
    )


def execute(kit: Path) -> None:
    """Check the kit, the site's file and its images, and then connect."""
    from fedsight.launch.flower_version import require_deployable_flower

    require_deployable_flower("fedsight join")

    from fedsight.datasets.own_images import describe_own_images
    from fedsight.deployment.connection_check import ConnectionCheck
    from fedsight.deployment.service import say
    from fedsight.deployment.site import join
    from fedsight.site_file import FILE_NAME, read_partner_file

    kit = absolute(kit).resolve()
    connection = ConnectionCheck(kit)
    say(describe_own_images(read_partner_file(kit / FILE_NAME)))
    join(kit, connection)
