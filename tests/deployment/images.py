"""The commands that the Dockerfile's images run, so that the tests run the very same."""

import json
import re
import sys
from pathlib import Path

DOCKER = Path(__file__).parents[2] / "docker"


def instructions(target):
    """Return the last of each instruction in a stage and in those that it is built on."""
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    stages = {}
    for base, name, body in re.findall(
        r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM|\Z)", text, re.M | re.S
    ):
        stages[name] = stages.get(base, {}) | dict(re.findall(r"^([A-Z]+) (.*)", body, re.M))
    return stages[target]


def entry_point(target, kit):
    stage = instructions(target)
    return outside_docker(json.loads(stage["ENTRYPOINT"]) + json.loads(stage["CMD"]), kit)


def health_check(target):
    return json.loads(instructions(target)["HEALTHCHECK"].partition(" CMD ")[2])


def outside_docker(command, kit):
    program, *arguments = command
    return [
        Path(sys.executable).with_name(program),
        *(kit if a == "/kit" else a for a in arguments),
    ]
