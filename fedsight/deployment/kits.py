"""The files of a kit: the folder from which the server, or one site, runs.

docs/deployment.md describes them for users.
"""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal, Self

import tomli_w
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsight.config import key_of
from fedsight.core.errors import InputError, first_line
from fedsight.core.files import write_whole, write_whole_folder

# In every kit.
GUIDE, CA_CERTIFICATE, LOG = "README.md", "ca.crt", "flower.log"
# While a command runs from a kit: its lock, and the scratch folders of Flower and of the proxy.
LOCK, FLOWER_SCRATCH, PROXY_SCRATCH = ".lock", ".flower", ".proxy"
# In the server's kit.
CA_KEY, SERVER_IDENTITY = "ca.key", "server.pem"
# In a site's kit: its key, and an empty file that is there once the server has admitted it.
SITE_KEY, HAS_JOINED = "site.key", ".joined"
# An empty file that is there for as long as a site is in contact with the server.
CONNECTED = f"{FLOWER_SCRATCH}/connected"

# `fedsight serve` sets this to its kit's absolute path, so the ServerApp knows that it is deployed.
SERVER_KIT_VARIABLE = "FEDSIGHT_SERVER_KIT"
# With each message, a site's worker prints this, the run's id and its name, for `join` to read.
LOG_RUN = "Answering for the run"


def end_marker(kit: Path, run_id: int | str) -> Path:
    """Return the empty file by which `fedsight join` tells its worker that a run has ended."""
    return kit / FLOWER_SCRATCH / f"ended-{run_id}"


class KitFile(BaseModel):
    """A TOML file that fedsight writes into a kit."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=key_of, populate_by_name=True
    )
    FILE_NAME: ClassVar[str]
    KIT: ClassVar[str]

    format_version: Literal[1] = 1

    @classmethod
    def read(cls, kit: Path) -> Self:
        """Read this file from a kit."""
        path = kit / cls.FILE_NAME
        try:
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{kit} has no {cls.FILE_NAME}. Name {cls.KIT}.") from None
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Run this as the user who owns the kit."
            ) from None
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["loc"] == ("format-version",):
                raise InputError(f"{path} is from a newer fedsight. Upgrade this one.") from None
            reason = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except ValueError as error:
            reason = first_line(error)
        raise InputError(f"{path} is damaged ({reason}). Undo the edit, or restore the file.")

    @classmethod
    def find(cls, kit: Path) -> Self | None:
        """Return this file, unless it is missing or damaged."""
        with suppress(InputError):
            return cls.read(kit)
        return None

    def write(self, kit: Path) -> None:
        """Replace this file in a kit."""
        write_file(kit / self.FILE_NAME, self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        return tomli_w.dumps(self.model_dump(by_alias=True, mode="json")).encode()


class ServerAddress(KitFile):
    """Where sites reach the server."""

    FILE_NAME = "server.toml"
    KIT = "the folder of your site's kit, which the server's operator sends you"

    host: str = Field(min_length=1)
    port: int = Field(ge=1, le=65535)

    @property
    def address(self) -> str:
        """The host and port as a URL has them."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class FederationFile(ServerAddress):
    """The server's addresses, each site's public key in OpenSSH's form, and the revoked keys."""

    FILE_NAME = "federation.toml"
    KIT = "the folder `server` that `fedsight provision` wrote"

    # The certificate names these too, so that sites can move to `host` one by one.
    earlier_hosts: tuple[str, ...] = ()
    revoked_keys: tuple[str, ...] = ()
    sites: dict[str, str] = {}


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


def read_file(path: Path) -> bytes:
    """Read a key or a certificate that a kit must have."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Restore it from a copy of the kit, and run "
            "this as the user who owns the kit."
        ) from None


def write_file(path: Path, content: bytes) -> None:
    """Put a file in place whole or not at all, where only this user can read it."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_whole(path, content, private=True)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put a new folder in place whole or not at all, where only this user can read it."""
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    write_whole_folder(folder, files, private=True)
