"""The commands that use a finished run: predict, export and report."""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from fedsight.cli.flags import (
    RUN_ENCODER_HELP,
    add_encoder_choice,
    add_encoder_flags,
    add_site_flag,
)
from fedsight.config import Device
from fedsight.csv_output import write_csv
from fedsight.errors import InputError, listed, require_extra
from fedsight.progress import report_progress
from fedsight.site_file import EncoderChoice

_NAME_IMAGES = "Name image files, or folders that hold some."

logger = logging.getLogger(__name__)


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight predict`."""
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


def execute_predict(
    run: Path,
    inputs: list[Path],
    top_k: int,
    flag_unfamiliar: bool,
    site: str | None,
    choice: EncoderChoice | None,
    device: Device,
) -> None:
    """Classify images with a run's model, as CSV on standard output: path,label,confidence.

    Rows are written as they come. An input that cannot be read fails the command at the end.
    """
    from fedsight.artifacts.reading import read_result

    if top_k < 1:
        raise InputError(f"--top-k cannot be {top_k}: it must be at least 1.")
    read_result(run)  # Refuse a wrong folder before torch is loaded.
    failures = 0

    def report_error(error: InputError) -> None:
        nonlocal failures
        failures += 1
        logger.error("%s", error)

    paths = [path for given in inputs for path in _images_at(given, report_error)]
    if not paths:
        raise InputError("There is nothing to classify.")

    from fedsight.inference.predictor import CANNOT_FLAG, classify, warn_of_unfamiliar
    from fedsight.inference.stored_model import load_stored_model

    model = load_stored_model(run, choice, device, site)
    if flag_unfamiliar and not model.flags_unfamiliar:
        raise InputError(f"{CANNOT_FLAG} Leave --flag-unfamiliar out.")
    _warn_if_uncalibrated(model.temperature)
    answered, unfamiliar = 0, []

    def rows() -> Iterator[tuple[object, ...]]:
        nonlocal answered
        width = 4 if flag_unfamiliar else 3
        yield ("path", "label", "confidence", "unfamiliar")[:width]
        for done, (path, outcome) in enumerate(classify(model, paths), start=1):
            if not sys.stdout.isatty():  # Rows on the screen show the progress themselves.
                report_progress("Classifying images", done, len(paths))
            if isinstance(outcome, InputError):
                report_error(outcome)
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


def _images_at(path: Path, report_error: Callable[[InputError], None]) -> Iterator[Path]:
    """Yield the images that an argument names."""
    from fedsight.datasets.images.files import images_under

    try:
        if not path.is_dir():
            path.stat()
            yield path
            return
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else "cannot be reached"
        report_error(InputError(f"{path} {cause}. {_NAME_IMAGES}"))
        return

    found = list(images_under(path, report_error))
    yield from found
    if not found:
        report_error(InputError(f"{path} holds no images. {_NAME_IMAGES}"))


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight export`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/model.onnx.")
    add_site_flag(parser)
    add_encoder_choice(parser, RUN_ENCODER_HELP, required=False)


def execute_export(
    run: Path, out: Path | None, site: str | None, choice: EncoderChoice | None
) -> None:
    """Write a run's model as ONNX, with its preprocessing and class names."""
    from fedsight.artifacts import layout
    from fedsight.artifacts.reading import read_result
    from fedsight.outputs import choose_output, explaining_write_errors, replacing

    for module in ("onnx", "onnxscript"):
        require_extra("onnx", module, "fedsight export")
    read_result(run)
    if site is not None and out is None:
        raise InputError(f"{layout.EXPORT} is for the shared model. With --site, give --out too.")
    target = choose_output(out, run / layout.EXPORT)

    from fedsight.inference.export import to_onnx
    from fedsight.inference.stored_model import load_stored_model

    model = load_stored_model(run, choice, "cpu", site)
    _warn_if_uncalibrated(model.temperature)
    with explaining_write_errors(target), replacing(target) as draft:
        size = draft.write_bytes(to_onnx(model))
    print(f"Wrote {target} ({size / 1e6:,.1f} MB).")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight report`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/report.html.")


def execute_report(run: Path, out: Path | None) -> None:
    """Rebuild a run's report.html from its other files."""
    from fedsight.artifacts import layout
    from fedsight.outputs import choose_output
    from fedsight.report.page import write_report

    target = choose_output(out, run / layout.REPORT)
    write_report(run, target)
    print(f"Report: {target}")


def _warn_if_uncalibrated(temperature: float | None) -> None:
    """Tell the user if the run has no temperature for the encoder in use."""
    if temperature is None:
        logger.warning(
            "Warning: no site calibrated this model with this encoder, so its confidences rank "
            "the classes but are not chances of being right."
        )
