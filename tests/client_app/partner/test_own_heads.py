"""At partner sites, a member's head stays with it, and its limits cover the sums."""

import json
import shutil

import pytest
import safetensors.numpy

import fedsight
from fedsight.core.errors import InputError
from fedsight.runs.reading import find_private, read_result
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process
from tests.support.partners import Partners


@pytest.fixture
def config(tmp_path):
    return {"model": RESNET, "image-size": 32, "out": tmp_path / "run"}


def sent(partners, site):
    lines = (partners.folder / site / "sent.jsonl").read_text().splitlines()
    return [json.loads(line).get("records", {}) for line in lines]


def copy_at(partners, site):
    (folder,) = partners.copies_at(site)
    return folder


def test_a_partner_keeps_the_head_that_a_simulation_gives_it(config, shapes, tmp_path):
    partners = Partners(tmp_path / "sites", shapes)
    deployed = partners.submit(config | {"holdout": "oslo"})
    simulation = tmp_path / "simulated"
    simulated, _ = run_in_process(config | {"holdout": "oslo", "data": shapes, "out": simulation})
    models = [folder / "model.safetensors" for folder in (config["out"], simulation)]
    assert models[0].read_bytes() == models[1].read_bytes()
    assert deployed.forecast == simulated.forecast
    assert deployed.adapted_accuracy == simulated.adapted_accuracy
    assert deployed.per_site["lyon"].gain == simulated.per_site["lyon"].gain

    assert not list(config["out"].with_suffix(".private").glob("*.safetensors"))
    assert not any("own-head" in records for records in sent(partners, "lyon"))
    assert any("masked" in records for records in sent(partners, "lyon"))
    assert not any(records.keys() & {"sums", "masked"} for records in sent(partners, "oslo"))
    copy, images = copy_at(partners, "lyon"), sorted((shapes / "lyon/ring").iterdir())
    at_the_site, in_simulation = (fedsight.load(run, site="lyon") for run in (copy, simulation))
    assert (at_the_site.confidences(images) == in_simulation.confidences(images)).all()
    with pytest.raises(InputError, match="only for lyon"):
        fedsight.load(copy, site="pune")


def test_a_partner_gets_a_report_with_its_own_figures_and_warnings(config, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "lyon/ring/000.png", data / "lyon/patient-7.png")
    partners = Partners(tmp_path / "sites", data)
    partners.submit(config)
    page = (copy_at(partners, "lyon") / "report.html").read_text()
    assert "At “lyon”, the site's own model is right on" in page
    assert "patient-7" not in page
    assert "patient-7.png" in find_private(copy_at(partners, "lyon"), "warnings.txt").read_text()
    assert "pune" not in page
    assert list(read_result(copy_at(partners, "lyon")).forecast.by_site) == ["lyon"]
    for elsewhere in (config["out"], copy_at(partners, "pune")):
        assert "patient-7" not in (elsewhere / "result.json").read_text()


def test_a_small_class_stays_out_of_the_sums(config, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    write_classes(data / "lyon", 2, ["rare"])
    partners = Partners(tmp_path / "sites", data)
    partners.submit(config | {"classes": "disc,rare,ring,stripes"})
    head = safetensors.numpy.load_file(config["out"] / "model.safetensors")["head.weight"]
    assert head.any(axis=1).tolist() == [True, False, True, True]


def test_a_site_that_withholds_such_sums_sends_none(config, shapes, tmp_path):
    partners = Partners(tmp_path / "sites", shapes, secure_aggregation=False)
    partners.write_file("lyon", readouts=["prototype", "moments"])
    with pytest.raises(InputError, match=r'"lyon".* Use --base fedavg'):
        partners.submit(config)

    # Fine-tuning falls back on SGD for its first head, and the others' sums serve this site too.
    result = partners.submit(
        config | {"tune": "full", "base": "fedavg", "rounds": 1, "secure-aggregation": False}
    )
    assert not any("sums" in records for records in sent(partners, "lyon"))
    assert any("sums" in records for records in sent(partners, "pune"))
    assert result.per_site["lyon"].own_accuracy is not None
