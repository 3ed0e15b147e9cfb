"""Writing a federation's kits, and changing them later.

Every check comes before the first write, and the list of members is written last. So a command
that was refused has changed nothing, and one that was cut short can be repeated.
"""

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from unicodedata import category

from filelock import FileLock

from fedsight.config.site_file import FILE_NAME as SITE_FILE
from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.names import composed, identity
from fedsight.deployment import credentials, kits, templates
from fedsight.deployment.credentials import Identity
from fedsight.deployment.kits import (
    FederationFile,
    KitFolders,
    ServerAddress,
    write_file,
    write_folder,
)

# A site's name is also the name of its kit's folder, and an item in lists with commas.
_SITE = re.compile(r"[^\W_][\w.-]{0,47}(?<!\.)")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_LONGEST_HOST = 253

DEFAULT_PORT = 8443
_IGNORE_ALL = b"*\n"


def site_name(text: str) -> str:
    """Return a site's name in its one spelling."""
    name = composed(text.strip())
    # To a regular expression, the vowel signs of scripts such as Devanagari are not letters.
    if not _SITE.fullmatch("".join("a" if category(c).startswith("M") else c for c in name)):
        raise InputError(
            f'"{text}" cannot be a site\'s name. Use up to 48 letters and digits, with . - or _ '
            "between them."
        )
    return name


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names that a person, or a file system that ignores case, would take for one."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(identity(name), name)) != name:
            raise InputError(f'"{name}" and "{other}" differ only by case. Choose another name.')


def host_name(text: str) -> str:
    """Return a host name or an IP address in the form that a certificate has it."""
    host = text.strip()
    with suppress(ValueError):
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
        if not address.is_unspecified and "%" not in host:
            return str(address)
    with suppress(UnicodeError):
        host = host.removesuffix(".").encode("idna").decode().lower()
        labels = host.split(".")
        is_name = all(map(_LABEL.fullmatch, labels)) and not labels[-1].isdigit()
        if is_name and len(host) <= _LONGEST_HOST:
            return host
    raise InputError(
        f'--host cannot be "{text}". Give the name or the IP address at which sites reach the '
        "server, such as fl.example.org, and its port with --port."
    )


@dataclass(frozen=True)
class Changes:
    """What the operator asks for. `public_keys` holds the keys that sites sent, by name."""

    host: str | None = None
    port: int | None = None
    sites: Sequence[str] = ()
    public_keys: Mapping[str, str] = field(default_factory=dict)
    revoke: Sequence[str] = ()
    renew: bool = False


def provision(
    folders: KitFolders, changes: Changes
) -> tuple[FederationFile | None, FederationFile]:
    """Make or change a federation. Return it as it was, and as it is."""
    try:
        _plan(folders, changes)  # So that a refusal does not leave even the lock behind.
        folders.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folders.root / kits.PROVISION_LOCK, mode=0o600):
            before, after, new_keys = _plan(folders, changes)
            _write_server(folders, before, after, changes.renew)
            if folders.sites:
                for name in after.sites:
                    kit = folders.sites / name
                    _write_site(kit, folders.server, before, after, new_keys.get(name))
            if after != before:
                after.write(folders.server)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folders.root}: {error.strerror}. Fix that, and repeat the command."
        ) from None
    return before, after


def _plan(
    folders: KitFolders, changes: Changes
) -> tuple[FederationFile | None, FederationFile, dict[str, bytes]]:
    """Return the federation as it is and as it will be, and the private keys that it needs."""
    before = _read_existing(folders)
    if before is None and not (changes.host and (changes.sites or changes.public_keys)):
        raise InputError(f"{folders.root} holds no federation. Make one with --host and --sites.")
    old = before or FederationFile(host=changes.host or "", port=DEFAULT_PORT)
    for name in changes.revoke:
        if name not in old.sites:
            raise InputError(f'There is no site "{name}" to revoke.{did_you_mean(name, old.sites)}')

    sites = {name: key for name, key in old.sites.items() if name not in changes.revoke}
    sites |= changes.public_keys
    require_distinct([*sites, *changes.sites])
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
    return before, after, new_keys


def _read_existing(folders: KitFolders) -> FederationFile | None:
    root = folders.root
    if (folders.server / FederationFile.FILE_NAME).exists():
        # As under sudo. The server could not read the new list, and so would revoke nobody.
        if folders.server.stat().st_uid != os.geteuid():
            raise InputError(f"{root} belongs to another user. Run this as that user.")
        return FederationFile.read(folders.server)
    if root.exists() and any(not path.name.startswith(".") for path in root.iterdir()):
        raise InputError(f"{root} holds files that are not a federation. Choose a new folder.")
    if (ignored := root / kits.GIT_IGNORE).exists() and ignored.read_bytes() != _IGNORE_ALL:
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


def _write_server(
    folders: KitFolders, before: FederationFile | None, after: FederationFile, renew: bool
) -> None:
    kit = folders.server
    if before is None:
        authority = credentials.new_authority()
        write_file(folders.root / kits.GIT_IGNORE, _IGNORE_ALL)
        files = {
            FederationFile.FILE_NAME: FederationFile(host=after.host, port=after.port).to_bytes(),
            kits.GUIDE: templates.server_guide().encode(),
            kits.CA_CERTIFICATE: authority.certificate_pem(),
            kits.CA_KEY: authority.key_pem(),
            kits.SERVER_IDENTITY: credentials.new_server(authority, after.host).pem(),
        }
        write_folder(kit, files)
    elif renew or after.host != before.host:
        authority = Identity.read(kit / kits.CA_CERTIFICATE, kit / kits.CA_KEY)
        if (expiry := authority.certificate.not_valid_after_utc) < datetime.now(UTC):
            raise InputError(
                f"The federation's authority expired on {expiry:%Y-%m-%d}. Provision a new folder, "
                "and send the sites their new kits."
            )
        identity = credentials.new_server(authority, after.host, *after.earlier_hosts)
        write_file(kit / kits.SERVER_IDENTITY, identity.pem())


def _write_site(
    kit: Path,
    server_kit: Path,
    before: FederationFile | None,
    after: FederationFile,
    new_key: bytes | None,
) -> None:
    name = kit.name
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
