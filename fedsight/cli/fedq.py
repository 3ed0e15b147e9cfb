"""FedQ's commands: summarise, update, geometry and compare-encoders."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES
from fedsight.cli.flags import add_encoder_flags, add_setting_flags
from fedsight.config import Device, Settings, key_of
from fedsight.config.common import (
    CLASS_SETTINGS,
    MANIFEST_SETTINGS,
    READING_SETTINGS,
    ManifestSettings,
)
from fedsight.config.site_file import EncoderChoice
from fedsight.core.csv_output import write_csv
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import composed
from fedsight.core.outputs import explaining_write_errors, replacing

if TYPE_CHECKING:
    from fedsight.core.arrays import Matrix


def add_summarise_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight summarise`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder, or a site's copy.")
    text = "The site's class/image folder, or its manifest."
    parser.add_argument("--data", type=Path, required=True, help=text)
    text = "Leave out the images that cannot be read, instead of stopping."
    parser.add_argument("--skip-unreadable", action="store_true", help=text)
    add_setting_flags(parser, ManifestSettings.model_fields)
    parser.add_argument("--name", help="The site's name. Default: that of --data.")
    parser.add_argument("--out", type=Path, required=True, help="The file to write.")
    add_encoder_flags(parser, "The site's frozen encoder.", required=True)
    for key in ("epsilon", "delta", "min-class-images"):
        description = Settings.model_fields[key.replace("-", "_")].description
        text = f"{description} By default, no looser than the run's."
        parser.add_argument(f"--{key}", dest=key, default=argparse.SUPPRESS, metavar="N", help=text)


def execute_summarise(
    run: Path,
    data: Path,
    skip_unreadable: bool,
    name: str | None,
    out: Path,
    choice: EncoderChoice,
    device: Device,
    **flags: str,
) -> None:
    """Write the summary by which a new site joins a finished fedq run."""
    from fedsight.algorithms.fedq.summary import contribute
    from fedsight.datasets.images.decoding import identify_images
    from fedsight.datasets.partition import SiteSplits, note_on_withheld
    from fedsight.datasets.sources.reading import read_site, without_changes_made
    from fedsight.runs.fedq_folder import anchor_files
    from fedsight.runs.reading import read_quotient_card
    from fedsight.runs.resuming import read_settings
    from fedsight.runs.summaries import SiteSummary

    name = name or (data.stem if data.is_file() else data.resolve().name)
    if not name.isprintable():
        raise InputError(f"{name!a} cannot be a site's name. Give one in plain text with --name.")
    card = read_quotient_card(run)
    anchors = anchor_files(run, card, "A summary")
    # The run's columns were those of its own manifest, but its changes to the classes still hold.
    unset = dict.fromkeys(map(key_of, MANIFEST_SETTINGS), "")
    stored = read_settings(run).resolved()
    if stored["min-class-images"] < DEFAULT_MIN_CLASS_IMAGES:  # The run's sites may be artificial.
        unset["min-class-images"] = ""
    settings = Settings.parse(stored | unset | flags).at_sites(real=True)
    disclosure = settings.disclosure
    disclosure.check(card.readout)
    has_own_changes = flags.keys() & map(key_of, CLASS_SETTINGS)
    reading = settings if has_own_changes else without_changes_made(settings, data, card.classes)
    catalogue = read_site(data, card.classes, skip_unreadable, reading)
    for line in (*catalogue.columns, *catalogue.notes):
        print(line)
    images = catalogue.part(catalogue.images, "train")
    if not images:
        raise InputError(f"{data} has no training images. Point --data at the site's own.")
    least = 1 if settings.epsilon else settings.min_class_images
    if note := note_on_withheld(SiteSplits(name, images), card.classes, least):
        if not disclosure.allows(images.labels).any():
            raise InputError(f"{note} That leaves none. Add images, or lower --min-class-images.")
        print(note)
    if out.exists() or not out.absolute().parent.is_dir():
        raise InputError(f"Cannot create {out}. Name a new file, in a folder that exists.")

    from fedsight.models.device import choose_device, unless_emulated
    from fedsight.models.embedding import embed
    from fedsight.models.feature_cache import FeatureCache
    from fedsight.models.loading import load_choice

    encoder = load_choice(choice, card.image_size, card.precision, card.whole_image, card.scales)
    encoder.place_on(choose_device(device))
    encoder.precision = unless_emulated(card.precision, encoder.device)
    contribution = contribute(
        embed(encoder, images.paths, FeatureCache.default()),
        images.labels,
        embed(encoder, anchors, FeatureCache.default(), "anchors"),
        classes=card.classes,
        anchors_id=identify_images(anchors),
        rank=settings.rank,
        readout=card.readout,
        disclosure=disclosure,
    )
    summary = SiteSummary(name, choice.label, contribution)
    with explaining_write_errors(out), replacing(out) as draft:
        size = draft.write_bytes(summary.to_bytes())
    if catalogue.skipped:
        print(f"Skipped as unreadable: {listed(map(str, catalogue.skipped))}.")
    print(f'Wrote the summary of "{summary.site}" to {out} ({size / 1000:,.1f} KB). It holds:')
    for array_name, array in contribution.arrays.items():
        print(f"  {array_name} {array.shape}")


def add_update_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight update`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="The run, beside its RUN.private.")
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--add",
        **many,
        type=Path,
        metavar="FILE",
        help="Summaries that `fedsight summarise` wrote.",
    )
    parser.add_argument("--remove", **many, metavar="SITE", help="Names of sites.")
    text = f"{Settings.model_fields['keep_sites'].description} They join the run's."
    parser.add_argument("--keep-sites", default="", metavar="LIST", help=text)
    parser.add_argument("--out", type=Path, required=True, help="The new run folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")


def execute_update(
    run: Path, add: list[Path], remove: list[str], keep_sites: str, out: Path, overwrite: bool
) -> None:
    """Add sites to a finished fedq run, or remove some, without the others sending again."""
    from fedsight.report.terminal import print_summary
    from fedsight.runs.inference.fedq_update import update
    from fedsight.runs.reading import read_quotient_card

    keep = [composed(name.strip()) for name in keep_sites.split(",") if name.strip()]
    # An update alone takes the anchors and the sums out of a folder of format 1.
    if not (add or remove or keep) and read_quotient_card(run).format_version > 1:
        raise InputError("Nothing would change. Give --add, --remove or --keep-sites.")
    result = update(run, add, remove, keep, out.absolute(), overwrite)
    for name in dict.fromkeys(remove):
        print(f'Removed "{name}".')
    print_summary(result, out.absolute())


def add_geometry_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight geometry`."""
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


def execute_geometry(
    run: Path, nearest: int | None, clusters: int | None, transfer: list[str] | None
) -> None:
    """Ask a fedq run how its classes relate. The answer is CSV on standard output."""
    from fedsight.algorithms.fedq.analysis import cluster_classes
    from fedsight.runs.reading import read_geometry

    classes, geometry = read_geometry(run)
    if nearest is not None:
        rows = _nearest(classes, geometry, nearest)
    elif clusters is not None:
        groups = cluster_classes(geometry, clusters) + 1
        rows = iter([("class", "cluster"), *zip(classes, groups, strict=True)])
    else:
        rows = _transfer(classes, geometry, transfer or [])
    write_csv(sys.stdout, list(rows))


def _nearest(classes: list[str], geometry: "Matrix", count: int) -> Iterator[tuple[object, ...]]:
    from fedsight.algorithms.fedq.analysis import nearest_classes

    yield "class", "rank", "neighbour", "similarity"
    for own, neighbours in enumerate(nearest_classes(geometry, count)):
        for rank, other in enumerate(neighbours, start=1):
            yield classes[own], rank, classes[other], f"{geometry[own, other]:.4f}"


def _transfer(
    classes: list[str], geometry: "Matrix", assignments: list[str]
) -> Iterator[tuple[object, ...]]:
    from fedsight.algorithms.fedq.analysis import transfer_labels

    known = {}
    for assignment in assignments:
        name, _, label = assignment.rpartition("=")
        if name not in classes or not label:
            hint = did_you_mean(name or label, classes)
            raise InputError(f'"{assignment}" is not CLASS=LABEL with a class of this run.{hint}')
        known[classes.index(name)] = label
    yield "class", "label"
    yield from zip(classes, transfer_labels(geometry, known), strict=True)


def add_compare_encoders_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight compare-encoders`."""
    names = {"data", "skip_unreadable", "encoders", "rank", "image_size", "device", "precision"}
    add_setting_flags(parser, {*names, *READING_SETTINGS})


def execute_compare_encoders(**flags: Any) -> None:
    """Measure whether encoders see the classes alike, as CSV on standard output.

    Each pair of encoders gets a row, from their class means over the training images.
    """
    from fedsight.algorithms.fedq.analysis import EncoderComparison, compare_encoders
    from fedsight.algorithms.fedq.summary import class_means
    from fedsight.datasets.sources.reading import read_data

    settings = Settings.parse(flags | {"method": "fedq"})
    if len(set(settings.encoders)) < 2:
        raise InputError("--encoders needs two different names to compare.")
    catalogue = read_data(settings)
    for line in (*catalogue.columns, *catalogue.notes):
        print(line, file=sys.stderr)

    from fedsight.datasets.source_scales import measure_scales
    from fedsight.experiments.fedq.trial import Embedder

    # The comparison may choose an encoder, so a test split that the data brings takes no part.
    images = catalogue.part(catalogue.images, "train")
    embed = Embedder(settings, measure_scales([images.paths], settings))
    means = {
        name: class_means(embed(name, images.paths), images.labels, len(catalogue.classes))
        for name in settings.encoders
    }
    rows: list[list[str]] = [["first", "second", *(f.name for f in fields(EncoderComparison))]]
    for first, second in combinations(means, 2):
        measures = asdict(compare_encoders(means[first], means[second], settings.rank))
        rows.append([first, second, *(f"{value:.3f}" for value in measures.values())])
    write_csv(sys.stdout, rows)
