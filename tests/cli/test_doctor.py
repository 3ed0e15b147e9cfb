"""`fedsight doctor`. tests/deployment/test_federation.py runs it against a real server."""

import os
import re
import shutil
import socket
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from fedsight.cli import main
from fedsight.deployment import credentials, diagnosis
from fedsight.deployment.credentials import Identity
from fedsight.models import cpu_kernels
from fedsight.runtime.environment import LOOPBACK
from fedsight.training import self_test
from tests.deployment.consortium import edit


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Run the command on a roomy machine, and return its status, its lines and all its output."""
    monkeypatch.setattr(self_test, "MODEL", "timm/test_vit")
    monkeypatch.setattr(self_test, "IMAGE_SIZE", 32)
    monkeypatch.setattr(self_test, "_IMAGES_TIMED_ON_A_GPU", 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9, total=9e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e10))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def run(*arguments):
        capsys.readouterr()
        status = main(["doctor", *map(str, arguments)])
        output = "".join(capsys.readouterr())
        lines = dict(re.findall(r"(?m)^(\w+(?: file)?) +((?:ok|FAILED|skipped) .*)", output))
        return status, lines, output

    return run


def failed(lines):
    return [name for name, line in lines.items() if line.startswith("FAILED")]


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        yield unused.getsockname()[1]


@pytest.fixture
def kit(tmp_path, shapes, closed_port):
    kits = tmp_path / "Jo O'Neil kits"
    address = ["--host", LOOPBACK, "--port", str(closed_port)]
    assert main(["provision", str(kits), *address, "--sites", "lyon"]) == 0
    shutil.copytree(shapes / "lyon", kits / "sites/lyon/images")
    edit(kits / "sites/lyon/site.toml", '# device = "auto"', 'device = "cpu"')
    return kits / "sites/lyon"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sound_machine_passes_with_no_model_downloaded(doctor, precision, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, lines, output = doctor("--device", "cpu", "--precision", precision)
    assert (status, failed(lines)) == (0, []), output
    assert torch.__version__.partition("+")[0] in lines["Versions"]
    assert lines["Precision"].endswith(precision)
    assert "images a second" in lines["Encoding"]
    assert "images a second" in lines["Training"]
    assert "downloaded when a run first needs them" in lines["Models"]


def test_the_steps_run_on_the_gpu(doctor, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend 80")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (7e10, 8e10))
    status, lines, output = doctor()
    assert status == 0, output
    assert "Pretend 80 (compute capability 8.0), with 70.0 GB of 80.0 GB free" in lines["Device"]
    assert gpu.calls["backward"]


def test_a_kernel_that_computes_wrongly_is_caught(doctor, monkeypatch):
    if not cpu_kernels.can_pack(torch.device("cpu"), torch.float32):
        pytest.skip("needs an x86 CPU")
    linear = cpu_kernels._Packing._linear
    monkeypatch.setattr(cpu_kernels._Packing, "_linear", lambda *given: linear(*given).flip(-1))
    status, lines, _ = doctor("--device", "cpu")
    assert (status, failed(lines)) == (1, ["Encoding"])
    assert "Update PyTorch" in lines["Encoding"]


def test_each_failure_of_a_machine_names_its_fix_and_hides_no_other(doctor, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e9, total=9e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, lines, output = doctor("--device", "cuda")
    fixes = {
        "Memory": "Close other programs",
        "Disk": "set FEDSIGHT_CACHE",
        "Cache": "to a writable folder",
        "Device": "Use --device auto",
    }
    assert (status, failed(lines)) == (2, list(fixes))
    assert all(fix in lines[name] for name, fix in fixes.items())
    assert lines["Training"].startswith("skipped")
    assert tmp_path.name not in output


def test_a_broken_installation_is_quoted_without_its_paths(doctor, monkeypatch):
    def broken(*_, **__):
        raise ImportError("/home/Jo Neil/lib/a.so: no symbol (/srv/jo/b.so), see https://a.org/b")

    monkeypatch.setattr(Path, "home", lambda: Path("/home/Jo Neil"))
    monkeypatch.setattr(self_test, "load_by_name", broken)
    status, lines, output = doctor("--device", "cpu")
    assert (status, failed(lines)) == (1, ["Encoding", "Training"])
    assert "ImportError: PATH: no symbol (PATH), see https://a.org/b. Install" in output
    assert "Traceback" in doctor("--device", "cpu", "--details")[2]


def test_a_name_with_a_space_is_hidden_in_the_environments_folder_too(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.prefix", "/srv/Jo Neil/venv")
        text = "/srv/Jo Neil/venv/lib/a.so: no symbol"
        assert diagnosis._Report(None, False)._without_paths(text) == "PATH: no symbol"


def test_a_sites_faults_are_told_without_a_name(doctor, kit, monkeypatch, closed_port):
    (kit / "images/ring/patient-mary.png").write_text("no image")
    monkeypatch.setenv("HTTPS_PROXY", f"http://proxyuser:hunter2@localhost:{closed_port}")
    status, lines, output = doctor(kit)
    assert (status, failed(lines)) == (2, ["Data", "Connection"])
    assert "61 images, of which 61 were tried. Unreadable: 1." in lines["Data"]
    assert f"the proxy HOST:{closed_port} does not answer" in lines["Connection"]
    assert lines["Clock"].startswith("skipped")
    private = {"mary", "ring", "lyon", "neil", "proxyuser", "hunter2", "localhost", LOOPBACK}
    assert not private & set(re.split(r"[^\w.]+|\.(?!\d)", output.lower()))
    assert "patient-mary.png" in doctor(kit, "--details")[2]


@pytest.mark.parametrize(
    ("old", "new", "check", "fix"),
    [
        ('data = "images"', 'data = "mary"', "Data", "are not there. Set data in site.toml"),
        ('data = "images"', 'data = "mary.csv"', "Data", "cannot be listed. Set data"),
        ('data = "images"', 'date = "mary"', "Site file", 'Did you mean "data"?'),
        ('device = "cpu"', 'device = "mary: jo"', "Site file", "KIT/site.toml: device is wrong: "),
    ],
)
def test_a_wrong_site_file_is_not_quoted(doctor, kit, old, new, check, fix):
    (kit / "mary.csv").write_text("mary,jo\nmary.png,jo\n")
    edit(kit / "site.toml", old, new)
    status, lines, output = doctor(kit, "--device", "cpu")
    assert (status, failed(lines)) == (2, [check, "Connection"])
    assert fix in lines[check]
    assert not re.search("mary|Neil", output)


def test_a_folder_that_is_no_kit_is_bad_input(doctor, tmp_path):
    status, lines, _ = doctor(tmp_path / "absent", "--device", "cpu")
    assert status == 2
    assert "KIT has no server.toml. Name the folder of your site's kit" in lines["Site file"]


def test_the_servers_kit_is_checked_for_its_certificate(doctor, kit):
    server = kit.parents[1] / "server"
    assert doctor(server, "--device", "cpu")[1]["Certificate"].startswith("ok")
    authority = Identity.read(server / "ca.crt", server / "ca.key")
    expired = credentials.new_server(authority, LOOPBACK, life=timedelta(hours=-1))
    (server / "server.pem").write_bytes(expired.pem())
    status, lines, _ = doctor(server, "--device", "cpu")
    assert status == 2
    assert lines["Certificate"].endswith("renew it with: fedsight provision KIT --renew")
