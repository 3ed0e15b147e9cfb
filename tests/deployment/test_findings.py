"""Several findings in a real, masked federation whose sites label different ones."""

import json

import pytest

from fedsight import load
from fedsight.runs.reading import read_result
from tests.deployment.consortium import Consortium, assert_ends, edit
from tests.support.findings import FINDINGS, LABELLED, write_findings
from tests.support.subgroups import read_rows, write_people

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def test_each_site_gets_a_model_of_all_the_findings(tmp_path, tiny_model):
    data = write_findings(tmp_path / "images")
    with Consortium(tmp_path, data, tiny_model) as consortium:
        for site, labelled in LABELLED.items():
            write_people(data / site / "sheet.csv", read_rows(data / site / "sheet.csv"))
            file = consortium.kit(site) / "site.toml"
            edit(file, f'"{data / site}"', f'"{data / site / "sheet.csv"}"')
            edit(
                file,
                '# label-columns = ["Effusion", "Mass"]',
                f"label-columns = {json.dumps(labelled)}",
            )
        consortium.start_all()
        recipe = {"model": tiny_model, "image-size": 32, "tune": "head", "out": tmp_path / "run"}
        assert_ends(consortium.submit(recipe | {"subgroups": "sex,age"}), 0, "Macro AUROC")

    result = read_result(tmp_path / "run")
    assert result.secure_aggregation
    assert result.macro_auroc > 0.9
    for subgroups in result.subgroups.values():
        assert min(own.groups for own in subgroups.values()) >= 5
        for name, whole in result.findings.items():
            assert (
                sum(own.findings[name].positives for own in subgroups.values()) == whole.positives
            )
    assert result.subgroups["sex"]["female"].macro_auroc > 0.8
    assert '"subgroups": {' not in (consortium.kit("lyon") / "sent.jsonl").read_text()
    (copy,) = consortium.kit("lyon").glob("models/*/result.json")
    assert tuple(read_result(copy.parent).per_site["lyon"].findings) == LABELLED["lyon"]
    assert tuple(load(copy.parent, site="lyon").thresholds) == FINDINGS
