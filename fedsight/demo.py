"""The demo: a run on digits, with settings small enough for a laptop."""

from collections.abc import Mapping
from typing import Any

from fedsight.config import Settings
from fedsight.datasets.sources.digits import write_digit_sites
from fedsight.locations import RUNS

_COMMON = {"data": RUNS / "digits"}
# Digits are small, so few pixels will do. A mirrored one is no digit.
_FROZEN = {"holdout": "sepia", "image-size": 64}
_FINE_TUNING = {"holdout": "sepia", "image-size": 32, "rounds": 6, "augment": "none"}
_FEDQ = {"sites": 6, "alpha": 0.3, "image-size": 112, "anchor-count": 128}


def prepare_demo(overrides: Mapping[str, Any]) -> Settings:
    """Write the demo's images unless they are there, and return its settings with these changes."""
    settings = demo_settings(overrides)
    write_digit_sites(settings.data)
    return settings


def demo_settings(overrides: Mapping[str, Any]) -> Settings:
    """Return the demo's settings with these changes."""
    chosen = {key: value for key, value in overrides.items() if value != ""}
    preset = _FEDQ if chosen.get("method") == "fedq" else _FROZEN
    settings = Settings.parse(preset | chosen | _COMMON)
    if settings.method == "fedq" or settings.freeze_encoder:
        return settings
    return Settings.parse(_FINE_TUNING | chosen | _COMMON)


def asks_for_demo(run_config: Mapping[str, Any]) -> bool:
    """Tell whether a Flower run names no data, as a bare `flwr run` does."""
    return not run_config.get("data")
