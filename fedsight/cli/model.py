"""The commands that use a finished run's model: predict, evaluate, compare, adapt and export."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsight.cli.flags import (
    EncoderDevice,
    EncoderName,
    Flags,
    Overwrite,
    OwnSite,
    RunFolder,
    SiteFile,
    chosen_encoder,
    with_settings,
)
from fedsight.config import CLASS_SETTINGS, READING_SETTINGS
from fedsight.core.errors import InputError
from fedsight.core.tables import write_csv

_DATA_FLAGS = (*READING_SETTINGS, *CLASS_SETTINGS, "skip_unreadable")
_with_data_flags = with_settings(*_DATA_FLAGS)
OnlySite = Annotated[
    str | None, Option(metavar="NAME", help="Of data with several sites, take only this one.")
]


@with_settings("path_column", "site_column", "group_column", "image_root", "encoding")
def predict(
    run: RunFolder,
    images: Annotated[
        list[Path],
        Argument(
            help="Image files, folders to search, or manifests, which need no labels.",
            readable=False,  # One that cannot be read must not keep the others from an answer.
        ),
    ],
    flags: Flags,
    top_k: Annotated[
        int,
        Option(metavar="K", help="Give an image K rows: the answer, then the likeliest others."),
    ] = 1,
    by_group: Annotated[
        bool,
        Option("--by-group", help="Give one answer for each patient or other group of a manifest."),
    ] = False,
    flag_unfamiliar: Annotated[
        bool,
        Option(
            "--flag-unfamiliar",
            help="Add a column that marks images far from the training images, like a blank page.",
        ),
    ] = False,
    heat_maps: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A new folder for a PNG of each image, with the evidence for its answer in red.",
        ),
    ] = None,
    site: OwnSite = None,
    encoder: EncoderName = None,
    site_file: SiteFile = None,
    device: EncoderDevice = "auto",
) -> None:
    """Classify images with a run's model, as CSV on standard output: path,label,confidence."""
    from fedsight.runs.predict import answer_table

    if top_k < 1:
        raise InputError(f"--top-k cannot be {top_k}: it must be at least 1.")
    choice = chosen_encoder(encoder, site_file)
    rows = answer_table(
        run, images, top_k, by_group, flag_unfamiliar, site, choice, device, flags, heat_maps
    )
    write_csv(sys.stdout, rows)


@with_settings(*_DATA_FLAGS, "subgroups")
def evaluate(
    run: RunFolder,
    data: Annotated[
        str, Argument(help="A folder of class/image or site/class/image, or a manifest.")
    ],
    flags: Flags,
    out: Annotated[
        str | None,
        Option(metavar="PATH", help="A folder for the scores. Default: a new one under runs/."),
    ] = None,
    overwrite: Overwrite = False,
    only_site: OnlySite = None,
    site: OwnSite = None,
    encoder: EncoderName = None,
    site_file: SiteFile = None,
    device: EncoderDevice = "auto",
) -> None:
    """Score a run's model on a site's labelled images, and write result.json and report.html."""
    from fedsight.report.documents import write_documents
    from fedsight.report.terminal import print_summary
    from fedsight.runs import new_site_commands

    flags |= {"data": data, "out": out, "overwrite": overwrite}
    choice = chosen_encoder(encoder, site_file)
    scores, folder, model = new_site_commands.evaluate(run, only_site, site, choice, device, flags)
    write_documents(folder)

    from fedsight.report.gallery import write_gallery_of_scores  # Refusals need no torch.

    write_gallery_of_scores(folder, scores.images, scores.tests, model)
    print_summary(scores.result, folder)


@_with_data_flags
def compare(
    run_a: Annotated[Path, Argument(help="A run folder, such as that of the model in use.")],
    run_b: Annotated[Path, Argument(help="The run that may be better.")],
    flags: Flags,
    data: Annotated[
        str | None,
        Argument(help="Labelled images, as for evaluate. Default: the test that the runs share."),
    ] = None,
    only_site: OnlySite = None,
    assume_unseen: Annotated[
        bool,
        Option(
            "--assume-unseen",
            help="Take DATA as new to a model whose own images are not listed on this machine.",
        ),
    ] = False,
    encoder: EncoderName = None,
    site_file: SiteFile = None,
    device: EncoderDevice = "auto",
) -> None:
    """Tell whether one run's model is better than another's, on images that neither has seen."""
    from fedsight.report.terminal import print_comparison
    from fedsight.runs import comparing

    runs, choice = (run_a, run_b), chosen_encoder(encoder, site_file)
    if data is not None:
        test = comparing.unseen_in_data(runs, flags | {"data": data}, only_site, assume_unseen)
    elif given := [*flags, *["only-site"] * bool(only_site), *["assume-unseen"] * assume_unseen]:
        raise InputError(f"--{given[0]} is for DATA. Give that too, or leave the flag out.")
    else:
        test = comparing.shared_test(runs)
    print_comparison(runs, comparing.compare(runs, test, choice, device))


@_with_data_flags
def adapt(
    run: RunFolder,
    images: Annotated[
        str,
        Argument(
            help="One site's images: a folder. For labels, a folder of class/image, or a manifest."
        ),
    ],
    out: Annotated[str, Option(metavar="PATH", help="The new run folder.")],
    flags: Flags,
    overwrite: Overwrite = False,
    only_site: OnlySite = None,
    keep_back: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Keep this share of the labelled images back, as the adapted model's test.",
        ),
    ] = None,
    encoder: EncoderName = None,
    site_file: SiteFile = None,
    device: EncoderDevice = "auto",
) -> None:
    """Adapt a run's model to a new site's images, with a few labels or none, as a new run."""
    from fedsight.report.documents import write_documents
    from fedsight.report.terminal import print_summary
    from fedsight.runs import new_site_commands

    flags |= {"data": images, "out": out, "overwrite": overwrite}
    choice = chosen_encoder(encoder, site_file)
    result, folder = new_site_commands.adapt(run, only_site, keep_back, choice, device, flags)
    write_documents(folder)
    print_summary(result, folder)


def export(
    run: RunFolder,
    out: Annotated[Path | None, Option(help="A new file. Default: RUN/model.onnx.")] = None,
    site: OwnSite = None,
    encoder: EncoderName = None,
    site_file: SiteFile = None,
) -> None:
    """Write a run's model as ONNX, with its preprocessing, its threshold and its model card."""
    from fedsight.report.export import write_export

    print(write_export(run, out, site, chosen_encoder(encoder, site_file)))
