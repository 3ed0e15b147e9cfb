"""The names that `fedsight provision` accepts for sites and for the server."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from unicodedata import category

from fedsight.datasets.names import composed, identity
from fedsight.errors import InputError

# A site's name is also the name of its kit's folder, and an item in lists with commas.
_SITE = re.compile(r"[^\W_][\w.-]{0,47}(?<!\.)")
_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
_LONGEST_HOST = 253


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
