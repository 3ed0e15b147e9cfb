"""The commands of a real federation, for its operator and for its sites."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsight.cli.flags import add_setting_flags
from fedsight.config.settings import SIMULATION_ONLY
from fedsight.core.errors import InputError
from fedsight.core.locations import absolute
from fedsight.core.progress import show

if TYPE_CHECKING:
    from fedsight.deployment.kits import FederationFile, KitFolders
    from fedsight.deployment.provisioning import Changes


def add_provision_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight provision`."""
    parser.add_argument(
        "folder",
        type=Path,
        metavar="FOLDER",
        help="A new folder for the kits, one that has them, or the server's. Alone, lists sites.",
    )
    parser.add_argument("--host", help="The name or IP address at which sites reach the server.")
    parser.add_argument("--port", type=int, help="The port at which they do. Default: 8443.")
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--sites", **many, metavar="NAME,...", help="Add these sites, each with a new key."
    )
    parser.add_argument(
        "--public-key",
        **many,
        metavar="NAME=FILE",
        help="Add a site with a key that it sent, or replace its key with that. May be repeated.",
    )
    parser.add_argument("--revoke", **many, metavar="NAME,...", help="Shut these sites out.")
    parser.add_argument(
        "--renew", action="store_true", help="Make a new TLS certificate. Sites need not act."
    )


def execute_provision(
    folder: Path,
    host: str | None,
    port: int | None,
    sites: list[str],
    public_key: list[str],
    revoke: list[str],
    renew: bool,
) -> None:
    """Write the kits of a real federation, or add a site, revoke one or renew its certificate."""
    from fedsight.deployment.kits import KitFolders
    from fedsight.deployment.provisioning import Changes, host_name, provision

    if port is not None and not 0 < port < 2**16:
        raise InputError(f"--port cannot be {port}: it must be from 1 to 65535.")
    changes = Changes(
        host=None if host is None else host_name(host),
        port=port,
        sites=_names("--sites", sites),
        public_keys=_public_keys(public_key),
        revoke=_names("--revoke", revoke),
        renew=renew,
    )
    folders = KitFolders.at(absolute(folder).resolve())
    before, after = provision(folders, changes)
    print(*_describe_federation(folders, changes, before, after), sep="\n")
    for step in _next_steps(folders, changes, before, after):
        print(step)


def _names(flag: str, lists: list[str]) -> list[str]:
    from fedsight.deployment.provisioning import site_name

    names = [site_name(text) for items in lists for text in items.split(",")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'{flag} has "{twice[0]}" twice. Name each site once.')
    return names


def _public_keys(pairs: list[str]) -> dict[str, str]:
    from fedsight.deployment.credentials import read_public_key
    from fedsight.deployment.provisioning import site_name

    public_keys = {}
    for pair in pairs:
        text, _, file = pair.partition("=")
        if not file:
            raise InputError(f'--public-key cannot be "{pair}". Write it as lyon=site.key.pub.')
        if (name := site_name(text)) in public_keys:
            raise InputError(f'--public-key has "{name}" twice. A site has one key.')
        public_keys[name] = read_public_key(absolute(Path(file)))
    return public_keys


def _describe_federation(
    folders: "KitFolders",
    changes: "Changes",
    before: "FederationFile | None",
    after: "FederationFile",
) -> Iterator[str]:
    from fedsight.core.tables import format_table
    from fedsight.deployment import kits
    from fedsight.deployment.credentials import fingerprint, read_certificate

    old = before.sites if before else {}
    try:
        expiry = read_certificate(folders.server / kits.SERVER_IDENTITY).not_valid_after_utc
        yield f"Server: {after.address}, with a certificate until {expiry:%Y-%m-%d}."
    except InputError as error:  # The changes are made, so this is no refusal.
        yield f"Server: {after.address}. {error}"
    rows = []
    for name, key in (old | after.sites).items():
        kit = folders.sites / name if folders.sites else None
        if name not in after.sites:
            status = "revoked"
        elif key == old.get(name):
            how_to_rekey = f"a member already; for a new key, add --revoke {name}"
            status = how_to_rekey if name in changes.sites else ""
        elif name not in old:
            status = f"new: send it {kit}"
        elif kit and (kit / kits.SITE_KEY).exists():
            status = f"new key: send it {kit / kits.SITE_KEY}"
        else:
            status = "new key"
        rows.append((name, fingerprint(key), status))
    yield from (f"  {line}" for line in format_table(rows))


def _next_steps(
    folders: "KitFolders",
    changes: "Changes",
    before: "FederationFile | None",
    after: "FederationFile",
) -> Iterator[str]:
    from fedsight.deployment import kits
    from fedsight.deployment.service import is_in_use

    server_kit = folders.server
    if before is None:
        yield f"Start the server with: fedsight serve {shlex.quote(str(server_kit))}"
        return
    if before.address != after.address:
        yield (
            f'Each site must set host = "{after.host}" and port = {after.port} in its '
            f"{kits.ServerAddress.FILE_NAME}."
        )
    if before == after and not changes.renew:
        return
    files = f"{kits.FederationFile.FILE_NAME} and {kits.SERVER_IDENTITY}"
    if not is_in_use(server_kit):
        yield (
            f"No server is running from {server_kit}. One that runs from a copy knows nothing of "
            f"this until you copy {files} over."
        )
    elif before.port != after.port:
        yield "Start `fedsight serve` again, for the new port."
    if folders.sites is None:
        yield f"Copy {files} to the kits that you keep elsewhere, or they will undo this."


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight serve`."""
    parser.add_argument(
        "kit",
        type=Path,
        metavar="SERVER_KIT",
        help="The folder `server` among the kits.",
    )
    parser.add_argument(
        "--listen",
        metavar="[ADDRESS:]PORT",
        help="Where to listen, as behind a forwarded port. Unset: the kit's port on every address.",
    )


def execute_serve(kit: Path, listen: str | None) -> None:
    """Run a real federation's server, until it is stopped."""
    from fedsight.runtime.flower_version import require_current_flower

    require_current_flower("fedsight serve")

    from fedsight.deployment.proxy import ListenAddress
    from fedsight.deployment.server import serve

    serve(absolute(kit).resolve(), None if listen is None else ListenAddress.parse(listen))


def add_join_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight join`."""
    parser.add_argument(
        "kit", type=Path, metavar="SITE_KIT", help="The folder that the server's operator sent you."
    )


def execute_join(kit: Path) -> None:
    """Take part in a real federation as a site, until stopped."""
    from fedsight.runtime.flower_version import require_current_flower

    require_current_flower("fedsight join")

    from fedsight.config.site_file import FILE_NAME, read_partner_file
    from fedsight.datasets.own_images import describe_own_images
    from fedsight.deployment.connection_check import ConnectionCheck
    from fedsight.deployment.service import say
    from fedsight.deployment.site import join

    kit = absolute(kit).resolve()
    connection = ConnectionCheck(kit)
    say(describe_own_images(read_partner_file(kit / FILE_NAME)))
    join(kit, connection)


def add_submit_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight submit`."""
    parser.usage = "%(prog)s SERVER_KIT [--method ga|plain|fedq] [SETTING ...]"
    add_status_arguments(parser)
    add_setting_flags(parser, hidden=SIMULATION_ONLY)


def execute_submit(kit: Path, **flags: Any) -> None:
    """Run on a real federation's sites, from its server's machine, and write a run folder.

    Only the flags are checked here. The server does the rest, since it alone can ask the sites.
    """
    kit = _server_kit(kit, "fedsight submit")

    from fedsight.deployment.control import submit
    from fedsight.runs.resuming import parse_resumed, submitted_to, unchanged_since_stored
    from fedsight.runs.writing import choose_run_folder

    settings = parse_resumed(flags, submitted_to(kit, flags))
    settings.refuse_those_without_effect(but=unchanged_since_stored(settings))
    run_config = {key: value for key, value in settings.to_run_config().items() if key != "data"}
    submit(kit, run_config, choose_run_folder(settings), show=show)


def _server_kit(kit: Path, command: str) -> Path:
    from fedsight.deployment.kits import FederationFile
    from fedsight.runtime.flower_version import require_current_flower

    require_current_flower(command)
    kit = absolute(kit).resolve()
    FederationFile.read(kit)
    return kit


def add_status_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight status`."""
    parser.add_argument(
        "kit", type=Path, metavar="SERVER_KIT", help="The folder that `fedsight serve` runs from."
    )


def execute_status(kit: Path) -> None:
    """Show which sites are connected to a server, its runs, and whom they wait for."""
    kit = _server_kit(kit, "fedsight status")

    from fedsight.deployment.control import status

    print(*status(kit), sep="\n")


def add_cancel_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight cancel`."""
    add_status_arguments(parser)
    parser.add_argument(
        "run", nargs="?", metavar="RUN", help="A run's name or folder. Unset: the running run."
    )


def execute_cancel(kit: Path, run: str | None) -> None:
    """Stop a server's running or waiting run. It can be resumed."""
    kit = _server_kit(kit, "fedsight cancel")

    from fedsight.deployment.control import cancel

    print(cancel(kit, run))


def add_approve_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `fedsight approve`."""
    parser.add_argument(
        "kit", type=Path, metavar="SITE_KIT", help="The folder that `fedsight join` runs from."
    )
    parser.add_argument(
        "code", nargs="?", metavar="CODE", help="The code shown with the run. Unset: show the run."
    )
    parser.add_argument("--decline", action="store_true", help="Refuse the run instead.")


def execute_approve(kit: Path, code: str | None, decline: bool) -> None:
    """At a site, show what a waiting run would send, and approve or decline it."""
    from fedsight.client_app.partner.approval import decide

    print(decide(absolute(kit).resolve(), code, decline))
