"""The flags that several commands share: those of the settings, and the choice of encoder."""

import argparse
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedsight.config import GROUPS, Device, absolute_if_folder, key_of
from fedsight.config.common import READING_SETTINGS
from fedsight.config.site_file import EncoderChoice, read_site_file
from fedsight.core.errors import InputError

RUN_ENCODER_HELP = (
    "Any encoder for a fedq run; for the others, where theirs is now. Default: the run's."
)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how data is read, for a command that passes them to `read_data`."""
    add_setting_flags(parser, READING_SETTINGS)


def add_setting_flags(
    parser: argparse.ArgumentParser, only: Container[str] | None = None, hidden: Container[str] = ()
) -> None:
    """Add a flag for each setting, or only some. Values stay text, for the settings to validate."""
    for settings in GROUPS:
        title = (settings.__doc__ or "").rstrip(".")
        group = parser.add_argument_group(title) if only is None else parser
        for name, field in settings.model_fields.items():
            if only is not None and name not in only:
                continue
            default = default_of(field)
            text = f"{field.description} Default: {default}." if default else field.description
            shape: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction}
                if field.annotation is bool
                else {"metavar": _placeholder(name, field)}
            )
            if name == "data":
                shape["action"] = _OneSource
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


def add_encoder_flags(parser: argparse.ArgumentParser, encoder_help: str, required: bool) -> None:
    """Add the choice of encoder, and --device."""
    add_encoder_choice(parser, encoder_help, required)
    parser.add_argument("--device", choices=get_args(Device), default="auto")


def add_encoder_choice(parser: argparse.ArgumentParser, encoder_help: str, required: bool) -> None:
    """Add --encoder and --site-file, which both give `choice`."""
    either = parser.add_mutually_exclusive_group(required=required)
    either.add_argument("--encoder", dest="choice", type=_named, metavar="NAME", help=encoder_help)
    either.add_argument(
        "--site-file",
        dest="choice",
        action=_ReadSiteFile,
        metavar="FILE",
        help="A site.toml that names the site's own model.",
    )


def add_site_flag(parser: argparse.ArgumentParser) -> None:
    """Add --site, which chooses a member's own head."""
    parser.add_argument(
        "--site",
        metavar="NAME",
        help="Use the own model of this site, which took part in the run. Default: the shared one.",
    )


def _placeholder(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    return name.rpartition("_")[2].upper()


def _named(name: str) -> EncoderChoice:
    if not name:
        raise argparse.ArgumentTypeError("it is empty")
    return EncoderChoice(encoder=absolute_if_folder(name))


class _OneSource(argparse.Action):
    # argparse would let a second --data replace the first, and the run would lack its images.
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if hasattr(namespace, self.dest):
            raise InputError(
                "--data is given twice. List several sources in a TOML file, and give that as "
                "--data."
            )
        setattr(namespace, self.dest, values)


class _ReadSiteFile(argparse.Action):
    # As a `type`, argparse would replace the reader's message with its own.
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, read_site_file(Path(str(values))))
