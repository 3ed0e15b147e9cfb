"""The operator's side of a running SuperLink: Flower's Control API, on loopback."""

import os
from pathlib import Path
from typing import Self

import httpx
from flwr.proto.control_pb2 import ListNodesRequest
from flwr.supercore.control.control_http_client import ControlHttpClient

from fedsight.deployment import kits
from fedsight.deployment.kits import KitFile
from fedsight.deployment.service import LOOPBACK


class Control(KitFile):
    """How to reach the SuperLink that runs from a kit. The file goes when the SuperLink does."""

    FILE_NAME = f"{kits.FLOWER_SCRATCH}/control.toml"
    KIT = "the kit of a running server"

    port: int
    authority: str

    def connect(self) -> ControlHttpClient:
        """Return a client that talks to this SuperLink, and to nothing else on its port."""
        # httpx would otherwise send even this to the web proxy that the environment names.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""  # noqa: SIM112
        if LOOPBACK not in direct.split(",") and direct != "*":
            os.environ["no_proxy"] = ",".join(filter(None, (LOOPBACK, direct)))
        return ControlHttpClient.from_server_address(
            f"{LOOPBACK}:{self.port}",
            insecure=False,
            root_certificates=self.authority.encode(),
            interceptors=[],
        )

    def answers(self) -> bool:
        """Tell whether the SuperLink is there."""
        try:
            with self.connect() as client:
                client.ListNodes(ListNodesRequest())
        except httpx.HTTPError:
            return False
        return True

    @classmethod
    def find(cls, kit: Path) -> Self | None:
        """Return the way to the server that is running from a kit, if one is."""
        if not os.path.exists(kit / cls.FILE_NAME):  # noqa: PTH110 (never raises)
            return None
        control = cls.read(kit)
        return control if control.answers() else None
