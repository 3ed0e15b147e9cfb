"""Write the summary by which a new site joins a finished fedq run."""

import argparse
from pathlib import Path

from fedsight.cli.encoder_flags import add_encoder_flags
from fedsight.cli.flags import add_setting_flags
from fedsight.config import Device, Settings, key_of
from fedsight.config.common import ManifestSettings
from fedsight.errors import InputError, listed
from fedsight.site_file import EncoderChoice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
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
        text = f"{description} Default: the run's."
        parser.add_argument(f"--{key}", dest=key, default=argparse.SUPPRESS, metavar="N", help=text)


def execute(
    run: Path,
    data: Path,
    skip_unreadable: bool,
    name: str | None,
    out: Path,
    choice: EncoderChoice,
    device: Device,
    **flags: str,
) -> None:
    """Embed the site's images and the run's anchors, and write what a run's site would send."""
    from fedsight.artifacts.reading import anchor_files, read_quotient_card
    from fedsight.artifacts.resuming import read_settings
    from fedsight.artifacts.summaries import SiteSummary
    from fedsight.datasets.images.decoding import identify_images
    from fedsight.datasets.sources.reading import read_site
    from fedsight.quotient.summary import contribute

    name = name or (data.stem if data.is_file() else data.resolve().name)
    if not name.isprintable():
        raise InputError(f"{name!a} cannot be a site's name. Give one in plain text with --name.")
    card = read_quotient_card(run)
    # The run's columns were those of its own manifest.
    unset = dict.fromkeys(map(key_of, ManifestSettings.model_fields), "")
    settings = Settings.parse(read_settings(run).resolved() | unset | flags)
    disclosure = settings.disclosure
    disclosure.check(card.readout)
    catalogue = read_site(data, card.classes, skip_unreadable, settings)
    for line in (*catalogue.columns, *catalogue.notes):
        print(line)
    images, anchors = catalogue.part(catalogue.images, "train"), anchor_files(run, card)
    if not images:
        raise InputError(f"{data} has no training images. Point --data at the site's own.")
    if out.exists() or not out.absolute().parent.is_dir():
        raise InputError(f"Cannot create {out}. Name a new file, in a folder that exists.")

    from fedsight.models.device import choose_device, unless_emulated
    from fedsight.models.embedding import embed
    from fedsight.models.feature_cache import FeatureCache
    from fedsight.models.loading import load_choice

    encoder = load_choice(choice, card.image_size, card.precision).place_on(choose_device(device))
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
    try:
        size = out.write_bytes(summary.to_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    if catalogue.skipped:
        print(f"Skipped as unreadable: {listed(map(str, catalogue.skipped))}.")
    print(f'Wrote the summary of "{summary.site}" to {out} ({size / 1000:,.1f} KB). It holds:')
    for array_name, array in contribution.arrays.items():
        print(f"  {array_name} {array.shape}")
