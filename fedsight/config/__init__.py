"""The settings of a run.

Each is declared once, in its group. Its flag, run-config key, help text and entry in the manual
come from that declaration or are tested against it.
"""

from fedsight.config.common import (
    CLASS_SETTINGS,
    DEFAULT_SITES,
    MANIFEST_SETTINGS,
    READING_SETTINGS,
    CommonSettings,
    Device,
    MethodName,
    Precision,
    SiteSettings,
)
from fedsight.config.fields import absolute_if_folder, key_of
from fedsight.config.quotient import QuotientSettings
from fedsight.config.settings import GROUPS, RunConfig, Settings
from fedsight.config.training import Augmentation, HeadKind, TrainingSettings

__all__ = [
    "CLASS_SETTINGS",
    "DEFAULT_SITES",
    "GROUPS",
    "MANIFEST_SETTINGS",
    "READING_SETTINGS",
    "Augmentation",
    "CommonSettings",
    "Device",
    "HeadKind",
    "MethodName",
    "Precision",
    "QuotientSettings",
    "RunConfig",
    "Settings",
    "SiteSettings",
    "TrainingSettings",
    "absolute_if_folder",
    "key_of",
]
