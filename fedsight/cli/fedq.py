"""FedQ's commands: summarise, update, geometry and compare-encoders."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsight.cli.flags import (
    EncoderDevice,
    Flags,
    Overwrite,
    RunFolder,
    SiteFile,
    chosen_encoder,
    with_settings,
)
from fedsight.config import CLASS_SETTINGS, MANIFEST_SETTINGS, READING_SETTINGS, Settings
from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.names import composed
from fedsight.core.tables import write_csv


@with_settings(*MANIFEST_SETTINGS, *CLASS_SETTINGS, "epsilon", "delta", "min_class_images")
def summarise(
    run: Annotated[Path, Argument(help="The run folder, or a site's copy.")],
    data: Annotated[Path, Option(help="The site's class/image folder, or its manifest.")],
    out: Annotated[Path, Option(help="The file to write.")],
    flags: Flags,
    name: Annotated[str | None, Option(help="The site's name. Default: that of --data.")] = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out the images that cannot be read.")
    ] = False,
    encoder: Annotated[
        str | None,
        Option(metavar="NAME", help="The site's frozen encoder.", rich_help_panel="Encoder"),
    ] = None,
    site_file: SiteFile = None,
    device: EncoderDevice = "auto",
) -> None:
    """Write the summary by which a new site joins a finished fedq run.

    By default, its limits on what it sends are no looser than the run's.
    """
    from fedsight.runs.fedq_summarise import write_summary

    if (choice := chosen_encoder(encoder, site_file)) is None:
        raise InputError("The site's encoder is missing. Give --encoder or --site-file.")
    for line in write_summary(run, data, skip_unreadable, name, out, choice, device, flags):
        print(line)


@with_settings("keep_sites")
def update(
    run: Annotated[Path, Argument(help="The run, beside its RUN.private.")],
    out: Annotated[Path, Option(help="The new run folder.")],
    flags: Flags,
    add: Annotated[
        list[Path] | None,
        Option(metavar="FILE...", help="Summaries that `fedsight summarise` wrote."),
    ] = None,
    remove: Annotated[list[str] | None, Option(metavar="SITE...", help="Names of sites.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Add sites to a finished fedq run, or remove some, without the others sending again.

    The sites in --keep-sites join those that the run keeps already.
    """
    from fedsight.report.documents import write_documents
    from fedsight.report.terminal import print_summary
    from fedsight.runs import fedq_update

    add, remove = add or [], remove or []
    keep = [composed(n.strip()) for n in flags.get("keep-sites", "").split(",") if n.strip()]
    result = fedq_update.update(run, add, remove, keep, out.absolute(), overwrite)
    write_documents(out.absolute())
    for name in dict.fromkeys(remove):
        print(f'Removed "{name}".')
    print_summary(result, out.absolute())


def geometry(
    run: RunFolder,
    nearest: Annotated[int | None, Option(metavar="N", help="Each class's N nearest.")] = None,
    clusters: Annotated[int | None, Option(metavar="N", help="The classes in N groups.")] = None,
    transfer: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=LABEL...", help="Give every class the label of the nearest of these."
        ),
    ] = None,
) -> None:
    """Ask a fedq run how its classes relate. The answer is CSV on standard output."""
    from fedsight.algorithms.fedq import analysis
    from fedsight.runs.reading import read_geometry

    if (nearest, clusters, transfer).count(None) != 2:
        raise InputError("Ask one question. Give either --nearest, --clusters or --transfer.")
    classes, similarity = read_geometry(run)
    rows: list[Sequence[object]]
    if nearest is not None:
        rows = [("class", "rank", "neighbour", "similarity")]
        rows += [
            (classes[own], rank, classes[other], f"{similarity[own, other]:.4f}")
            for own, neighbours in enumerate(analysis.nearest_classes(similarity, nearest))
            for rank, other in enumerate(neighbours, start=1)
        ]
    elif clusters is not None:
        groups = analysis.cluster_classes(similarity, clusters) + 1
        rows = [("class", "cluster"), *zip(classes, groups, strict=True)]
    else:
        labels = analysis.transfer_labels(similarity, _known_labels(transfer or (), classes))
        rows = [("class", "label"), *zip(classes, labels, strict=True)]
    write_csv(sys.stdout, rows)


def _known_labels(assignments: Iterable[str], classes: list[str]) -> dict[int, str]:
    known = {}
    for assignment in assignments:
        name, _, label = assignment.rpartition("=")
        if name not in classes or not label:
            hint = did_you_mean(name or label, classes)
            raise InputError(f'"{assignment}" is not CLASS=LABEL with a class of this run.{hint}')
        known[classes.index(name)] = label
    return known


@with_settings(
    *("data", "skip_unreadable", "encoders", "rank", "image_size", "device", "precision"),
    *READING_SETTINGS,
)
def compare_encoders(flags: Flags) -> None:
    """Measure whether encoders see the classes alike, as CSV on standard output."""
    from fedsight.experiments.encoder_comparison import comparison_table

    write_csv(sys.stdout, comparison_table(Settings.parse(flags | {"method": "fedq"})))
