"""What can be known of the images without an engine. The other tests run their commands."""

import json
import os
import shutil
import subprocess
from unittest import mock

import pytest
from pathspec import PathSpec

from fedsight.cli import main
from fedsight.runtime.flower_version import DEPLOYED_FLOWER
from tests.deployment.images import DOCKER, health_check, instructions
from tests.support.requirements import skip_unless


def compose_config(*files):
    for command in (["docker", "compose"], ["docker-compose"]):
        version = [*command, "version"]
        if shutil.which(command[0]) and not subprocess.run(version, capture_output=True).returncode:
            break
    else:
        skip_unless(False, "needs Docker Compose")
    arguments = [
        *(f"--file={file}" for file in files),
        "--profile=setup",
        "config",
        "--format=json",
    ]
    environment = os.environ | {"IMAGES": "/photos"}
    return json.loads(subprocess.check_output(command + arguments, cwd=DOCKER, env=environment))


def test_no_image_runs_as_root_and_the_two_site_images_start_alike():
    server, site, cuda = map(instructions, ("server", "site", "site-cuda"))
    assert all(int(image["USER"]) > 0 for image in (server, site, cuda))
    assert all(site[key] == cuda[key] for key in ("ENTRYPOINT", "CMD", "HEALTHCHECK"))


def test_the_cuda_image_keeps_pytorch_from_looking_for_a_compiler():
    common_utils = pytest.importorskip("torch._native.common_utils")
    variables = dict(pair.split("=") for pair in instructions("site-cuda")["ENV"].split())
    with mock.patch.dict(os.environ, variables, clear=True):
        assert common_utils.check_native_jit_disabled.__wrapped__()


def test_the_images_are_built_with_the_lock_and_with_nothing_else_that_lies_around():
    patterns = (DOCKER.parent / ".dockerignore").read_text().splitlines()
    ignored = PathSpec.from_lines("gitignore", patterns)
    needed = ("locks/flower-1.42.txt", "fedsight/cli/entry.py", "fedsight/py.typed")
    assert not any(map(ignored.match_file, needed))
    assert all(map(ignored.match_file, ("kits/server/ca.key", "fedsight/cli/scan.png")))
    # Buildah would not look for the modules inside a folder that is excluded.
    assert not ignored.match_file("fedsight/cli")


def test_the_images_install_the_flower_that_deployment_is_tested_with():
    for stage in ("cpu-packages", "cuda-packages"):
        assert f"'{DEPLOYED_FLOWER}'" in instructions(stage)["RUN"]


@pytest.mark.parametrize(
    ("files", "site_target"),
    [(["compose.yaml"], "site"), (["compose.yaml", "compose.cuda.yaml"], "site-cuda")],
)
def test_compose_gives_each_container_its_own_kit_and_a_health_check(files, site_target, tmp_path):
    services = compose_config(*files)["services"]
    setup = services.pop("provision")
    _, *arguments = setup["entrypoint"] + setup["command"]
    assert main([str(tmp_path) if word == "/kits" else word for word in arguments]) == 0
    assert services.keys() == {"server", "lyon", "oslo", "pune"}

    for name, service in services.items():
        target = service["build"]["target"]
        assert target == ("server" if name == "server" else site_target)
        assert service["healthcheck"]["test"] == ["CMD", *health_check(target)]
        (mount,) = (volume for volume in service["volumes"] if volume["source"] == "kits")
        kit = tmp_path / mount["volume"]["subpath"]
        assert (mount["target"], kit.name, kit.is_dir()) == ("/kit", name, True)
        assert not any(map(service.get, ("user", "entrypoint", "command", "ports")))
