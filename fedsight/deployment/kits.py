"""What the server's kit and a site's kit hold. docs/deployment.md describes them for users."""

import tomllib
from pathlib import Path
from typing import ClassVar, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsight.config import key_of
from fedsight.errors import InputError, first_line

# In the folder that `fedsight provision` writes.
SERVER, SITES = "server", "sites"
# In every kit.
GUIDE, CA_CERTIFICATE, LOCK, LOG = "README.md", "ca.crt", ".lock", "flower.log"
# In the server's kit.
CA_KEY, SERVER_IDENTITY = "ca.key", "server.pem"
# In a site's kit.
SITE_KEY = "site.key"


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

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        return tomli_w.dumps(self.model_dump(by_alias=True, mode="json")).encode()


class Address(KitFile):
    """Where sites reach the server."""

    host: str = Field(min_length=1)
    port: int = Field(ge=1, le=65535)

    @property
    def address(self) -> str:
        """The host and port as a URL has them."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Federation(Address):
    """The server's address, each site's public key in OpenSSH's form, and the keys given up."""

    FILE_NAME = "federation.toml"
    KIT = "the folder `server` that `fedsight provision` wrote"

    revoked_keys: tuple[str, ...] = ()
    sites: dict[str, str] = {}


class Membership(Address):
    """The server's address, and the name and public key by which it knows this site."""

    FILE_NAME = "membership.toml"
    KIT = "the folder of your site's kit, which the server's operator sends you"

    name: str
    public_key: str
