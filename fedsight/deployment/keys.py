"""A site's key pair, in the OpenSSH forms that Flower reads and `ssh-keygen` writes."""

import base64
import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedsight.deployment.kits import SITE_KEY, read_file
from fedsight.errors import InputError

KEYGEN = f'ssh-keygen -t ecdsa -b 384 -N "" -f {SITE_KEY}'


def new_key() -> ec.EllipticCurvePrivateKey:
    """Make a key as `KEYGEN` does."""
    return ec.generate_private_key(ec.SECP384R1())


def private_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return the content of a site's key file."""
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )


def public_line(key: ec.EllipticCurvePublicKey) -> str:
    """Return a public key as one line without a comment, so that equal keys are equal lines."""
    form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_bytes(*form).decode()


def fingerprint(line: str) -> str:
    """Return what `ssh-keygen -l` prints for a public key, for two people to compare."""
    try:
        serialization.load_ssh_public_key(line.encode())
    except (ValueError, UnsupportedAlgorithm):
        return "(a damaged key: revoke the site, and add it again)"
    digest = hashlib.sha256(base64.b64decode(line.split()[1])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a site's own key."""
    content = read_file(path)
    try:
        key = serialization.load_ssh_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{path} is not an ECDSA private key without a passphrase. Restore it, or make one "
            f"with `{KEYGEN}` and send {SITE_KEY}.pub to the server's operator."
        )
    return key


def read_public_key(path: Path) -> str:
    """Read the public key that a site sent."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    mend = f"Ask the site to run `{KEYGEN}` and send {SITE_KEY}.pub."
    if b"PRIVATE KEY" in content:
        raise InputError(f"{path} is a private key, which should not leave its site. {mend}")
    try:
        key = serialization.load_ssh_public_key(content.decode("utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an ECDSA public key, the only kind Flower takes. {mend}")
    return public_line(key)
