"""Run a real federation's server, until it is stopped."""

import argparse
from pathlib import Path

from fedsight.locations import absolute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "kit",
        type=Path,
        metavar="SERVER_KIT",
        help="The folder `server` among the kits.",
    )
    parser.add_argument(
        "--listen",
        metavar="[ADDRESS:]PORT",
        help="Where to listen, as behind a forwarded port. Unset: the kit's port on every address.",
    )


def execute(kit: Path, listen: str | None) -> None:
    """Start the SuperLink and its proxy."""
    from fedsight.launch.flower_version import require_deployable_flower

    require_deployable_flower("fedsight serve")

    from fedsight.deployment.proxy import ListenAddress
    from fedsight.deployment.server import serve

    serve(absolute(kit).resolve(), None if listen is None else ListenAddress.parse(listen))
