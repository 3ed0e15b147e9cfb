"""What the operator asks of `fedsight provision`, read from its flags."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unicodedata import category

from fedsight.core.errors import InputError
from fedsight.core.files import absolute
from fedsight.core.names import composed
from fedsight.deployment.credentials import read_public_key

# A site's name is also the name of its kit's folder, and an item in lists with commas.
_SITE = re.compile(r"[^\W_][\w.-]{0,47}(?<!\.)")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_LONGEST_HOST = 253


@dataclass(frozen=True)
class Changes:
    """Changes to a federation. `public_keys` holds the keys that sites sent, by name."""

    host: str | None
    port: int | None
    sites: Sequence[str]
    public_keys: Mapping[str, str]
    revoke: Sequence[str]
    renew: bool

    def __post_init__(self) -> None:
        if self.port is not None and not 0 < self.port < 2**16:
            raise InputError(f"--port cannot be {self.port}: it must be from 1 to 65535.")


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
