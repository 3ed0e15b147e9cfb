"""Rebuild a run's report.html from its other files."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("--out", type=Path, help="A new file. Default: RUN/report.html.")


def execute(run: Path, out: Path | None) -> None:
    """Write the page, and say where it is."""
    from fedsight.artifacts import layout
    from fedsight.outputs import choose_output
    from fedsight.report.page import write_report

    target = choose_output(out, run / layout.REPORT)
    write_report(run, target)
    print(f"Report: {target}")
