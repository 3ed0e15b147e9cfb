"""The commands around a simulated run: check, run, report and cache."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsight.cli.flags import ALL_SETTINGS, Flags, RunFolder, with_settings
from fedsight.config import CLASS_SETTINGS, READING_SETTINGS, Settings
from fedsight.core.errors import InputError
from fedsight.core.progress import log_as_output, show


@with_settings(*READING_SETTINGS, *CLASS_SETTINGS, "frames")
def check(
    data: Annotated[
        str, Argument(help=f"{Settings.model_fields['data'].description} Or a site's kit.")
    ],
    flags: Flags,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE.html",
            help="Also write a private page that shows each site's images, sizes and colours.",
        ),
    ] = None,
) -> None:
    """Count the images by site and class, and find what would spoil a run."""
    from fedsight.config.site_file import FILE_NAME, read_partner_file
    from fedsight.datasets.checking import Survey
    from fedsight.datasets.own_images import list_own_images
    from fedsight.datasets.source import Source
    from fedsight.datasets.sources.reading import list_data
    from fedsight.deployment.kits import CA_CERTIFICATE
    from fedsight.report import contact_sheets

    settings, classes = Settings.parse(flags | {"data": data}), None
    if out:
        contact_sheets.require_free(out)
    if not (settings.data / CA_CERTIFICATE).is_file():
        listing = list_data(Source.of(settings.data, settings, settings.layout))
    elif others := flags.keys() - {"frames"}:
        raise InputError(f"A kit is read as its {FILE_NAME} says. Leave --{min(others)} out.")
    else:
        listing = list_own_images(read_partner_file(settings.data / FILE_NAME), settings.frames)
        classes = sorted(set(listing.spellings.values()))  # A partner may hold only one.
    for line in listing.columns:
        print(line, flush=True)
    survey = Survey.of(listing, settings.frames, classes)
    print(*survey.lines(), sep="\n", flush=True)
    if out:
        contact_sheets.write(survey, out)
        print(f"\nPrivate page, not to be sent: {out}")
    survey.require_readable()


@with_settings(*ALL_SETTINGS)
def run(
    flags: Flags,
    demo: Annotated[
        bool, Option("--demo", help="Run on digits, which are written to runs/digits.")
    ] = False,
    sites_at_once: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many sites work at the same time, sharing the cores and GPUs. "
            "Default: one for each GPU, or else for each two cores, but only one on up to 16 cores "
            "for frozen encoders or refit. Each node of a cluster has room for at least one.",
            rich_help_panel="The machine",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Play the sites on the Ray cluster with this head. This machine must be a node.",
            rich_help_panel="The machine",
        ),
    ] = None,
) -> None:
    """Simulate a federation on this machine or a Ray cluster, and write a run folder."""
    from fedsight.cli import preflight
    from fedsight.report.terminal import print_summary
    from fedsight.runs import layout
    from fedsight.runs.demo import ABOUT, prepare_demo
    from fedsight.runs.ownership import choose_run_folder
    from fedsight.runs.resuming import finished_already, parse_resumed, parse_simulated
    from fedsight.runs.writing import claim
    from fedsight.runtime.flower_version import require_current_flower
    from fedsight.runtime.simulation import simulate

    require_current_flower("fedsight run")
    if demo and "data" in flags:
        raise InputError("--demo brings its own images. Leave out either --demo or --data.")
    settings = parse_resumed(flags, prepare_demo if demo else parse_simulated)
    if demo:
        print(ABOUT)
    federation = preflight.check_plan(settings)
    folder = choose_run_folder(settings)
    if result := finished_already(folder, settings):
        print_summary(result, folder)
        return
    with claim(folder, settings.overwrite, settings.resume):
        share, needs_ray = preflight.check_machine(settings, federation, sites_at_once, ray_address)

    settings = settings.model_copy(update={"out": folder})
    num_nodes, failure_log = len(federation.sites), layout.failure_log(folder)
    if needs_ray:
        print("Starting Flower.", flush=True)
        simulate(
            settings.to_run_config(),
            num_nodes=num_nodes,
            share=share,
            show=show,
            failure_log=failure_log,
            ray_address=ray_address,
        )
    else:
        from fedsight.server_app.in_process import simulate_in_process

        log_as_output()
        simulate_in_process(settings, num_nodes, share.cores, failure_log)


def report(
    run: RunFolder,
    out: Annotated[Path | None, Option(help="A new file. Default: RUN/report.html.")] = None,
) -> None:
    """Rebuild a run's report.html from its other files."""
    from fedsight.core.files import choose_output
    from fedsight.report.documents import write_report
    from fedsight.runs import layout

    target = choose_output(out, run / layout.REPORT)
    write_report(run, target)
    print(f"Report: {target}")


def cache(
    clear: Annotated[
        bool, Option("--clear", help="Empty the cache. It is safe while runs go on.")
    ] = False,
) -> None:
    """Show the size of the cache of features and images' hashes, or clear it."""
    from fedsight.core.cache import GIGABYTE, LIMIT_VARIABLE, Cache

    store = Cache.default()
    if clear:
        store.clear()
    count, size = store.usage()
    print(f"Cache: {store.path}")
    print(f"{count:,} entries in {size / 1e6:,.1f} MB")
    print(f"Limit: {store.max_bytes / GIGABYTE:g} GB, which {LIMIT_VARIABLE} sets")
