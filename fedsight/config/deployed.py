"""The settings of a run at partner sites, whose own files decide some of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsight.config.common import READING_SETTINGS
from fedsight.config.fields import key_of
from fedsight.config.settings import Settings
from fedsight.errors import InputError

SIMULATION_ONLY = ("data", *READING_SETTINGS, "sites", "alpha", "device")


def parse_submitted(values: Mapping[str, Any], server_kit: Path) -> Settings:
    """Validate flags or a run config. The kit, which lists the sites, stands in for the data."""
    for key in map(key_of, SIMULATION_ONLY):
        if values.get(key, "") != "":
            raise InputError(
                f"--{key} is for simulations: a partner site's own file names its images, how "
                "they are read, and its device. Leave it out."
            )
    settings = Settings.parse({**values, "data": server_kit})
    if settings.method == "fedq" and settings.readout != "none" and settings.anchors is None:
        raise InputError(
            "The server has no images to take anchors from. Give --anchors a folder of public, "
            "unlabelled images like the sites' own."
        )
    return settings
