"""Write tests/release/stored/ with the code of release 0.1.0, which is commit 5fb5bbc.

    git worktree add ../fedsight-0.1.0 5fb5bbc
    PYTHONPATH=../fedsight-0.1.0 python tests/release/make_stored.py

The files stand for what users have on their disks. Never make them with later code, and never
edit one to make a test pass.
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

RELEASE = "5fb5bbc"
STORED = Path(__file__).with_name("stored")
RESNET = "timm/resnet18.a1_in1k"
SITES = {"lyon": (230, 200, 200), "oslo": (190, 220, 230), "pune": (220, 220, 170)}


class Killed(BaseException):
    pass


def main():
    import interface
    from relocation import PLACEHOLDER, relocate

    import fedsight

    checkout = Path(fedsight.__file__).parents[1]
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(RELEASE):
        raise SystemExit(f"Put a checkout of {RELEASE} on PYTHONPATH.")

    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FEDSIGHT_CACHE": f"{scratch}/cache", "FEDSIGHT_AUTO_PRECISION": "fp32"}
        root = Path(scratch, "stored").resolve()
        write_images(root / "images")
        write_model(root / "model", root / "images")
        write_finished_runs(root)
        write_unfinished_runs(root)
        write_partners(root)
        write_kits(root / "kits")
        (root / "interface.json").write_text(as_lines(interface.describe()))
        relocate(root, root, PLACEHOLDER)
        shutil.rmtree(STORED, ignore_errors=True)
        shutil.copytree(root, STORED)


def write_images(folder):
    import numpy as np
    from PIL import Image, ImageDraw

    generator = np.random.default_rng(0)
    for site, tint in SITES.items():
        for shape in ("ellipse", "line", "rectangle"):
            (folder / site / shape).mkdir(parents=True)
            for number in range(4):
                image = Image.new("RGB", (32, 32), tint)
                box = [*generator.integers(1, 10, 2), *generator.integers(20, 31, 2)]
                getattr(ImageDraw.Draw(image), shape)(box, fill="black", width=3)
                image.save(folder / site / shape / f"{number}.png")


def write_model(folder, images):
    import timm
    import torch
    from PIL import Image
    from timm.models._hub import save_for_hf
    from torchvision.transforms.functional import to_tensor

    torch.manual_seed(0)
    narrow = {"channels": (4, 4, 4, 8), "stem_width": 4}
    model = timm.create_model("test_resnet", zero_init_last=False, **narrow)
    # Without BatchNorm statistics, every image would get the same features.
    pixels = torch.stack([to_tensor(Image.open(path)) for path in sorted(images.rglob("*.png"))])
    torch.optim.swa_utils.update_bn([2 * pixels - 1], model)
    save_for_hf(model, folder, model_args=narrow, safe_serialization=True)


def write_finished_runs(root):
    from tests.support.in_process import run_in_process

    common = {"data": root / "images", "holdout": "pune", "image-size": 32}
    for name, flags in {
        "ga": {"model": str(root / "model"), "rounds": 2, "head-rounds": 2, "tensorboard": True},
        "frozen": {"freeze-encoder": True, "rounds": 2},
        "fedq": {"method": "fedq", "encoders": RESNET, "anchor-count": 4},
    }.items():
        run_in_process(common | flags | {"out": root / name})
        (root / f"{name}.csv").write_text(command("predict", root / name, root / "images/pune"))
    command("export", root / "ga")
    summary = ("--data", root / "images/pune", "--out", root / "pune.safetensors")
    command("summarise", root / "fedq", "--encoder", RESNET, *summary)
    sweep = ("--data", root / "images", "--holdout", "pune", "--out", root / "sweep")
    flags = ("--freeze-encoder", "--rounds", 2, "--image-size", 32)
    command("benchmark", *sweep, *flags, "--seeds", 1, "--studies", "bases")
    # These are rebuilt from the other files, and are large.
    for path in (*root.glob("sweep/*.png"), root / "frozen/report.html", root / "fedq/report.html"):
        path.unlink()


def write_unfinished_runs(root):
    from fedsight.server_app import supervised
    from tests.support.in_process import run_in_process

    tuning = {"model": str(root / "model"), "image-size": 32, "base": "scaffold"}
    for name, flags in {
        "frozen": {"freeze-encoder": True, "rounds": 4},
        "fine-tuned": tuning | {"holdout": "pune", "rounds": 4, "average-rounds": 3},
    }.items():
        config = {"data": root / "images"} | flags
        write_unfinished(root / f"unfinished-{name}", run_in_process, config)

    # A checkpoint of the default model has 90 MB, so this run ends before it has one.
    killing = mock.patch.object(supervised, "initial_network", side_effect=Killed)
    with killing, contextlib.suppress(Killed):
        run_in_process({"data": root / "images", "out": root / "unfinished-defaults"})


def write_unfinished(out, start, config):
    """Kill a run after round 2, and keep beside it what the release makes of it when resumed."""
    from fedsight.artifacts.writing import RunWriter

    record = RunWriter.record_checkpoint

    def record_and_die(writer, checkpoint):
        record(writer, checkpoint)
        if checkpoint.progress.latest.round == 2:
            raise Killed

    killing = mock.patch.object(RunWriter, "record_checkpoint", record_and_die)
    with killing, contextlib.suppress(Killed):
        start(config | {"out": out})
    resumed = shutil.copytree(out, out.with_name(out.name.replace("unfinished", "resumed")))
    start(config | {"out": resumed, "resume": True})
    for path in resumed.iterdir():
        if path.name not in ("result.json", "rounds.jsonl", "model.safetensors"):
            path.unlink()


def write_partners(root):
    from tests.support.partners import Partners

    partners = Partners(root / "partners", root / "images")
    partners.write_file("lyon", methods=["ga", "fedq"], readouts=["prototype"], min_class_images=2)
    partners.write_file("pune", evaluation_only=True)
    config = {"freeze-encoder": True, "rounds": 3, "image-size": 32}
    write_unfinished(root / "unfinished-partners", partners.submit, config)
    for site in ("oslo", "pune"):
        shutil.rmtree(partners.folder / site / "models")
        (partners.folder / site / "sent.jsonl").unlink()


def write_kits(folder):
    command("provision", folder, "--host", "localhost", "--sites", "lyon,oslo,pune")
    command("provision", folder, "--revoke", "pune")
    shutil.rmtree(folder / "sites/pune")
    for path in list(folder.rglob("*")):
        if path.is_file() and (b"PRIVATE KEY" in path.read_bytes() or path.suffix == ".lock"):
            path.unlink()
    (folder / ".gitignore").rename(folder / "gitignore")  # It would hide the kits from Git.


def command(*arguments):
    from fedsight.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main([str(argument) for argument in arguments]):
            raise SystemExit(f"fedsight {arguments[0]} failed.")
    return output.getvalue()


def as_lines(sections):
    """Return JSON with a line for each entry of each section."""

    def block(entries):
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{" + ", ".join(f'"{name}": {block(part)}' for name, part in sections.items()) + "}\n"


if __name__ == "__main__":
    main()
