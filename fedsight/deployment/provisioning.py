"""Writing a federation's kits, and changing them later.

Every check comes before the first write, and the list of members is written last. So a command
that was refused has changed nothing, and one that was cut short can be repeated.
"""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedsight.config.site_file import FILE_NAME as SITE_FILE
from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.names import identity
from fedsight.core.tables import format_table
from fedsight.deployment import credentials, kits, templates
from fedsight.deployment.changes import Changes
from fedsight.deployment.credentials import Identity
from fedsight.deployment.kits import FederationFile, ServerAddress, write_file, write_folder
from fedsight.deployment.service import is_in_use

DEFAULT_PORT = 8443

_SERVER, _SITES, _GIT_IGNORE, _LOCK = "server", "sites", ".gitignore", ".provision.lock"
_IGNORE_ALL = b"*\n"


def provision(folder: Path, changes: Changes) -> list[str]:
    """Make or change the federation in a folder. Return the lines to show to the operator."""
    folders = _find_kits(folder)
    try:
        _plan(folders, changes)  # So that a refusal does not leave even the lock behind.
        folders.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folders.root / _LOCK, mode=0o600):
            plan = _plan(folders, changes)
            plan.write()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folders.root}: {error.strerror}. Fix that, and repeat the command."
        ) from None
    return [*plan.describe(), *plan.next_steps()]


class KitFolders(NamedTuple):
    """Where a federation's kits are. `sites` is None where the server's kit stands alone."""

    root: Path
    server: Path
    sites: Path | None


def _find_kits(folder: Path) -> KitFolders:
    """Find them from the folder of all the kits, or from the server's."""
    if os.path.exists(folder / FederationFile.FILE_NAME):  # noqa: PTH110 (never raises)
        if folder.name != _SERVER or not (folder.parent / _GIT_IGNORE).exists():
            return KitFolders(folder, folder, None)
        folder = folder.parent
    return KitFolders(folder, folder / _SERVER, folder / _SITES)


@dataclass(frozen=True)
class _Plan:
    """A federation as it is, if it exists, and as it will be, with the private keys to be added."""

    folders: KitFolders
    changes: Changes
    before: FederationFile | None
    after: FederationFile
    new_keys: Mapping[str, bytes]

    def write(self) -> None:
        self._write_server(self.folders.server)
        if self.folders.sites:
            for name in self.after.sites:
                self._write_site(self.folders.sites / name)
        if self.after != self.before:
            self.after.write(self.folders.server)

    def _write_server(self, kit: Path) -> None:
        before, after = self.before, self.after
        if before is None:
            authority = credentials.new_authority()
            write_file(self.folders.root / _GIT_IGNORE, _IGNORE_ALL)
            without_sites = FederationFile(host=after.host, port=after.port)
            files = {
                FederationFile.FILE_NAME: without_sites.to_bytes(),
                kits.GUIDE: templates.server_guide().encode(),
                kits.CA_CERTIFICATE: authority.certificate_pem(),
                kits.CA_KEY: authority.key_pem(),
                kits.SERVER_IDENTITY: credentials.new_server(authority, after.host).pem(),
            }
            write_folder(kit, files)
        elif self.changes.renew or after.host != before.host:
            authority = Identity.read(kit / kits.CA_CERTIFICATE, kit / kits.CA_KEY)
            if (expiry := authority.certificate.not_valid_after_utc) < datetime.now(UTC):
                raise InputError(
                    f"The federation's authority expired on {expiry:%Y-%m-%d}. Provision a new "
                    "folder, and send the sites their new kits."
                )
            identity = credentials.new_server(authority, after.host, *after.earlier_hosts)
            write_file(kit / kits.SERVER_IDENTITY, identity.pem())

    def _write_site(self, kit: Path) -> None:
        before, after, server_kit = self.before, self.after, self.folders.server
        name, new_key = kit.name, self.new_keys.get(kit.name)
        address = ServerAddress(host=after.host, port=after.port).to_bytes()
        has_new_key = before is None or before.sites.get(name) != after.sites[name]
        if _is_own_kit(kit, server_kit):
            if has_new_key or (before and before.address != after.address):
                write_file(kit / ServerAddress.FILE_NAME, address)
            if new_key:
                write_file(kit / kits.SITE_KEY, new_key)
            elif has_new_key and _key_in(kit) in after.revoked_keys:
                (kit / kits.SITE_KEY).unlink()
        elif has_new_key:  # Otherwise the operator has sent the kit, and kept no copy.
            files = {
                ServerAddress.FILE_NAME: address,
                SITE_FILE: templates.site_file(name).encode(),
                kits.GUIDE: templates.site_guide(name).encode(),
                kits.CA_CERTIFICATE: kits.read_file(server_kit / kits.CA_CERTIFICATE),
            }
            write_folder(kit, files | ({kits.SITE_KEY: new_key} if new_key else {}))

    def describe(self) -> Iterator[str]:
        """Yield the server's address and each site, with what has changed."""
        folders, before, after = self.folders, self.before, self.after
        old = before.sites if before else {}
        try:
            certificate = credentials.read_certificate(folders.server / kits.SERVER_IDENTITY)
            expiry = certificate.not_valid_after_utc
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
                status = how_to_rekey if name in self.changes.sites else ""
            elif name not in old:
                status = f"new: send it {kit}"
            elif kit and (kit / kits.SITE_KEY).exists():
                status = f"new key: send it {kit / kits.SITE_KEY}"
            else:
                status = "new key"
            rows.append((name, credentials.fingerprint(key), status))
        yield from (f"  {line}" for line in format_table(rows))

    def next_steps(self) -> Iterator[str]:
        """Yield what the operator and the sites must do now."""
        before, after, server_kit = self.before, self.after, self.folders.server
        if before is None:
            yield f"Start the server with: fedsight serve {shlex.quote(str(server_kit))}"
            return
        if before.address != after.address:
            yield (
                f'Each site must set host = "{after.host}" and port = {after.port} in its '
                f"{ServerAddress.FILE_NAME}."
            )
        if before == after and not self.changes.renew:
            return
        files = f"{FederationFile.FILE_NAME} and {kits.SERVER_IDENTITY}"
        if not is_in_use(server_kit):
            yield (
                f"No server is running from {server_kit}. One that runs from a copy knows nothing "
                f"of this until you copy {files} over."
            )
        elif before.port != after.port:
            yield "Start `fedsight serve` again, for the new port."
        if self.folders.sites is None:
            yield f"Copy {files} to the kits that you keep elsewhere, or they will undo this."


def _plan(folders: KitFolders, changes: Changes) -> _Plan:
    before = _read_existing(folders)
    if before is None and not (changes.host and (changes.sites or changes.public_keys)):
        raise InputError(f"{folders.root} holds no federation. Make one with --host and --sites.")
    old = before or FederationFile(host=changes.host or "", port=DEFAULT_PORT)
    for name in changes.revoke:
        if name not in old.sites:
            raise InputError(f'There is no site "{name}" to revoke.{did_you_mean(name, old.sites)}')

    sites = {name: key for name, key in old.sites.items() if name not in changes.revoke}
    sites |= changes.public_keys
    _require_distinct([*sites, *changes.sites])
    newly_revoked = [key for name, key in old.sites.items() if sites.get(name) != key]
    revoked = (*old.revoked_keys, *newly_revoked)

    new_keys = {}
    for name in (*changes.sites, *changes.public_keys):
        has_kit_and_key = name in old.sites and name in sites
        if has_kit_and_key and (sites[name] == old.sites[name] or folders.sites is None):
            continue
        kit = _site_kit_folder(folders, name)
        if name not in sites:
            # A key that is in the kit already is from a command that was cut short.
            if (found := _key_in(kit)) and found not in revoked:
                sites[name] = found
            else:
                key = credentials.new_key()
                sites[name] = credentials.public_line(key.public_key())
                new_keys[name] = credentials.private_bytes(key)
    _require_unique_keys(sites, revoked)

    host, port = changes.host or old.host, changes.port or old.port
    earlier = tuple(name for name in dict.fromkeys((*old.earlier_hosts, old.host)) if name != host)
    after = FederationFile(
        host=host, port=port, earlier_hosts=earlier, revoked_keys=revoked, sites=sites
    )
    return _Plan(folders, changes, before, after, new_keys)


def _read_existing(folders: KitFolders) -> FederationFile | None:
    root = folders.root
    if (folders.server / FederationFile.FILE_NAME).exists():
        # As under sudo. The server could not read the new list, and so would revoke nobody.
        if folders.server.stat().st_uid != os.geteuid():
            raise InputError(f"{root} belongs to another user. Run this as that user.")
        return FederationFile.read(folders.server)
    if root.exists() and any(not path.name.startswith(".") for path in root.iterdir()):
        raise InputError(f"{root} holds files that are not a federation. Choose a new folder.")
    if (ignored := root / _GIT_IGNORE).exists() and ignored.read_bytes() != _IGNORE_ALL:
        raise InputError(
            f"{ignored} would be replaced, to keep the private keys out of Git. "
            "Choose a new folder."
        )
    return None


def _site_kit_folder(folders: KitFolders, name: str) -> Path:
    if folders.sites is None:
        raise InputError(
            f"{folders.server} is the server's kit alone, and {name} needs a kit of its own. Run "
            "this on the folder that `fedsight provision` wrote."
        )
    kit = folders.sites / name
    if kit.exists() and not _is_own_kit(kit, folders.server):
        raise InputError(f"{kit} exists, and is no kit of this federation. Move it away.")
    return kit


def _is_own_kit(kit: Path, server_kit: Path) -> bool:
    theirs, ours = kit / kits.CA_CERTIFICATE, server_kit / kits.CA_CERTIFICATE
    return theirs.is_file() and theirs.read_bytes() == kits.read_file(ours)


def _require_distinct(names: Iterable[str]) -> None:
    """Refuse names that a person, or a file system that ignores case, would take for one."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(identity(name), name)) != name:
            raise InputError(f'"{name}" and "{other}" differ only by case. Choose another name.')


def _require_unique_keys(sites: Mapping[str, str], revoked: Sequence[str]) -> None:
    owners: dict[str, str] = {}
    for name, key in sites.items():
        if key in revoked:
            raise InputError(f"That key of {name} was revoked. Ask the site to make a new one.")
        if (owner := owners.setdefault(key, name)) != name:
            raise InputError(f"{name} and {owner} have the same key. Each site needs its own.")


def _key_in(kit: Path) -> str | None:
    path = kit / kits.SITE_KEY
    if not path.exists():
        return None
    return credentials.public_line(credentials.read_private_key(path).public_key())
