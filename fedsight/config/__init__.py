"""The settings of a run.

Each is declared once, in its group. Its flag, run-config key, help text and entry in the manual
come from that declaration or are tested against it. `defaults` has the defaults that follow from
other settings, and `Settings` joins the groups and refuses what contradicts itself.
"""

from fedsight.config.defaults import DEFAULT_SITES
from fedsight.config.groups import (
    CLASS_SETTINGS,
    GROUPS,
    MANIFEST_SETTINGS,
    READING_SETTINGS,
    Augmentation,
    Device,
    HeadKind,
    MethodName,
    Precision,
    absolute_if_folder,
    key_of,
)
from fedsight.config.settings import RunConfig, Settings

__all__ = [
    "CLASS_SETTINGS",
    "DEFAULT_SITES",
    "GROUPS",
    "MANIFEST_SETTINGS",
    "READING_SETTINGS",
    "Augmentation",
    "Device",
    "HeadKind",
    "MethodName",
    "Precision",
    "RunConfig",
    "Settings",
    "absolute_if_folder",
    "key_of",
]
