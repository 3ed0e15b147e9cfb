"""A federation's certificate authority, the server's TLS certificate, and the sites' key pairs."""

import base64
import hashlib
import ipaddress
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsight.core.errors import InputError
from fedsight.deployment.kits import SERVER_IDENTITY, SITE_KEY, read_file

KEYGEN = f'ssh-keygen -t ecdsa -b 384 -N "" -f {SITE_KEY}'

AUTHORITY_LIFE = timedelta(days=3652)
SERVER_LIFE = timedelta(days=730)
# A certificate that is a minute old must not be in the future for a site whose clock is slow.
_BACKDATING = timedelta(days=1)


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
    hint = f"Ask the site to run `{KEYGEN}` and send {SITE_KEY}.pub."
    if b"PRIVATE KEY" in content:
        raise InputError(f"{path} is a private key, which should not leave its site. {hint}")
    try:
        key = serialization.load_ssh_public_key(content.decode("utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an ECDSA public key, the only kind Flower takes. {hint}")
    return public_line(key)


@dataclass(frozen=True)
class Identity:
    """A certificate with its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def read(cls, certificate_file: Path, key_file: Path) -> Self:
        """Read the two from PEM files, which may be one and the same."""
        certificate, content = read_certificate(certificate_file), read_file(key_file)
        try:
            key = serialization.load_pem_private_key(content, password=None)
        except (ValueError, TypeError):
            key = None
        public_key = certificate.public_key()
        if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == public_key:
            return cls(certificate, key)
        raise _damaged(key_file)

    def certificate_pem(self) -> bytes:
        """Return the public half."""
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def key_pem(self) -> bytes:
        """Return the secret half."""
        return self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def pem(self) -> bytes:
        """Return both as one file, so that a renewal replaces them in one step."""
        return self.certificate_pem() + self.key_pem()


def read_certificate(path: Path) -> x509.Certificate:
    """Read the certificate in a PEM file."""
    content = read_file(path)
    try:
        return x509.load_pem_x509_certificate(content)
    except ValueError:
        raise _damaged(path) from None


def _damaged(path: Path) -> InputError:
    if path.name == SERVER_IDENTITY:
        return InputError(f"{path} is damaged. Make a new one with: {renewal_command(path.parent)}")
    return InputError(f"{path} is damaged. Restore it from a copy of the kit.")


def renewal_command(server_kit: Path) -> str:
    """Return what the operator types for a new certificate."""
    return f"fedsight provision {shlex.quote(str(server_kit))} --renew"


def new_authority() -> Identity:
    """Make an authority that can sign servers' certificates, and no other authority's."""
    key, name = new_key(), _name(f"fedsight authority {token_hex(4)}")
    certificate = (
        _certificate_builder(name, key, datetime.now(UTC) + AUTHORITY_LIFE, is_authority=True)
        .issuer_name(name)
        .sign(key, hashes.SHA384())
    )
    return Identity(certificate, key)


def new_server(authority: Identity, *hosts: str, life: timedelta = SERVER_LIFE) -> Identity:
    """Make a certificate for host names or IP addresses."""
    key = ec.generate_private_key(ec.SECP256R1())
    expiry = min(datetime.now(UTC) + life, authority.certificate.not_valid_after_utc)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    certificate = (
        _certificate_builder(_name("fedsight server"), key, expiry, is_authority=False)
        .issuer_name(authority.certificate.subject)
        .add_extension(signer, critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority.key, hashes.SHA384())
    )
    return Identity(certificate, key)


def _certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, expiry: datetime, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _BACKDATING)
        .not_valid_after(expiry)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
