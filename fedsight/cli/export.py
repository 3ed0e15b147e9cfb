"""Write a run's model as ONNX, with its preprocessing and class names."""

import argparse
from pathlib import Path

from fedsight.cli.encoder_flags import (
    RUN_ENCODER_HELP,
    add_encoder_choice,
    add_site_flag,
    warn_if_uncalibrated,
)
from fedsight.errors import InputError
from fedsight.site_file import EncoderChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/model.onnx.")
    add_site_flag(parser)
    add_encoder_choice(parser, RUN_ENCODER_HELP, required=False)


def execute(run: Path, out: Path | None, site: str | None, choice: EncoderChoice | None) -> None:
    """Refuse what can be refused before torch is loaded, and then export."""
    from fedsight.artifacts import layout
    from fedsight.artifacts.reading import read_result
    from fedsight.errors import require_extra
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
    warn_if_uncalibrated(model.temperature)
    with explaining_write_errors(target), replacing(target) as draft:
        size = draft.write_bytes(to_onnx(model))
    print(f"Wrote {target} ({size / 1e6:,.1f} MB).")
