"""Write the examples of a release with that release's code: 5fb5bbc or c20170e.

    git worktree add ../released c20170e
    PYTHONPATH=../released python tests/release/make_stored.py

The first release's are in stored/. The second's, in stored-c20170e/, use its images and its model.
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

STORED = Path(__file__).with_name("stored")
RESNET = "timm/resnet18.a1_in1k"
SITES = {"lyon": (230, 200, 200), "oslo": (190, 220, 230), "pune": (220, 220, 170)}


class Killed(BaseException):
    pass


def main():
    from relocation import PLACEHOLDER, relocate

    import fedsight

    checkout = Path(fedsight.__file__).parents[1]
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)[:7]
    releases = {"5fb5bbc": write_first_release, "c20170e": write_second_release}
    if commit not in releases:
        raise SystemExit(f"Put a checkout of {' or '.join(releases)} on PYTHONPATH.")

    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FEDSIGHT_CACHE": f"{scratch}/cache", "FEDSIGHT_AUTO_PRECISION": "fp32"}
        root = Path(scratch, "stored").resolve()
        written = releases[commit](root)
        relocate(written, root, PLACEHOLDER)
        shutil.rmtree(STORED.with_name(written.name), ignore_errors=True)
        shutil.copytree(written, STORED.with_name(written.name))


def write_first_release(root):
    import interface

    write_images(root / "images")
    write_model(root / "model", root / "images")
    write_finished_runs(root)
    write_unfinished_runs(root)
    write_partners(root)
    write_kits(root / "kits")
    (root / "interface.json").write_text(as_lines(interface.describe()))
    return root


def write_second_release(root):
    for name in ("images", "model"):
        shutil.copytree(STORED / name, root / name)
    (folder := root / "stored-c20170e").mkdir()
    write_second_runs(folder, root / "images", root / "model")
    write_second_checkpoints(folder, root / "images", root / "model")
    write_second_partners(folder, root / "images", root / "model")
    write_kits(folder / "kits")
    # These are rebuilt from the other files, and are large.
    for path in {*folder.rglob("report.html")} - {folder / "threshold/report.html"}:
        path.unlink()
    return folder


def write_second_runs(folder, images, model):
    from safetensors.numpy import load_file, save_file

    from tests.support.in_process import run_in_process

    sources = (f'[[source]]\nsite = "{site}"\ndata = "../images/{site}"\n' for site in SITES)
    (folder / "sources.toml").write_text("\n".join(["format-version = 1\n", *sources]))
    (folder / "model.toml").write_text(
        'format-version = 1\nencoder = "../model"\nmean = [0.6, 0.6, 0.6]\nstd = [0.4, 0.4, 0.4]\n'
    )
    weights = load_file(model / "model.safetensors")
    weights["conv1.0.weight"] = 1.1 * weights["conv1.0.weight"]
    save_file(weights, other := model.with_name("weights.safetensors"))

    common = {"data": images, "holdout": "pune", "image-size": 32}
    head = {"model": str(model), "tune": "head", "rounds": 2}
    threshold = {"positive": "line", "sensitivity": 0.5, "validation-fraction": 0.5}
    fedq = {"method": "fedq", "encoders": str(model), "anchor-count": 4}
    for name, flags in {
        "closed-form": head | {"data": folder / "sources.toml", "model": f"{folder}/model.toml"},
        "threshold": head | threshold,
        "weights": head | {"weights": other},
        "tuned": head | {"tune": "full", "whole-image": True},
        "fedq": fedq,
        "fedq-transport": fedq | {"readout": "transport", "positive": "line"},
    }.items():
        run_in_process(common | flags | {"out": folder / name})
    command("export", folder / "threshold")
    command("evaluate", folder / "threshold", images / "pune", "--out", folder / "evaluated")
    for run in ("closed-form", "fedq"):
        command("adapt", folder / run, images / "pune", "--out", folder / f"{run}-adapted")
        own = command("predict", folder / run, images / "lyon", "--site", "lyon")
        (folder / f"{run}-lyon.csv").write_text(own)
    for path in folder.glob("*/model.json"):
        path.parent.with_suffix(".csv").write_text(command("predict", path.parent, images / "pune"))
    summary = ("--data", images / "pune", "--out", folder / "pune.safetensors")
    command("summarise", folder / "fedq", "--encoder", model, *summary)
    command("update", folder / "fedq", "--add", summary[-1], "--out", folder / "fedq-updated")
    updated = command("predict", folder / "fedq-updated", images / "pune")
    (folder / "fedq-updated.csv").write_text(updated)


def write_second_checkpoints(folder, images, model):
    from tests.support.in_process import run_in_process

    common = {"data": images, "model": str(model), "image-size": 32, "rounds": 3}
    for name, flags in {
        "closed-form": {"tune": "head"},
        "fine-tuned": {"tune": "full", "holdout": "pune"},
        "masked": {"tune": "head", "secure-aggregation": True},
    }.items():
        write_unfinished(folder / f"unfinished-{name}", run_in_process, common | flags)


def write_second_partners(folder, images, model):
    from fedsight.client_app.partner.approval import Approval, decide
    from tests.support.partners import Partners

    partners = Partners(folder / "partners", images)
    lyon = partners.folder / "lyon"
    for site in SITES:
        partners.write_file(site, encoder=str(model), evaluation_only=site == "pune")
    config = {"model": str(model), "tune": "head", "rounds": 3, "image-size": 32}
    write_unfinished(folder / "unfinished-partners", partners.submit, config)
    (copy,) = (lyon / "models").iterdir()
    (folder / "copy.csv").write_text(command("predict", copy, images / "lyon", "--site", "lyon"))
    for site in ("oslo", "pune"):
        shutil.rmtree(partners.folder / site / "models")
        (partners.folder / site / "sent.jsonl").unlink()

    # Another federation, in which lyon approves a run that spends some of its privacy budget.
    partners = Partners(folder.with_name("noised"), images)
    lyon, limits = partners.folder / "lyon", {"epsilon": 4.0, "epsilon_budget": 6.0}
    for site in SITES:
        partners.write_file(site, encoder=str(model), approve_runs=site == "lyon", **limits)
    partners.faults["lyon", "query"] = lambda reply: (
        decide(lyon, Approval.read(lyon).code, False) and reply
    )
    fedq = {"method": "fedq", "encoders": str(model), "readout": "prototype", "epsilon": 4}
    fedq |= {"anchors": folder / "fedq/anchors", "classes": "ellipse,line,rectangle"}
    partners.submit(fedq | {"image-size": 32, "out": folder.with_name("noised-run")})
    shutil.copytree(lyon, folder / "approving", ignore=shutil.ignore_patterns("models", "received"))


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
    from fedsight.runs.writing import RunWriter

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
            shutil.rmtree(path) if path.is_dir() else path.unlink()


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
