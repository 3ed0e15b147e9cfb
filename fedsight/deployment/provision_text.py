"""What `fedsight provision` reads from its flags, and what it prints."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fedsight.core.errors import InputError
from fedsight.core.locations import absolute
from fedsight.core.tables import format_table
from fedsight.deployment import kits
from fedsight.deployment.credentials import fingerprint, read_certificate, read_public_key
from fedsight.deployment.kits import FederationFile, KitFolders
from fedsight.deployment.provisioning import Changes, site_name
from fedsight.deployment.service import is_in_use


def site_names(flag: str, lists: list[str]) -> list[str]:
    """Return the names in a flag's lists with commas."""
    names = [site_name(text) for items in lists for text in items.split(",")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'{flag} has "{twice[0]}" twice. Name each site once.')
    return names


def public_keys(pairs: list[str]) -> dict[str, str]:
    """Read the key in each NAME=FILE."""
    keys = {}
    for pair in pairs:
        text, _, file = pair.partition("=")
        if not file:
            raise InputError(f'--public-key cannot be "{pair}". Write it as lyon=site.key.pub.')
        if (name := site_name(text)) in keys:
            raise InputError(f'--public-key has "{name}" twice. A site has one key.')
        keys[name] = read_public_key(absolute(Path(file)))
    return keys


def describe_federation(
    folders: KitFolders,
    changes: Changes,
    before: FederationFile | None,
    after: FederationFile,
) -> Iterator[str]:
    """Yield the server's address and each site, with what has changed."""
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


def next_steps(
    folders: KitFolders,
    changes: Changes,
    before: FederationFile | None,
    after: FederationFile,
) -> Iterator[str]:
    """Yield what the operator and the sites must do after these changes."""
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
