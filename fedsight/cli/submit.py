"""Run on a real federation's sites, from its server's machine, and write a run folder."""

import argparse
from pathlib import Path
from typing import Any

from fedsight.cli.flags import add_setting_flags
from fedsight.config.settings import SIMULATION_ONLY
from fedsight.locations import absolute
from fedsight.progress import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = "%(prog)s SERVER_KIT [--method ga|plain|fedq] [SETTING ...]"
    parser.add_argument(
        "kit", type=Path, metavar="SERVER_KIT", help="The folder that `fedsight serve` runs from."
    )
    add_setting_flags(parser, hidden=SIMULATION_ONLY)


def execute(kit: Path, **flags: Any) -> None:
    """Check the flags, and leave the rest to the server, which alone can ask the sites."""
    from fedsight.launch.flower_version import require_deployable_flower

    require_deployable_flower("fedsight submit")

    from fedsight.artifacts.resuming import parse_resumed, submitted_to
    from fedsight.artifacts.writing import choose_run_folder
    from fedsight.deployment.control import submit
    from fedsight.deployment.kits import FederationFile

    kit = absolute(kit).resolve()
    FederationFile.read(kit)
    settings = parse_resumed(flags, submitted_to(kit, flags))
    run_config = {key: value for key, value in settings.to_run_config().items() if key != "data"}
    submit(kit, run_config, choose_run_folder(settings), show=show)
