"""The files for people that are made from a finished run: its model card and its report."""

import logging
from pathlib import Path

from fedsight.core.errors import first_line
from fedsight.core.files import explaining_write_errors, replacing
from fedsight.report import page
from fedsight.report.model_card import model_card
from fedsight.runs import layout, reading
from fedsight.runs.finished import Run

logger = logging.getLogger(__name__)


def write_documents(folder: Path) -> None:
    """Write them into the run folder. The run is complete without them, so a failure only warns."""
    try:
        if (folder / layout.MODEL_INFO).exists():
            text = model_card(reading.read_result(folder), reading.read_info(folder))
            _write(folder / layout.CARD_TEXT, text)
        write_report(folder, folder / layout.REPORT)
    except Exception as error:
        logger.warning(
            "Warning: the run is stored, but its report is not (%s). Try `fedsight report %s`.",
            first_line(error),
            folder,
        )
    else:
        logger.info("Report: %s", folder / layout.REPORT)


def write_report(folder: Path, target: Path) -> None:
    """Write the report of a finished run."""
    _write(target, page.render(Run.read(folder)))


def _write(target: Path, text: str) -> None:
    with explaining_write_errors(target), replacing(target) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
