"""Machines that are network namespaces: each site has a cable to the server, and no way out."""

import os
import shutil
import subprocess
from contextlib import ExitStack

SERVER_ADDRESS = "10.77.0.1"
_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))
IP = shutil.which("ip", path=_PATH)


def can_make_networks():
    if not (IP and shutil.which("unshare") and shutil.which("nsenter")):
        return False
    cable = ["unshare", "--net", IP, "link", "add", "type", "veth"]
    return subprocess.run(cable, capture_output=True).returncode == 0


class Machine:
    """A namespace without a name, which is gone with its last process even if pytest is killed."""

    def __init__(self, stack):
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, IP, *words.split()], check=True)


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.server = Machine(self)
        self._sites = {}

    def site(self, name):
        if name not in self._sites:
            machine = self._sites[name] = Machine(self)
            address = f"10.77.0.{len(self._sites) + 1}"
            self.server.ip(f"link add name {name} type veth peer name uplink netns {machine.pid}")
            self.server.ip(f"address add {SERVER_ADDRESS} peer {address} dev {name}")
            machine.ip(f"address add {address} peer {SERVER_ADDRESS} dev uplink")
            machine.ip("link set uplink up")
            self.reconnect(name)
        return self._sites[name]

    def cut(self, name):
        self.server.ip(f"link set dev {name} down")

    def reconnect(self, name):
        self.server.ip(f"link set dev {name} up")
