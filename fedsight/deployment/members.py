"""Who belongs to a federation: the binding of each site's name to its key."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fedsight.deployment.kits import FederationFile
from fedsight.errors import InputError

# `fedsight serve` sets this to its kit's absolute path, so the ServerApp knows that it is deployed.
SERVER_KIT_VARIABLE = "FEDSIGHT_SERVER_KIT"


def read_members(server_kit: Path) -> dict[str, bytes]:
    """Return each current site's name, with its public key as Flower's `NodeInfo` has it."""
    members = {}
    for name, key in sorted(FederationFile.read(server_kit).sites.items()):
        try:
            members[name] = serialization.load_ssh_public_key(key.encode()).public_bytes(
                serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
            )
        except (ValueError, UnsupportedAlgorithm):
            raise InputError(
                f"The key of {name} in {server_kit / FederationFile.FILE_NAME} is damaged. "
                "Undo the edit, or revoke the site and add it again."
            ) from None
    return members
