"""Flags that are made from the settings' declarations."""

import argparse
from collections.abc import Container
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedsight.config import GROUPS, key_of
from fedsight.config.common import READING_SETTINGS


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how data is read, for a command that passes them to `read_data`."""
    add_setting_flags(parser, READING_SETTINGS)


def add_setting_flags(
    parser: argparse.ArgumentParser, only: Container[str] | None = None, hidden: Container[str] = ()
) -> None:
    """Add a flag for each setting, or only some. Values stay text, for the settings to judge."""
    for settings in GROUPS:
        title = (settings.__doc__ or "").rstrip(".")
        group = parser.add_argument_group(title) if only is None else parser
        for name, field in settings.model_fields.items():
            if only is not None and name not in only:
                continue
            default = default_of(field)
            text = f"{field.description} Default: {default}." if default else field.description
            shape = (
                {"action": argparse.BooleanOptionalAction}
                if field.annotation is bool
                else {"metavar": _placeholder(name, field)}
            )
            group.add_argument(
                f"--{key_of(name)}",
                dest=key_of(name),
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS if name in hidden else text,
                **shape,
            )


def default_of(field: FieldInfo) -> str:
    """Return a setting's default as a user would type it, or "" if it has none."""
    # Where the default depends on other settings, the description says how.
    if field.is_required() or field.default is None or "Unset:" in (field.description or ""):
        return ""
    if isinstance(field.default, tuple):
        return ",".join(field.default)
    return str(field.default).lower() if field.annotation is bool else str(field.default)


def _placeholder(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    return name.rpartition("_")[2].upper()
