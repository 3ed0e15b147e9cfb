"""Classify images with a run's model, as CSV on standard output: path,label,confidence."""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from fedsight.cli.encoder_flags import (
    RUN_ENCODER_HELP,
    add_encoder_flags,
    add_site_flag,
    warn_if_uncalibrated,
)
from fedsight.config import Device
from fedsight.csv_output import write_csv
from fedsight.errors import InputError, listed
from fedsight.progress import report_progress
from fedsight.site_file import EncoderChoice

_MEND = "Name image files, or folders that hold some."

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER", help="Folders are searched."
    )
    parser.add_argument(
        "--top-k",
        type=int,
        default=1,
        metavar="K",
        help="Give an image K rows, the likeliest class first. Default: 1.",
    )
    parser.add_argument(
        "--flag-unfamiliar",
        action="store_true",
        help="Add a column that marks images far from the training images, such as a blank page.",
    )
    add_site_flag(parser)
    add_encoder_flags(parser, RUN_ENCODER_HELP, required=False)


def execute(
    run: Path,
    inputs: list[Path],
    top_k: int,
    flag_unfamiliar: bool,
    site: str | None,
    choice: EncoderChoice | None,
    device: Device,
) -> None:
    """Write rows as images are classified, and fail at the end if anything could not be read."""
    from fedsight.artifacts.reading import read_result

    if top_k < 1:
        raise InputError(f"--top-k cannot be {top_k}: it must be at least 1.")
    read_result(run)  # A wrong folder is refused before torch is loaded, and so is no image.
    failures = 0

    def complain(error: InputError) -> None:
        nonlocal failures
        failures += 1
        logger.error("%s", error)

    paths = [path for given in inputs for path in _images_at(given, complain)]
    if not paths:
        raise InputError("There is nothing to classify.")

    from fedsight.inference.predictor import CANNOT_FLAG, classify, warn_of_unfamiliar
    from fedsight.inference.stored_model import load_stored_model

    model = load_stored_model(run, choice, device, site)
    if flag_unfamiliar and not model.flags_unfamiliar:
        raise InputError(f"{CANNOT_FLAG} Leave --flag-unfamiliar out.")
    warn_if_uncalibrated(model.temperature)
    answered, unfamiliar = 0, []

    def rows() -> Iterator[tuple[object, ...]]:
        nonlocal answered
        width = 4 if flag_unfamiliar else 3
        yield ("path", "label", "confidence", "unfamiliar")[:width]
        for done, (path, outcome) in enumerate(classify(model, paths), start=1):
            if not sys.stdout.isatty():  # Rows on the screen show the progress themselves.
                report_progress("Classifying images", done, len(paths))
            if isinstance(outcome, InputError):
                complain(outcome)
                continue
            confidences, flag = outcome
            answered += 1
            if flag:
                unfamiliar.append(str(path))
            for index in (-confidences).argsort(kind="stable")[:top_k]:
                row = path, model.classes[index], f"{confidences[index]:.4f}", str(flag).lower()
                yield row[:width]

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # File names need not be UTF-8.
    write_csv(sys.stdout, rows())
    if unfamiliar:
        hint = "" if flag_unfamiliar else " --flag-unfamiliar marks them in the CSV."
        warn_of_unfamiliar(len(unfamiliar), answered, f"See {listed(unfamiliar, most=3)}.{hint}")
    if failures:
        raise InputError(f"No row for {failures} of the inputs, for the reasons above.")


def _images_at(path: Path, complain: Callable[[InputError], None]) -> Iterator[Path]:
    """Yield the images that an argument names."""
    from fedsight.datasets.images.files import images_under

    try:
        if not path.is_dir():
            path.stat()
            yield path
            return
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else "cannot be reached"
        complain(InputError(f"{path} {cause}. {_MEND}"))
        return

    found = list(images_under(path, complain))
    yield from found
    if not found:
        complain(InputError(f"{path} holds no images. {_MEND}"))
