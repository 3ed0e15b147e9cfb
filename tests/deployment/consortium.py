"""A real server and three real sites, each started by its own command on its own machine."""

import os
import shutil
from contextlib import ExitStack, suppress

import psutil
import torch

from fedsight.cli import main
from tests.deployment.network import SERVER_ADDRESS, Network
from tests.support.processes import FEDSIGHT, Watched

SITES = ("lyon", "oslo", "pune")
PORT = 8443
CONNECTED = "Connected to"


class Consortium(ExitStack):
    def __init__(self, folder, images):
        super().__init__()
        self.folder, self.images = folder, images
        self.kits = folder / "kits"
        self.server_kit = self.kits / "server"
        self.network = self.enter_context(Network())
        self.server, self.sites = None, {}
        self.provision("--host", SERVER_ADDRESS, "--sites", ",".join(SITES))
        for name in SITES:
            self.network.site(name)
            self.send_kit(name)

    def provision(self, *arguments):
        assert main(["provision", str(self.kits), *map(str, arguments)]) == 0

    def kit(self, name):
        """Where a site keeps its kit: under a name that is hard to quote."""
        return self.folder / f'{name}\'s "own" $kit'

    def send_kit(self, name, images_of=None):
        kit = shutil.copytree(self.kits / "sites" / name, self.kit(name))
        edit(kit / "site.toml", '"images"', f'"{self.images / (images_of or name)}"')
        return kit

    def start(self, machine, *command, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        # As many threads as the simulation in this process has, for the same sums.
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        watched = Watched(*machine.enter, *command, env=environment | variables, cwd=self.folder)
        self.enter_context(watched)
        self.callback(stop, watched)
        return watched

    def serve(self):
        self.server = self.start(self.network.server, FEDSIGHT, "serve", self.server_kit)
        self.server.wait_for_text("Serving")

    def join(self, name, **variables):
        self.sites[name] = self.start_site(name, self.kit(name), **variables)

    def start_site(self, machine_name, kit, *wrapper, **variables):
        machine = self.network.site(machine_name)
        return self.start(machine, *wrapper, FEDSIGHT, "join", kit, **variables)

    def start_all(self, **variables):
        self.serve()
        for name in SITES:
            self.join(name, **variables)
        for site in self.sites.values():
            site.wait_for_text(CONNECTED)

    def submit(self, settings):
        flags = [f"--{key}" if v is True else f"--{key}={v}" for key, v in settings.items()]
        return self.start(self.network.server, FEDSIGHT, "submit", self.server_kit, *flags)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def stop(watched):
    with suppress(psutil.NoSuchProcess):
        watched.process.terminate()
    return watched.finish()


def lose_power(watched):
    """End a command and all that it started at one stroke, so that none can clean up."""
    family = [watched.process, *watched.process.children(recursive=True)]
    for signal in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                signal(process)
    watched.finish()


def wait_for_count(watched, text, count):
    watched.wait_until(
        lambda: watched.output.count(text) >= count or watched.process.poll() is not None
    )
    assert watched.output.count(text) >= count, watched.output
