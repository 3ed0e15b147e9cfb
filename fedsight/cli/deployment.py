"""The commands of a real federation, for its operator and for its sites."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsight.cli.flags import ALL_SETTINGS, Flags, with_settings
from fedsight.config import Device, Precision
from fedsight.config.settings import SIMULATION_ONLY
from fedsight.core.files import absolute
from fedsight.core.progress import show
from fedsight.runtime.flower_version import require_current_flower

ServerKit = Annotated[
    Path, Argument(metavar="SERVER_KIT", help="The folder `server` among the kits.")
]
SiteKit = Annotated[
    Path, Argument(metavar="SITE_KIT", help="The folder that the server's operator sent you.")
]


def provision(
    folder: Annotated[
        Path,
        Argument(
            help="A new folder for the kits, one that has them, or the server's. "
            "With no flag, its sites are listed."
        ),
    ],
    host: Annotated[
        str | None, Option(help="The name or IP address at which sites reach the server.")
    ] = None,
    port: Annotated[int | None, Option(help="The port at which they do. Default: 8443.")] = None,
    sites: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Add these sites, each with a new key.")
    ] = None,
    public_key: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=FILE",
            help="Add a site with a key that it sent, or replace its key. May be repeated.",
        ),
    ] = None,
    revoke: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Shut these sites out.")
    ] = None,
    renew: Annotated[
        bool, Option("--renew", help="Make a new TLS certificate. Sites need not act.")
    ] = False,
) -> None:
    """Write the kits of a real federation, or add a site, revoke one or renew its certificate."""
    from fedsight.deployment import provisioning
    from fedsight.deployment.changes import Changes, host_name, public_keys, site_names

    changes = Changes(
        host=None if host is None else host_name(host),
        port=port,
        sites=site_names("--sites", sites or []),
        public_keys=public_keys(public_key or []),
        revoke=site_names("--revoke", revoke or []),
        renew=renew,
    )
    print(*provisioning.provision(absolute(folder).resolve(), changes), sep="\n")


def serve(
    kit: ServerKit,
    listen: Annotated[
        str | None,
        Option(
            metavar="[ADDRESS:]PORT",
            help="Where to listen, as behind a forwarded port. "
            "Default: the kit's port on every address.",
        ),
    ] = None,
) -> None:
    """Run a real federation's server, until it is stopped."""
    require_current_flower("fedsight serve")

    from fedsight.deployment import server
    from fedsight.deployment.proxy import ListenAddress

    server.serve(absolute(kit).resolve(), None if listen is None else ListenAddress.parse(listen))


@with_settings(*ALL_SETTINGS, hidden=SIMULATION_ONLY)
def submit(kit: ServerKit, flags: Flags) -> None:
    """Run on a real federation's sites, from its server's machine, and write a run folder."""
    kit = _server_kit(kit, "fedsight submit")

    from fedsight.deployment import control
    from fedsight.runs.ownership import choose_run_folder
    from fedsight.runs.resuming import parse_resumed, submitted_to, unchanged_since_stored

    # Only the flags are checked here. The server does the rest, since it alone can ask the sites.
    settings = parse_resumed(flags, submitted_to(kit, flags))
    settings.refuse_those_without_effect(but=unchanged_since_stored(settings))
    run_config = {key: value for key, value in settings.to_run_config().items() if key != "data"}
    control.submit(kit, run_config, choose_run_folder(settings), show=show)


def status(kit: ServerKit) -> None:
    """Show which sites are connected to a server, its runs, and whom they wait for."""
    kit = _server_kit(kit, "fedsight status")

    from fedsight.deployment import control

    print(*control.status(kit), sep="\n")


def cancel(
    kit: ServerKit,
    run: Annotated[
        str | None, Argument(help="A run's name or folder. Default: the running run.")
    ] = None,
) -> None:
    """Stop a server's running or waiting run. It can be resumed."""
    kit = _server_kit(kit, "fedsight cancel")

    from fedsight.deployment import control

    print(control.cancel(kit, run))


def doctor(
    kit: Annotated[
        Path | None, Argument(help="A site's or the server's kit, to check that as well.")
    ] = None,
    device: Annotated[
        Device | None, Option(help="The device to try. Default: the site's, or else auto.")
    ] = None,
    precision: Annotated[Precision, Option(help="The arithmetic to try.")] = "auto",
    details: Annotated[
        bool, Option("--details", help="Show each failure in full. That may name your files.")
    ] = False,
) -> None:
    """Check that this machine can train, in words that are safe to put in a bug report."""
    from fedsight.deployment.diagnosis import diagnose

    diagnose(kit and absolute(kit).resolve(), device, precision, details)


def join(kit: SiteKit) -> None:
    """Take part in a real federation as a site, until stopped."""
    require_current_flower("fedsight join")

    from fedsight.config.site_file import FILE_NAME, read_partner_file
    from fedsight.datasets.own_images import describe_own_images
    from fedsight.deployment import site
    from fedsight.deployment.connection_check import ConnectionCheck
    from fedsight.deployment.service import say

    kit = absolute(kit).resolve()
    connection = ConnectionCheck(kit)
    say(describe_own_images(read_partner_file(kit / FILE_NAME)))
    site.join(kit, connection)


def approve(
    kit: SiteKit,
    code: Annotated[
        str | None, Argument(help="The code shown with the run. Without it, the run is shown.")
    ] = None,
    decline: Annotated[bool, Option("--decline", help="Refuse the run instead.")] = False,
) -> None:
    """Show what a waiting run would send from this site, and approve or decline it."""
    from fedsight.client_app.partner.approval import decide

    print(decide(absolute(kit).resolve(), code, decline))


def _server_kit(kit: Path, command: str) -> Path:
    from fedsight.deployment.kits import FederationFile

    require_current_flower(command)
    kit = absolute(kit).resolve()
    FederationFile.read(kit)
    return kit
