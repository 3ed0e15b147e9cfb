"""Add sites to a finished fedq run, or remove some, without the others sending again."""

import argparse
from pathlib import Path

from fedsight.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder, with its private/.")
    many = {"nargs": "+", "action": "extend", "default": []}
    for flag, metavar, kind, text in (
        ("--add", "FILE", Path, "Summaries that `fedsight summarise` wrote."),
        ("--remove", "SITE", str, "Names of sites."),
    ):
        parser.add_argument(flag, metavar=metavar, type=kind, help=text, **many)  # type: ignore[arg-type]
    parser.add_argument("--out", type=Path, required=True, help="The new run folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")


def execute(run: Path, add: list[Path], remove: list[str], out: Path, overwrite: bool) -> None:
    """Rebuild the model from the stored summaries, and show the new federation."""
    from fedsight.inference.fedq_update import update
    from fedsight.report.terminal import summary_lines

    if not add and not remove:
        raise InputError("Nothing would change. Give --add or --remove.")
    result, findings = update(run, add, remove, out.absolute(), overwrite)
    for warning in findings.warnings(result.classes):
        print(f"Warning: {warning}")
    print(*summary_lines(result), f"Run folder: {out.absolute()}", sep="\n")
