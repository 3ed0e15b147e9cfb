"""Bad input ends `fedsight run` with status 2 and one line, before anything is started."""

import shlex
import shutil

import pytest
import torch

from fedsight.cli import main
from tests.support.images import touch_images


@pytest.fixture(autouse=True)
def flower_must_not_start(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "fedsight.runtime.simulation.private_superlink", lambda: pytest.fail("Flower was started")
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "--data is required"),
        ("--data {data}x", "does not exist. Did you mean"),
        ("--data {data}/lyon/disc/000.png", "is a file"),
        ("--data {data} --holdout olso", 'Did you mean "oslo"? Set --holdout to one of: lyon,'),
        ("--data {data}/lyon --holdout oslo", "has classes but no sites"),
        ("--data torchvision:mnst", 'Did you mean "mnist"'),
        ("--data hf:./nowhere", "nowhere does not exist"),
        ("--data {data} --holdout ''", "--holdout is empty"),
        ("--data {data} --model timm/resnet81", 'no pretrained model "resnet81"'),
        ("--data {data} --model ./nowhere", "nowhere is not a folder"),
        ("--data {data} --method fedq --encoders timm/resnet18,dino", '"dino" lacks its source'),
        ("--data {data} --method fedq --encoders ,", "--encoders needs at least one name"),
        ("--data {data} --method fedq --anchors nowhere", "Check the path after --anchors"),
        ("--data {data} --method fedq --model timm/resnet18", "Use --encoders"),
        ("--data {data} --method fedq --epsilon 2", "Set the read-out to prototype"),
        ("--data {data} --method fedq --delta 0.1", "--delta has no effect without --epsilon"),
        ("--data {data} --method fedq --readout none --anchors .", "uses no anchors"),
        ("--data {data} --method fedq --encoders os:abort", '"os:abort" lacks its source'),
        ("--data {data} --rank 4", "--rank does not apply to --method ga"),
        ("--data {data} --method fedx", "it must be 'ga', 'plain' or 'fedq'"),
        ("--data {data} --rounds 0", "--rounds cannot be 0: it must be greater than or equal to 1"),
        ("--data {data} --rounds many", "--rounds cannot be many"),
        ("--data {data} --step-size 1.5", "--step-size cannot be 1.5: it must be less than 1"),
        ("--data {data} --sites 4 --alpha nan", "--alpha cannot be nan"),
        ("--data {data} --augment smudge", "--augment cannot be smudge"),
        ("--data {data} --round 3", "No such option"),
        ("--data {data} --out {data}/run", "lies inside --data"),
        ("--data {data}/lyon --out {data}/oslo --overwrite", "holds files that are not a run"),
        ("--data {data}/lyon --out {data}/oslo/disc/000.png", "Cannot make the run folder"),
        ("--data {data} --out --overwrite", "--out needs a value"),
        ("--data {data} --demo", "either --demo or --data"),
        pytest.param(
            "--data {data} --device cuda",
            "finds no CUDA device",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs no CUDA device"),
        ),
    ],
)
def test_refusal(arguments, expected, shapes, capsys, tmp_path):
    status = main(["run", *shlex.split(arguments.format(data=shapes))])
    output = capsys.readouterr()
    assert (status, output.out) == (2, "")
    assert expected in output.err
    assert len(output.err.splitlines()) == 1
    assert list(tmp_path.glob("runs/*")) == []


def test_a_corrupt_image_is_named(shapes, capsys, tmp_path):
    data = touch_images(shutil.copytree(shapes, tmp_path / "data"), "oslo/ring/cut.png")
    assert main(["run", "--data", str(data), "--holdout", "oslo"]) == 2
    assert f"Cannot read {data}/oslo/ring/cut.png" in capsys.readouterr().err
    assert list(tmp_path.glob("runs/*")) == []
