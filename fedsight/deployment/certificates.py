"""A federation's own certificate authority, and the server's TLS certificate."""

import ipaddress
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsight.deployment.kits import SERVER_IDENTITY, read_file
from fedsight.errors import InputError

AUTHORITY_LIFE = timedelta(days=3652)
SERVER_LIFE = timedelta(days=730)
# A certificate that is a minute old must not be in the future for a site whose clock is slow.
_BACKDATING = timedelta(days=1)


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
    key = ec.generate_private_key(ec.SECP384R1())
    name = _name(f"fedsight authority {token_hex(4)}")
    certificate = (
        _draft(name, key, datetime.now(UTC) + AUTHORITY_LIFE, is_authority=True)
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
        _draft(_name("fedsight server"), key, expiry, is_authority=False)
        .issuer_name(authority.certificate.subject)
        .add_extension(signer, critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority.key, hashes.SHA384())
    )
    return Identity(certificate, key)


def _draft(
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
