"""The files for people that are made from a finished run: its model card and its report."""

import logging
from pathlib import Path

from fedsight.core.errors import first_line
from fedsight.core.outputs import explaining_write_errors, replacing
from fedsight.report.model_card import model_card
from fedsight.report.page import write_report_or_warn
from fedsight.runs import layout, reading

logger = logging.getLogger(__name__)


def write_documents(folder: Path) -> None:
    """Write them into the run folder. The run is complete without them, so a failure only warns."""
    target = folder / layout.CARD_TEXT
    try:
        if (folder / layout.MODEL_INFO).exists():
            text = model_card(reading.read_result(folder), reading.read_info(folder))
            with explaining_write_errors(target), replacing(target) as draft:
                draft.write_text(text, encoding="utf-8", errors="replace")
    except Exception as error:
        logger.warning(
            "Warning: the run is stored, but its model card is not (%s).", first_line(error)
        )
    write_report_or_warn(folder)
