"""Write the kits of a real federation, or add a site, revoke one or renew its certificate."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from fedsight.errors import InputError

if TYPE_CHECKING:
    from fedsight.deployment.kits import Federation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "folder",
        type=Path,
        metavar="FOLDER",
        help="A new folder for the kits, or one that has them. Alone, this lists the sites.",
    )
    parser.add_argument("--host", help="The name or IP address at which sites reach the server.")
    parser.add_argument("--port", type=int, help="The port at which they do. Default: 8443.")
    many = {"action": "append", "default": []}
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
    from fedsight.deployment.names import host_name
    from fedsight.deployment.provisioning import Changes, provision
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
    folder = absolute(folder)
    print(*_describe(folder, *provision(folder, changes)), sep="\n")


def _names(flag: str, lists: list[str]) -> list[str]:
    from fedsight.deployment.names import site_name

    names = [site_name(text) for items in lists for text in items.split(",")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'{flag} has "{twice[0]}" twice. Name each site once.')
    return names


def _public_keys(pairs: list[str]) -> dict[str, str]:
    from fedsight.deployment.keys import read_public_key
    from fedsight.deployment.names import site_name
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


def _describe(folder: Path, before: "Federation | None", after: "Federation") -> list[str]:
    from fedsight.deployment import kits
    from fedsight.deployment.certificates import read_certificate
    from fedsight.deployment.keys import fingerprint

    server, old = folder / kits.SERVER, before.sites if before else {}
    expiry = read_certificate(server / kits.SERVER_IDENTITY).not_valid_after_utc
    lines = [f"Server: {after.address}, with a certificate until {expiry:%Y-%m-%d}."]
    width = max(map(len, [*old, *after.sites]), default=0)
    for name, key in (old | after.sites).items():
        if name not in after.sites:
            news = "revoked"
        elif key == old.get(name):
            news = ""
        elif name not in old:
            news = f"new: send it {folder / kits.SITES / name}"
        elif (own := folder / kits.SITES / name / kits.SITE_KEY).exists():
            news = f"new key: send it {own}"
        else:
            news = "new key"
        lines.append(f"  {name:{width}}  {fingerprint(key)}  {news}".rstrip())

    if before is None:
        lines.append(f"Start the server with: fedsight serve {shlex.quote(str(server))}")
    elif before.address != after.address:
        lines.append(
            f'Each site must set host = "{after.host}" and port = {after.port} in its '
            f"{kits.ServerAddress.FILE_NAME}, and start `fedsight join` again."
        )
        if before.port != after.port:
            lines.append("Start `fedsight serve` again, too.")
    return lines
