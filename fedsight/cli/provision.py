"""Write the kits of a real federation, or add a site, revoke one or renew its certificate."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsight.errors import InputError

if TYPE_CHECKING:
    from fedsight.deployment.kits import FederationFile, KitFolders
    from fedsight.deployment.provisioning import Changes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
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


def execute(
    folder: Path,
    host: str | None,
    port: int | None,
    sites: list[str],
    public_key: list[str],
    revoke: list[str],
    renew: bool,
) -> None:
    """Make the changes, and say what there is and what to do next."""
    from fedsight.deployment.kits import KitFolders
    from fedsight.deployment.provisioning import Changes, host_name, provision
    from fedsight.locations import absolute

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
    print(*_listing(folders, changes, before, after), sep="\n")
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
    from fedsight.locations import absolute

    public_keys = {}
    for pair in pairs:
        text, _, file = pair.partition("=")
        if not file:
            raise InputError(f'--public-key cannot be "{pair}". Write it as lyon=site.key.pub.')
        if (name := site_name(text)) in public_keys:
            raise InputError(f'--public-key has "{name}" twice. A site has one key.')
        public_keys[name] = read_public_key(absolute(Path(file)))
    return public_keys


def _listing(
    folders: "KitFolders",
    changes: "Changes",
    before: "FederationFile | None",
    after: "FederationFile",
) -> Iterator[str]:
    from fedsight.deployment import kits
    from fedsight.deployment.credentials import fingerprint, read_certificate
    from fedsight.tables import format_table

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
            news = "revoked"
        elif key == old.get(name):
            anew = f"a member already; for a new key, add --revoke {name}"
            news = anew if name in changes.sites else ""
        elif name not in old:
            news = f"new: send it {kit}"
        elif kit and (kit / kits.SITE_KEY).exists():
            news = f"new key: send it {kit / kits.SITE_KEY}"
        else:
            news = "new key"
        rows.append((name, fingerprint(key), news))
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
