"""A run's model as one ONNX file, which carries its model card."""

from pathlib import Path

from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, require_extra
from fedsight.core.files import choose_output, explaining_write_errors, replacing
from fedsight.report.model_card import model_card
from fedsight.runs import layout
from fedsight.runs.cautions import cautions_of
from fedsight.runs.finished import Run
from fedsight.runs.reading import read_origin


def write_export(
    run: Path, out: Path | None, site: str | None, choice: EncoderChoice | None
) -> str:
    """Write the file, and return its card and its place. A wrong call is refused without torch."""
    for module in ("onnx", "onnxscript"):
        require_extra("onnx", module, "fedsight export")
    result = read_origin(run)
    if result.cautions is None:
        result.cautions = cautions_of(Run.read(run))
    if site is not None and out is None:
        raise InputError(f"{layout.EXPORT} is for the shared model. With --site, give --out too.")
    target = choose_output(out, run / layout.EXPORT)

    from fedsight.runs.export import to_onnx
    from fedsight.runs.model import load_stored_model

    model = load_stored_model(run, choice, "cpu", site)
    model.warn_of_what_it_lacks()
    label = model.encoder_name if result.one_shot else None
    card = model_card(result, model.info, label, model.fingerprint, site)
    with explaining_write_errors(target), replacing(target) as draft:
        size = draft.write_bytes(to_onnx(model, card))
    return f"{card}\nWrote {target} ({size / 1e6:,.1f} MB), with this card in it."
