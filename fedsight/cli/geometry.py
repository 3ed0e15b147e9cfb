"""Ask a fedq run how its classes relate. The answer is CSV on standard output."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fedsight.csv_output import write_csv
from fedsight.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from fedsight.arrays import Matrix

Rows = Iterator[tuple[object, ...]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder.")
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--nearest", type=int, metavar="N", help="Each class's N nearest.")
    question.add_argument("--clusters", type=int, metavar="N", help="The classes in N groups.")
    question.add_argument(
        "--transfer",
        nargs="+",
        metavar="CLASS=LABEL",
        help="Give every class the label of the nearest of these.",
    )


def execute(
    run: Path, nearest: int | None, clusters: int | None, transfer: list[str] | None
) -> None:
    """Write the answer to whichever question was asked."""
    from fedsight.artifacts.reading import read_geometry
    from fedsight.quotient.analysis import cluster_classes

    classes, geometry = read_geometry(run)
    if nearest is not None:
        rows = _nearest(classes, geometry, nearest)
    elif clusters is not None:
        groups = cluster_classes(geometry, clusters) + 1
        rows = iter([("class", "cluster"), *zip(classes, groups, strict=True)])
    else:
        rows = _transfer(classes, geometry, transfer or [])
    write_csv(sys.stdout, list(rows))


def _nearest(classes: list[str], geometry: "Matrix", count: int) -> Rows:
    from fedsight.quotient.analysis import nearest_classes

    yield "class", "rank", "neighbour", "similarity"
    for own, neighbours in enumerate(nearest_classes(geometry, count)):
        for rank, other in enumerate(neighbours, start=1):
            yield classes[own], rank, classes[other], f"{geometry[own, other]:.4f}"


def _transfer(classes: list[str], geometry: "Matrix", assignments: list[str]) -> Rows:
    from fedsight.quotient.analysis import transfer_labels

    known = {}
    for assignment in assignments:
        name, _, label = assignment.rpartition("=")
        if name not in classes or not label:
            hint = did_you_mean(name or label, classes)
            raise InputError(f'"{assignment}" is not CLASS=LABEL with a class of this run.{hint}')
        known[classes.index(name)] = label
    yield "class", "label"
    yield from zip(classes, transfer_labels(geometry, known), strict=True)
