"""What partner sites allow when their files set no limit."""

import json
import shutil

import pytest

from fedsight.core.errors import InputError, RunError
from fedsight.runs.reading import read_info
from fedsight.runs.writing import RunWriter
from tests.client_app.partner.test_faults import failing
from tests.support.images import write_classes, write_sites
from tests.support.partners import Partners


@pytest.fixture
def partners(tiny_model, tmp_path):
    data = write_sites(tmp_path / "data", {"lyon": 9, "oslo": 8, "pune": 8})
    return Partners(tmp_path / "kits", data, encoder=str(tiny_model))


@pytest.fixture
def run(tiny_model, tmp_path):
    return {"model": tiny_model, "image-size": 32, "out": tmp_path / "run", "overwrite": True}


def sent_by(partners, site):
    return (partners.folder / site / "sent.jsonl").read_text()


def test_a_run_with_no_setting_is_masked_and_names_no_small_class(partners, run, capsys):
    write_classes(partners.data / "lyon", 4, ["Okonkwo"])
    result = partners.submit(run)
    assert result.secure_aggregation
    assert result.gaps is None
    assert list(result.forecast.by_site) == partners.names
    assert all(site.own_accuracy is not None for site in result.per_site.values())
    log = sent_by(partners, "lyon")
    records = {name for line in map(json.loads, log.splitlines()) for name in line["records"]}
    assert "masked" in records
    assert not records & {"arrays", "sums"}
    assert "Okonkwo" not in log
    assert "Okonkwo" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [{"secure-aggregation": False}, {"base": "scaffold"}])
def test_a_site_refuses_an_open_run_unless_its_file_allows_one(partners, run, flags):
    with pytest.raises(InputError, match=r"set secure-aggregation = false in its site\.toml"):
        partners.submit(run | flags)
    for site in partners.names:
        partners.write_file(site, secure_aggregation=False)
    assert partners.submit(run | flags | {"rounds": 1}).secure_aggregation is False


def test_fedq_needs_no_setting_and_weak_noise_does_not_replace_withholding(
    partners, tiny_model, originals, tmp_path
):
    run = {"method": "fedq", "encoders": tiny_model, "image-size": 32, "out": tmp_path / "run"}
    run |= {"anchors": originals / "anchors", "overwrite": True}
    assert partners.submit(run).secure_aggregation is False
    with pytest.raises(InputError, match="it withholds small classes"):
        partners.submit(run | {"readout": "prototype", "epsilon": 500, "classes": "disc,ring"})


def test_a_site_loads_only_a_well_known_model_unless_its_file_names_another(partners, originals):
    partners.limits = {}
    partners.write_file("lyon")
    run = {"method": "fedq", "encoders": "someone/crafted", "anchors": originals / "anchors"}
    with pytest.raises(InputError, match=r'"lyon": .*does not allow the model someone/crafted'):
        partners.submit(run | {"out": partners.folder / "run"})


def test_the_same_sums_are_added_again_only_as_they_were(partners, run):
    partners.submit(run)
    partners.submit(run)
    with pytest.raises(InputError, match=r"already added .* with other weights"):
        partners.submit(run | {"method": "plain"})
    with pytest.raises(InputError, match=r"already added .* with other weights"):
        partners.submit(run | {"method": "plain", "image-size": 64})  # The counts are the same.

    shutil.copy(partners.data / "oslo/ring/000.png", partners.data / "pune/ring/new.png")
    with pytest.raises(InputError, match=r"already added .* with other images at pune"):
        partners.submit(run)
    assert partners.submit(run | {"seed": 1}).secure_aggregation


@pytest.mark.parametrize("recipe", [{}, {"base": "fedavg", "rounds": 2}], ids=["sums", "updates"])
def test_a_resumed_sum_is_refused_if_a_site_is_missing_the_second_time(
    partners, run, recipe, monkeypatch
):
    run |= recipe | {"quorum": 2}
    with monkeypatch.context() as patch:  # The server has the total, and has not stored it.
        patch.setattr(RunWriter, "record_checkpoint", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            partners.submit(run)
    masked = sent_by(partners, "lyon").count('"masked": ')

    del partners.nodes["pune"]
    with pytest.raises(RunError, match=r"already added .* over other sites \(lyon, oslo, pune\)"):
        partners.submit(run | {"resume": True})
    assert sent_by(partners, "lyon").count('"masked": ') == masked
    partners.connect("pune")
    assert not partners.submit(run | {"resume": True}).missed


@pytest.mark.parametrize(("left", "flags_images"), [("round 1", True), ("for good", False)])
def test_a_tuned_run_adds_the_means_again_only_at_the_same_sites(partners, run, left, flags_images):
    def leave(reply):
        if left == "for good":
            del partners.nodes["pune"]
        return failing(5)(reply)

    partners.faults["pune", 2] = leave  # The first train message fits the head.
    result = partners.submit(run | {"tune": "full", "base": "fedavg", "rounds": 1, "quorum": 2})
    assert "round 1" in result.missed["pune"]
    assert (read_info(run["out"]).familiar_distance is not None) == flags_images
