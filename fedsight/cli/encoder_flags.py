"""The flags by which a command is told which encoder and which head to use."""

import argparse
import logging
from pathlib import Path
from typing import get_args

from fedsight.config import Device, absolute_if_folder
from fedsight.site_file import EncoderChoice, read_site_file

RUN_ENCODER_HELP = (
    "Any encoder for a fedq run; for the others, where theirs is now. Default: the run's."
)

logger = logging.getLogger(__name__)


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


def warn_if_uncalibrated(temperature: float | None) -> None:
    """Tell the user if the run has no temperature for the encoder in use."""
    if temperature is None:
        logger.warning(
            "Warning: no site calibrated this model with this encoder, so its confidences rank "
            "the classes but are not chances of being right."
        )


def _named(name: str) -> EncoderChoice:
    if not name:
        raise argparse.ArgumentTypeError("it is empty")
    return EncoderChoice(encoder=absolute_if_folder(name))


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
