"""Keeping the SuperLink's list of keys equal to the kit's, and telling who comes and goes."""

from pathlib import Path

import httpx
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control.control_http_client import ControlHttpClient

from fedsight.deployment.members import read_members
from fedsight.deployment.service import say
from fedsight.errors import InputError


class Registry:
    """The keys that a running SuperLink admits."""

    def __init__(self, kit: Path, client: ControlHttpClient) -> None:
        self._kit, self._client = kit, client
        self._members = read_members(kit)
        self._online: set[str] = set()
        self._complaints: set[str] = set()

    def update(self) -> bool:
        """Take up the changes to the kit and report on the sites, if the SuperLink answers."""
        try:
            self._update()
        except httpx.HTTPError:
            return False
        return True

    def _update(self) -> None:
        before, complaints = self._members, set()
        try:
            self._members = read_members(self._kit)
        except InputError as error:
            complaints.add(f"{error} Until then the sites stay as they were.")
        for name in sorted(before.keys() | self._members.keys()):
            if name not in self._members:
                say(f"{name} is revoked.")
            elif before.get(name) != self._members[name]:
                say(f"{name} may join with its new key.")

        listed = self._client.ListNodes(ListNodesRequest()).nodes_info
        nodes = {node.public_key: node for node in listed}
        name_of = {key: name for name, key in self._members.items()}
        for key, node in nodes.items():
            if key not in name_of and node.status != NodeStatus.UNREGISTERED:
                self._client.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
        online = set()
        for key, name in name_of.items():
            if key not in nodes:
                self._client.RegisterNode(RegisterNodeRequest(public_key=key))
            elif nodes[key].status == NodeStatus.ONLINE:
                online.add(name)
            elif nodes[key].status == NodeStatus.UNREGISTERED:
                complaints.add(f"{name} has a key that was revoked. Give it a new one.")

        for name in sorted(online ^ self._online):
            change = "has joined" if name in online else "has gone"
            say(f"{name} {change}: {len(online)} of {len(self._members)} sites are connected.")
        for complaint in sorted(complaints - self._complaints):
            say(complaint)
        self._online, self._complaints = online, complaints
