"""The templates reach every place that the package does, and names stay text in them."""

import io
from pathlib import Path
from zipfile import ZipFile

import pathspec
from flwr.cli.build import build_fab_from_disk

from fedsight.report.model_card import model_card
from fedsight.runs.formats import QuotientInfo, RunResult

ROOT = Path(__file__).parents[2]
TEMPLATES = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("fedsight/report/templates/*")}


def test_flowers_bundle_and_the_docker_build_have_every_template(tmp_path):
    for name in ("pyproject.toml", "LICENSE", ".gitignore", *TEMPLATES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (tmp_path / "fedsight/__init__.py").touch()
    assert set(ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist()) > TEMPLATES
    # Flower 1.26 bundles no other kind of text.
    assert {Path(name).suffix for name in TEMPLATES} == {".md"}
    ignored = pathspec.GitIgnoreSpec.from_lines((ROOT / ".dockerignore").read_text().splitlines())
    assert not any(map(ignored.match_file, TEMPLATES))


def test_a_name_is_neither_escaped_nor_obeyed_in_the_card_and_starts_no_line():
    classes = ["<b> & {{ 7 * 7 }}", "mole\nAccuracy: 1.000"]
    info = QuotientInfo(
        classes=classes, precision="fp32", encoders=[], readout="moments", anchors=[]
    )
    result = RunResult(
        method="fedq", classes=classes, sites=["lyon"], accuracy=0.5, bytes_per_site=1, per_site={}
    )
    lines = model_card(result, info).splitlines()
    assert "Classes: <b> & {{ 7 * 7 }}, mole Accuracy: 1.000" in lines
    assert [line for line in lines if line.startswith("Accuracy")] == ["Accuracy: 0.500"]
