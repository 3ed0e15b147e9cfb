"""The commands that write a file from a finished run: export and report."""

import argparse
from pathlib import Path

from fedsight.cli.flags import (
    RUN_ENCODER_HELP,
    add_encoder_choice,
    add_site_flag,
)
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, require_extra


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight export`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/model.onnx.")
    add_site_flag(parser)
    add_encoder_choice(parser, RUN_ENCODER_HELP, required=False)


def execute_export(
    run: Path, out: Path | None, site: str | None, choice: EncoderChoice | None
) -> None:
    """Write a run's model as ONNX, with its preprocessing, its threshold and its model card."""
    from fedsight.core.outputs import choose_output, explaining_write_errors, replacing
    from fedsight.report.cautions import cautions_of
    from fedsight.report.run import Run
    from fedsight.runs import layout
    from fedsight.runs.model_card import model_card
    from fedsight.runs.reading import read_origin

    for module in ("onnx", "onnxscript"):
        require_extra("onnx", module, "fedsight export")
    result = read_origin(run)
    if result.cautions is None:
        result.cautions = cautions_of(Run.read(run))
    if site is not None and out is None:
        raise InputError(f"{layout.EXPORT} is for the shared model. With --site, give --out too.")
    target = choose_output(out, run / layout.EXPORT)

    from fedsight.runs.inference.export import to_onnx
    from fedsight.runs.inference.predictor import warn_of_what_it_lacks
    from fedsight.runs.inference.stored_model import load_stored_model, own_encoder

    model = load_stored_model(run, choice, "cpu", site)
    warn_of_what_it_lacks(model)
    encoder = (choice or own_encoder(run, model.card)).label if result.one_shot else None
    card = model_card(result, model.card, encoder, model.encoder.fingerprint, site)
    with explaining_write_errors(target), replacing(target) as draft:
        size = draft.write_bytes(to_onnx(model, card))
    print(f"{card}\nWrote {target} ({size / 1e6:,.1f} MB), with this card in it.")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight report`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/report.html.")


def execute_report(run: Path, out: Path | None) -> None:
    """Rebuild a run's report.html from its other files."""
    from fedsight.core.outputs import choose_output
    from fedsight.report.page import write_report
    from fedsight.runs import layout

    target = choose_output(out, run / layout.REPORT)
    write_report(run, target)
    print(f"Report: {target}")
