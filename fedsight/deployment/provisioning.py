"""Writing a federation's kits, and changing them later.

Every check comes before the first write, and the list of members is written last. So a command
that was refused has changed nothing, and one that was cut short can be repeated.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from fedsight.deployment import certificates, keys, kits, templates
from fedsight.deployment.certificates import Identity
from fedsight.deployment.kits import Federation, ServerAddress, write_file, write_folder
from fedsight.deployment.names import require_distinct
from fedsight.errors import InputError, did_you_mean
from fedsight.site_file import FILE_NAME as SITE_FILE

DEFAULT_PORT = 8443


@dataclass(frozen=True)
class Changes:
    """What the operator asks for. `public_keys` holds the keys that sites sent, by name."""

    host: str | None = None
    port: int | None = None
    sites: Sequence[str] = ()
    public_keys: Mapping[str, str] = field(default_factory=dict)
    revoke: Sequence[str] = ()
    renew: bool = False


def provision(folder: Path, changes: Changes) -> tuple[Federation | None, Federation]:
    """Make or change the federation in a folder. Return it as it was, and as it is."""
    try:
        _plan(folder, changes)  # So that a refusal does not leave even the lock behind.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / kits.LOCK, mode=0o600):
            before, after, new_keys = _plan(folder, changes)
            _write_server(folder, before, after, changes.renew)
            for name in after.sites:
                _write_site(folder, name, before, after, new_keys.get(name))
            if after != before:
                write_file(folder / kits.SERVER / Federation.FILE_NAME, after.to_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Mend that, and repeat the command."
        ) from None
    return before, after


def _plan(folder: Path, changes: Changes) -> tuple[Federation | None, Federation, dict[str, bytes]]:
    """Return the federation as it is and as it will be, and the private keys that it needs."""
    before = _read_existing(folder)
    if before is None and not (changes.host and (changes.sites or changes.public_keys)):
        raise InputError(f"{folder} holds no federation. Make one with --host and --sites.")
    old = before or Federation(host=changes.host or "", port=DEFAULT_PORT)
    for name in changes.revoke:
        if name not in old.sites:
            raise InputError(f'There is no site "{name}" to revoke.{did_you_mean(name, old.sites)}')

    sites = {name: key for name, key in old.sites.items() if name not in changes.revoke}
    sites |= changes.public_keys
    require_distinct([*sites, *changes.sites])
    given_up = [key for name, key in old.sites.items() if sites.get(name) != key]
    revoked = (*old.revoked_keys, *given_up)

    new_keys = {}
    for name in (*changes.sites, *changes.public_keys):
        if sites.get(name, "") != old.sites.get(name):
            _require_own_kit(folder, name)
        if name not in sites:
            # A key that is in the kit already is from a command that was cut short.
            if (found := _key_in(folder / kits.SITES / name)) and found not in revoked:
                sites[name] = found
            else:
                key = keys.new_key()
                sites[name] = keys.public_line(key.public_key())
                new_keys[name] = keys.private_bytes(key)
    _require_own_keys(sites, revoked)

    host, port = changes.host or old.host, changes.port or old.port
    after = Federation(host=host, port=port, revoked_keys=revoked, sites=sites)
    return before, after, new_keys


def _read_existing(folder: Path) -> Federation | None:
    if (folder / Federation.FILE_NAME).exists():
        raise InputError(f"{folder} is the server's kit. Name the folder that holds it.")
    if (folder / kits.SERVER / Federation.FILE_NAME).exists():
        # As under sudo. The server could not read the new list, and so would revoke nobody.
        if (folder / kits.SERVER).stat().st_uid != os.geteuid():
            raise InputError(f"{folder} belongs to another user. Run this as that user.")
        return Federation.read(folder / kits.SERVER)
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} holds files that are not a federation. Choose a new folder.")
    return None


def _is_own_kit(folder: Path, name: str) -> bool:
    theirs = folder / kits.SITES / name / kits.CA_CERTIFICATE
    ours = folder / kits.SERVER / kits.CA_CERTIFICATE
    return theirs.is_file() and theirs.read_bytes() == kits.read_file(ours)


def _require_own_kit(folder: Path, name: str) -> None:
    kit = folder / kits.SITES / name
    if kit.exists() and not _is_own_kit(folder, name):
        raise InputError(f"{kit} exists, and is no kit of this federation. Move it away.")


def _require_own_keys(sites: Mapping[str, str], revoked: Sequence[str]) -> None:
    owners: dict[str, str] = {}
    for name, key in sites.items():
        if key in revoked:
            raise InputError(f"That key of {name} was revoked. Ask the site to make a new one.")
        if (owner := owners.setdefault(key, name)) != name:
            raise InputError(f"{name} and {owner} have the same key. Each site needs its own.")


def _key_in(kit: Path) -> str | None:
    path = kit / kits.SITE_KEY
    return keys.public_line(keys.read_private_key(path).public_key()) if path.exists() else None


def _write_server(folder: Path, before: Federation | None, after: Federation, renew: bool) -> None:
    kit = folder / kits.SERVER
    if before is None:
        authority = certificates.new_authority()
        write_file(folder / ".gitignore", b"*\n")
        files = {
            Federation.FILE_NAME: Federation(host=after.host, port=after.port).to_bytes(),
            kits.GUIDE: templates.SERVER_GUIDE.encode(),
            kits.CA_CERTIFICATE: authority.certificate_pem(),
            kits.CA_KEY: authority.key_pem(),
            kits.SERVER_IDENTITY: certificates.new_server(authority, after.host).pem(),
        }
        write_folder(kit, files)
    elif renew or after.host != before.host:
        authority = Identity.read(kit / kits.CA_CERTIFICATE, kit / kits.CA_KEY)
        if (expiry := authority.certificate.not_valid_after_utc) < datetime.now(UTC):
            raise InputError(
                f"The federation's authority expired on {expiry:%Y-%m-%d}. Provision a new folder, "
                "and send the sites their new kits."
            )
        write_file(kit / kits.SERVER_IDENTITY, certificates.new_server(authority, after.host).pem())


def _write_site(
    folder: Path, name: str, before: Federation | None, after: Federation, new_key: bytes | None
) -> None:
    kit = folder / kits.SITES / name
    address = ServerAddress(host=after.host, port=after.port).to_bytes()
    has_new_key = before is None or before.sites.get(name) != after.sites[name]
    if _is_own_kit(folder, name):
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
            kits.CA_CERTIFICATE: kits.read_file(folder / kits.SERVER / kits.CA_CERTIFICATE),
        }
        write_folder(kit, files | ({kits.SITE_KEY: new_key} if new_key else {}))
