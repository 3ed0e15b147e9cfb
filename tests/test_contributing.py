"""Follow CONTRIBUTING.md to the letter, in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEP = re.compile(
    r"in `(?P<module>fedsight/\S+)`:\s+```python\n(?P<code>.*?)```"
    r".*?`(?P<table>[A-Z]+)` in \[`\S+`\]\((?P<registry>\S+)\).*?```python\n(?P<line>.*?)```",
    re.DOTALL,
)
RUN = """
import json, sys
from tests.support.in_process import run_in_process
run_in_process(json.loads(sys.argv[1]))
"""


def test_a_base_a_method_and_a_source_each_take_one_file_and_one_line(shapes, tiny_model, tmp_path):
    shutil.copytree(ROOT / "fedsight", tmp_path / "fedsight")
    steps = list(STEP.finditer((ROOT / "CONTRIBUTING.md").read_text()))
    assert [step["table"] for step in steps] == ["BASES", "METHODS", "KINDS"]
    for step in steps:
        (tmp_path / step["module"]).write_text(step["code"])
        registry = tmp_path / step["registry"]
        opening = re.compile(rf"^{step['table']}\b.* = .\n", re.MULTILINE)
        imported = "from fedsight.datasets.sources.flat import *\n" * (step["table"] == "KINDS")
        registry.write_text(opening.sub(rf"{imported}\g<0>{step['line']}", registry.read_text()))

    flat, out = tmp_path / "flat", tmp_path / "run"
    flat.mkdir()
    for number, image in enumerate(sorted(shapes.glob("*/*/*"))):
        shutil.copy(image, flat / f"{image.parts[-3]}_{image.parts[-2]}_{number}.png")
    config = {"data": str(flat), "model": str(tiny_model), "out": str(out)}
    config |= {"method": "equal", "base": "clipped", "tune": "full", "rounds": 2}
    subprocess.run(
        [sys.executable, "-c", RUN, json.dumps(config)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        check=True,
    )

    weights = json.loads((out / "result.json").read_text())["weights"]
    assert weights == {site: [1 / 3, 1 / 3] for site in ("lyon", "oslo", "pune")}
    assert "Equal weights over clipped" in (out / "report.html").read_text()
