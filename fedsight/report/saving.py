"""Writing the report into a run folder."""

import logging
from pathlib import Path

from fedsight.artifacts import layout
from fedsight.errors import first_line
from fedsight.outputs import explaining_write_errors, replacing

logger = logging.getLogger(__name__)


def write_report(folder: Path, target: Path) -> None:
    """Write the report of a finished run."""
    # Imported here so that a command which only reserves a run folder does not wait for scipy.
    from fedsight.report.page import render
    from fedsight.report.run import Run

    page = render(Run.read(folder))
    with explaining_write_errors(target), replacing(target) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def write_report_or_warn(folder: Path) -> None:
    """Write a run's own report. The run is complete without it, so no failure here may end it."""
    try:
        write_report(folder, folder / layout.REPORT)
    except Exception as error:
        logger.warning(
            "Warning: the run is stored, but its report is not (%s). Try `fedsight report %s`.",
            first_line(error),
            folder,
        )
    else:
        logger.info("Report: %s", folder / layout.REPORT)
