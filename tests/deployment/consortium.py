"""A real server and three real sites, each started by its image's command on its own machine."""

import os
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from fedsight.cli import main
from tests.deployment.images import entry_point, health_check, outside_docker
from tests.deployment.network import SERVER_ADDRESS, Network, can_make_networks
from tests.support.in_process import run_in_process
from tests.support.processes import FEDSIGHT, Watched, as_flags
from tests.support.requirements import skip_unless

SITES = ("lyon", "oslo", "pune")
CONNECTED = "Connected to"


class Consortium(ExitStack):
    def __init__(self, folder, images, model):
        super().__init__()
        skip_unless(can_make_networks(), "needs root and iproute2, to make network namespaces")
        skip_unless(shutil.which("nginx") or Path("/usr/sbin/nginx").exists(), "needs nginx")
        self.folder, self.images, self.model = folder, images, model
        self.kits = folder / "the consortium's $kits"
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
        return self.folder / f'{name}\'s "own" kit'

    def send_kit(self, name, images_of=None):
        kit = shutil.copytree(self.kits / "sites" / name, self.kit(name))
        edit(kit / "site.toml", '"images"', f'"{self.images / (images_of or name)}"')
        edit(kit / "site.toml", '# encoder = "./encoder"', f'encoder = "{self.model}"')
        edit(kit / "site.toml", '# device = "auto"', 'device = "cpu"')  # For the same bits.
        return kit

    def allow_open_runs(self):
        for name in SITES:
            edit(
                self.kit(name) / "site.toml",
                "# secure-aggregation = 3",
                "secure-aggregation = false",
            )

    def start(self, machine, *command, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        # As many threads as the simulation in this process has, for the same sums.
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        watched = Watched(*machine.enter, *command, env=environment | variables, cwd=self.folder)
        self.enter_context(watched)
        self.callback(stop, watched)
        return watched

    def serve(self, *wrapper):
        command = entry_point("server", self.server_kit)
        self.server = self.start(self.network.server, *wrapper, *command)
        self.server.wait_for_text("Serving")

    def join(self, name, **variables):
        path = [str(Path(__file__).with_name("faulty")), os.environ.get("PYTHONPATH")]
        faults = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "FAULTS": str(self.kit(name))}
        self.sites[name] = self.start_site(name, self.kit(name), **faults, **variables)
        return self.sites[name]

    def start_site(self, machine_name, kit, *wrapper, **variables):
        machine = self.network.site(machine_name)
        return self.start(machine, *wrapper, *entry_point("site", kit), **variables)

    def behind_proxy(self, name):
        """Block a site's direct way to the server, and return the variables that name a proxy."""
        self.network.site(name).ip("rule add ipproto tcp dport 8443 prohibit")
        script = Path(__file__).with_name("forward_proxy.py")
        self.start(self.network.server, sys.executable, script, SERVER_ADDRESS, 3128, 8443)
        return {"HTTPS_PROXY": f"http://{SERVER_ADDRESS}:3128"}

    def start_all(self):
        for name in SITES:
            self.join(name, **self.behind_proxy(name) if name == "pune" else {})
        self.serve()
        for site in self.sites.values():
            site.wait_for_text(CONNECTED)

    def is_healthy(self, name=None):
        machine = self.network.site(name) if name else self.network.server
        check = health_check("site" if name else "server")
        command = outside_docker(check, self.kit(name) if name else self.server_kit)
        checker = self.start(machine, *command)
        status = checker.finish()
        assert not checker.output
        return status == 0

    def plan(self, name, round_number, fault):
        """Have a function of faulty/sitecustomize.py strike. The file is there once it has."""
        (self.kit(name) / f"{round_number}.fault").write_text(fault)
        return self.kit(name) / f"{round_number}.taken"

    def submit(self, settings):
        flags = as_flags(settings)
        return self.start(self.network.server, FEDSIGHT, "submit", self.server_kit, *flags)

    def operate(self, command, *arguments):
        """Run `status` or `cancel` to its end."""
        watched = self.start(self.network.server, FEDSIGHT, command, self.server_kit, *arguments)
        watched.finish()
        return watched

    def assert_same_as_simulated(self, settings):
        simulated = settings["out"].with_suffix(".simulated")
        run_in_process(settings | {"data": self.images, "out": simulated, "device": "cpu"})
        model = "model.safetensors"
        assert (settings["out"] / model).read_bytes() == (simulated / model).read_bytes()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def stop(watched):
    with suppress(psutil.NoSuchProcess):
        watched.process.terminate()
    return watched.finish()


def wait_while_running(watched, condition):
    watched.wait_until(lambda: condition() or watched.process.poll() is not None)
    assert condition(), watched.output


def wait_for_count(watched, text, count):
    wait_while_running(watched, lambda: watched.output.count(text) >= count)


def assert_ends(watched, status, *texts):
    assert watched.finish() == status, watched.output
    assert "Traceback" not in watched.output
    for text in texts:
        assert text in watched.output
