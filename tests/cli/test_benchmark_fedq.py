import csv
import json
import shutil

import pytest

from fedsight.experiments.fedq_studies import STUDIES
from tests.support.images import DINO, RESNET
from tests.support.in_process import run_in_process

SETTINGS = {"sites": 4, "image-size": 56, "encoders": f"{RESNET},{DINO}"}


@pytest.fixture
def sweep(fedsight, shapes, tmp_path):
    def call(*options):
        flags = [f"--{key}={value}" for key, value in SETTINGS.items()]
        place = ["--data", shapes, "--out", tmp_path / "sweep", "--alphas", 0.5]
        return fedsight("benchmark", "--method", "fedq", *place, *flags, *options)

    return call


def means_in(folder):
    with (folder / "results.csv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file)
        return {
            (r["table"].partition(",")[0].lower(), r["row"], r["measure"]): float(r["mean"])
            for r in rows
        }


def test_every_study_runs_and_fedq_scores_as_in_a_flower_run(sweep, shapes, tmp_path):
    assert sweep("--seeds", 1, "--studies", ",".join(STUDIES))[0] == 0
    means = means_in(tmp_path / "sweep")

    config = SETTINGS | {"method": "fedq", "data": shapes, "readout": "prototype"}
    result, _ = run_in_process(config | {"out": tmp_path / "run"})
    assert means["comparison", "FedQ prototype", "accuracy"] == pytest.approx(result.accuracy)
    assert means["comparison", "Local-Only", "accuracy"] == pytest.approx(result.alone_accuracy)
    assert means["comparison", "FedQ prototype", "bytes"] == pytest.approx(
        result.bytes_per_site, abs=30
    )
    for baseline in ("FedAvg", "FedProx", "FedTopo", "FedProto", "Rel.-FedTopo", "Sheaf-FRL"):
        assert means["comparison", baseline, "accuracy"] > 0.7, baseline
    assert means["gauge", "FedQ moments", "scrambled"] == means["gauge", "FedQ moments", "accuracy"]
    assert ", p = " in (tmp_path / "sweep/report.md").read_text()
    assert (tmp_path / "sweep/accuracy-against-bytes.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_continues_where_it_stopped_but_only_with_the_same_settings(sweep, tmp_path):
    sweep("--seeds", 1, "--studies", "gate")
    stored = tmp_path / "sweep/cells/gate-0.5-0.json"
    cell = json.loads(stored.read_text())
    cell["rows"]["gate"]["top-5 overlap"] = 0
    stored.write_text(json.dumps(cell))

    sweep("--seeds", 2, "--studies", "gate")
    assert means_in(tmp_path / "sweep")["gate", "gate", "top-5 overlap"] == 0.5
    assert "holds a sweep with --rank 32" in sweep("--rank", 2)[2]
    assert 'Did you mean "gauge"' in sweep("--studies", "guage")[2]


def test_the_datas_own_sites_score_as_in_a_flower_run(fedsight, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "oslo/site.toml").write_text(f'encoder = "{RESNET}"\nimage-size = 32')
    config = {"method": "fedq", "data": data, "image-size": 56, "encoders": RESNET}
    flags = [f"--{key}={value}" for key, value in config.items()]
    flags += ["--alphas=none", "--seeds=1", "--studies=members,validation", "--out", tmp_path / "a"]
    assert fedsight("benchmark", *flags)[0] == 0
    means = means_in(tmp_path / "a")
    assert ("validation", "moments", "with own heads") in means
    assert "Members, the data's own sites" in (tmp_path / "a/report.md").read_text()

    for name, site in run_in_process(config | {"out": tmp_path / "run"})[0].per_site.items():
        columns = ("alone", "moments shared", "moments own")
        assert [means["members", name, column] for column in columns] == pytest.approx(
            [site.alone_accuracy, site.shared_accuracy, site.own_accuracy]
        )
    assert "needs the data's own sites" in fedsight("benchmark", *flags, "--sites=4")[2]
