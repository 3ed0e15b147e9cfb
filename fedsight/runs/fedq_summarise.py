"""The summary by which a new site joins a finished FedQ run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES
from fedsight.algorithms.fedq.summary import contribute
from fedsight.config import CLASS_SETTINGS, MANIFEST_SETTINGS, Device, Settings, key_of
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.files import explaining_write_errors, replacing
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.partition import SiteSplits, withhold_small_classes
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import read_data, without_changes_made
from fedsight.runs.fedq import anchor_files
from fedsight.runs.reading import read_quotient_info
from fedsight.runs.resuming import read_settings
from fedsight.runs.summaries import SiteSummary


def write_summary(
    run: Path,
    data: Path,
    skip_unreadable: bool,
    name: str | None,
    out: Path,
    choice: EncoderChoice,
    device: Device,
    flags: dict[str, Any],
) -> Iterator[str]:
    """Write a site's summary to `out`, and yield the lines that tell the user of it."""
    name = name or (data.stem if data.is_file() else data.resolve().name)
    if not name.isprintable():
        raise InputError(f"{name!a} cannot be a site's name. Give one in plain text with --name.")
    info = read_quotient_info(run)
    anchors = anchor_files(run, info, "A summary")
    # The run's columns were those of its own manifest, but its changes to the classes still hold.
    unset = dict.fromkeys(map(key_of, MANIFEST_SETTINGS), "")
    stored = read_settings(run).resolved()
    if stored["min-class-images"] < DEFAULT_MIN_CLASS_IMAGES:  # The run's sites may be artificial.
        unset["min-class-images"] = ""
    settings = Settings.parse(stored | unset | flags).at_sites(real=True)
    disclosure = settings.disclosure
    disclosure.check(info.readout)
    has_own_changes = flags.keys() & map(key_of, CLASS_SETTINGS)
    source = Source.of(data, settings).as_one_site()
    source = replace(
        source, classes=tuple(info.classes), has_findings=False, skip_unreadable=skip_unreadable
    )
    catalogue = read_data(source if has_own_changes else without_changes_made(source))
    yield from (*catalogue.columns, *catalogue.notes)
    images = catalogue.part(catalogue.images, "train")
    if not images:
        raise InputError(f"{data} has no training images. Point --data at the site's own.")
    least = 1 if settings.epsilon else settings.min_class_images
    if note := withhold_small_classes(SiteSplits(name, images), info.classes, least)[1]:
        if not disclosure.allows(images.labels).any():
            raise InputError(f"{note} That leaves none. Add images, or lower --min-class-images.")
        yield note
    if out.exists() or not out.absolute().parent.is_dir():
        raise InputError(f"Cannot create {out}. Name a new file, in a folder that exists.")

    from fedsight.models.device import choose_device, unless_emulated
    from fedsight.models.embedding import embed
    from fedsight.models.loading import load_encoder
    from fedsight.models.spec import EncoderSpec

    spec = EncoderSpec(choice, info.image_size, info.whole_image, info.scales, frames=info.frames)
    encoder = load_encoder(spec)
    encoder.place_on(choose_device(device))
    encoder.precision = unless_emulated(info.precision, encoder.device)
    contribution = contribute(
        embed(encoder, images.paths),
        images.labels,
        embed(encoder, anchors, "anchors"),
        classes=info.classes,
        anchors_id=identify_images(anchors),
        rank=settings.rank,
        readout=info.readout,
        disclosure=disclosure,
    )
    summary = SiteSummary(name, choice.label, contribution)
    with explaining_write_errors(out), replacing(out) as draft:
        size = draft.write_bytes(summary.to_bytes())
    if catalogue.skipped:
        yield f"Skipped as unreadable: {listed(map(str, catalogue.skipped))}."
    yield f'Wrote the summary of "{summary.site}" to {out} ({size / 1000:,.1f} KB). It holds:'
    for array_name, array in contribution.arrays.items():
        yield f"  {array_name} {array.shape}"
