"""Runs at partner sites, from the check to each site's copy of the model."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from PIL import ExifTags, Image

import fedsight
from fedsight.client_app.partner import answering
from fedsight.config.protocol import SiteAssignment
from fedsight.core.errors import InputError, RunError
from fedsight.models.loading import load_by_name
from fedsight.runs.finished import Run
from fedsight.runs.migrations import upgrade_registration
from tests.support.images import RESNET
from tests.support.in_process import run_in_process


def assert_same_as_simulated(partners, config, **simulation_only):
    result = partners.submit(config)
    simulated = config["out"].with_name("simulated")
    expected, _ = run_in_process(
        config | {"data": partners.data, "out": simulated, "device": "cpu"} | simulation_only
    )
    model = "model.safetensors"
    assert (config["out"] / model).read_bytes() == (simulated / model).read_bytes()
    assert (result.classes, result.sites) == (expected.classes, expected.sites)
    assert result.accuracy == expected.accuracy
    return result


@pytest.mark.parametrize("head_rounds", [1, ""], ids=["head-by-sgd", "head-from-sums"])
def test_fine_tuning_gives_the_simulations_model(partners, ga, head_rounds):
    tuning = {"tune": "full", "base": "scaffold", "rounds": 2, "head-rounds": head_rounds}
    assert_same_as_simulated(partners, ga | tuning | {"holdout": ""})


@pytest.mark.parametrize("base", ["fedavg", "discriminant"])
def test_an_evaluation_only_site_is_a_held_out_one(partners, ga, base):
    partners.write_file("rome", evaluation_only=True)
    result = assert_same_as_simulated(partners, ga | {"base": base, "holdout": ""}, holdout="rome")
    assert (result.holdout, partners.trained["rome"]) == ("rome", 0)


@pytest.mark.parametrize("holdout", ["", "rome"])
def test_fedq_gives_the_simulations_model(partners, fedq, holdout):
    assert_same_as_simulated(partners, fedq | {"holdout": holdout})


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_each_site_gets_the_model_and_no_other_sites_figures(
    partners, method, model, request, tmp_path
):
    on_server = str(shutil.copytree(model, tmp_path / "on the server"))
    config = request.getfixturevalue(method) | {
        "model" if method == "ga" else "encoders": on_server
    }
    partners.submit(config)
    images = sorted(partners.data.glob("rome/*/000.png"))
    expected = fedsight.load(config["out"]).confidences(images)
    shutil.rmtree(on_server)
    for site in partners.names:
        (copy,) = partners.copies_at(site)
        result = json.loads((copy / "result.json").read_text())
        assert (list(result["per_site"]), result["weights"]) == ([site], None)
        private = sorted(path.name for path in copy.with_suffix(".private").glob("*.*"))
        private.remove("mistakes.html")
        listed = (copy.with_suffix(".private") / "split.csv").read_text()
        assert [name for name in partners.names if f"/{name}/" in listed] == [site]
        if site in result["sites"]:
            sums = ["sums.safetensors"] if result["method"] == "fedq" else []
            assert private == ["own-heads.safetensors", "settings.json", "split.csv", *sums]
            heads = safetensors.torch.load_file(
                copy.with_suffix(".private") / "own-heads.safetensors"
            )
            assert {name.split("/")[0] for name in heads} == {site}
        else:
            assert private == ["settings.json", "split.csv"]
        page = (copy / "report.html").read_text()
        assert f"At “{site}”, the" in page
    np.testing.assert_array_equal(fedsight.load(copy).confidences(images), expected)
    assert Run.read(copy).figures is None


def test_a_site_that_missed_the_model_gets_it_on_resume(partners, ga, capsys):
    partners.faults["rome", "evaluate.review"] = lambda reply: partners.nodes.pop("rome") and reply
    partners.submit(ga)
    assert 'Site "rome" is not connected. It lacks the model' in capsys.readouterr().out
    partners.connect("rome")
    partners.submit(ga | {"resume": True})
    assert not any(partners.trained.values())
    assert [len(partners.copies_at(s)) for s in partners.names] == [1] * 4


def test_a_site_logs_every_message_and_calls_the_run_by_its_name(partners, ga, capsys):
    result = partners.submit(ga | {"out": ga["out"].with_name("skin-march")})
    log = partners.folder / "lyon/sent.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    ending = ["query.sums", "evaluate", "evaluate", "evaluate.review", "query.deliver"]
    kinds = ["query", "query.prepare", *["train"] * 3, *ending]
    assert [line["kind"] for line in lines] == kinds
    assert lines[2]["records"]["arrays"]["head.bias"]["shape"] == [3]
    assert sum(line["bytes"] for line in lines[2:9]) == result.per_site["lyon"].total_upload_bytes
    assert log.stat().st_mode & 0o077 == 0

    assert {line["run_name"] for line in lines} == {"skin-march"}
    assert len(list(partners.folder.glob("lyon/models/skin-march-*/model.json"))) == 1
    output = capsys.readouterr().out
    assert output.count("Run skin-march starts. Method: ga") == 4
    assert output.count("This site only tests.") == 1
    assert output.count("Run skin-march, round 2 of 3: sent trained weights") == 3
    assert output.count("Run skin-march has ended.") == 4


def test_a_site_that_cannot_log_sends_nothing(partners, ga):
    (partners.folder / "oslo/sent.jsonl").mkdir()
    with pytest.raises(RunError, match=r'"oslo" failed: it cannot write sent\.jsonl'):
        partners.submit(ga)


def test_a_weights_file_reaches_the_sites_and_the_stored_model(partners, ga, model, tmp_path):
    tensors = load_by_name(str(model)).network.state_dict()
    changed = {name: t * 0.5 if t.ndim == 4 else t for name, t in tensors.items()}
    weights = tmp_path / "ours.safetensors"
    safetensors.torch.save_file(changed, weights)
    result = assert_same_as_simulated(partners, ga | {"weights": weights})
    weights.unlink()

    (copy,) = partners.copies_at("rome")
    images = sorted(partners.data.glob("rome/*/*.png"))
    labels = fedsight.load(copy).predict(images)
    assert (
        np.mean([a == p.parent.name for a, p in zip(labels, images, strict=True)])
        == result.accuracy
    )
    with pytest.raises(InputError, match="finished run with --weights"):
        partners.submit(ga | {"resume": True, "weights": ga["out"].with_name("other.pt")})
    published = ga | {"out": tmp_path / "published"}
    partners.submit(published)
    stored = [(c["out"] / "model.safetensors").read_bytes() for c in (ga, published)]
    assert stored[0] != stored[1]


def test_the_check_lists_every_site_and_stops_on_a_misspelt_class(partners, ga, capsys):
    (partners.data / "oslo/ring").rename(partners.data / "oslo/rings")
    with pytest.raises(InputError, match=r'"oslo" has the class "rings".*Did you mean "ring"'):
        partners.submit(ga)
    rows = [line.split()[1:5] for line in capsys.readouterr().out.splitlines()]
    assert ["oslo", "trains", "cpu", answering.version("fedsight")] in rows
    assert ["rome", "evaluates", "cpu", answering.version("fedsight")] in rows
    assert not any(partners.trained.values())


def test_sites_may_lack_classes_that_the_run_lists(partners, ga):
    classes = [path.name for path in (partners.data / "lyon").iterdir()]
    shutil.rmtree(partners.data / "oslo/ring")
    with pytest.raises(InputError, match=f'add --classes "{",".join(sorted(classes))}"'):
        partners.submit(ga)
    assert_same_as_simulated(partners, ga | {"classes": ",".join(classes)})


def test_another_version_is_refused_with_both_numbers(partners, ga, monkeypatch):
    monkeypatch.setattr(answering, "version", lambda _: "0.0.1")
    with pytest.raises(InputError, match=r'"lyon": it has fedsight 0\.0\.1, and the server \d'):
        partners.submit(ga)


def test_a_name_is_bound_to_its_key(partners, ga):
    partners.write_file("oslo", name="lyon")
    with pytest.raises(InputError, match=r'key is that of "oslo".*claims the name "lyon"'):
        partners.submit(ga | {"quorum": 2})


def test_another_encoder_is_refused(partners, ga):
    partners.write_file("oslo", image_size=40)
    with pytest.raises(InputError, match='"oslo": its encoder is not the server\'s'):
        partners.submit(ga)


def test_a_sites_copy_has_a_head_for_its_own_encoder_and_no_anchors(partners, fedq, tmp_path):
    partners.write_file("lyon", encoder=RESNET, image_size=40)
    partners.submit(fedq)
    (copy,), images = partners.copies_at("lyon"), sorted(partners.data.glob("lyon/ring/*"))
    assert not list(copy.rglob("*.png"))
    own = {"site_file": partners.folder / "lyon/site.toml"}
    assert fedsight.load(copy, site="lyon", **own).predict(images[0]) == ["ring"]
    moved = shutil.copytree(copy, tmp_path / "moved")
    assert fedsight.load(moved, **own).predict(images[0]) == ["ring"]


def test_sites_receive_the_anchors_pixels_and_not_their_tags(partners, fedq, tmp_path):
    anchors, tags = tmp_path / "tagged", Image.Exif()
    anchors.mkdir()
    tags[ExifTags.Base.Artist] = "Okonkwo"
    for number, path in enumerate(fedq["anchors"].rglob("*.png")):
        tagged = anchors / f"Okonkwo{number}{('.png', '.jpg')[number % 2]}"
        Image.open(path).convert("RGB").save(tagged, exif=tags, comment="Okonkwo")
        assert b"Okonkwo" in tagged.read_bytes()
    assert partners.submit(fedq | {"anchors": anchors}).accuracy > 0.7
    files = [path for path in partners.folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files if "received" in path.parts} == {".png", ".jpg"}
    assert not [path for path in files if b"Okonkwo" in path.read_bytes() or "Okonkwo" in path.name]


def test_anchors_that_change_at_a_site_are_refused_and_then_sent_again(partners, fedq):
    def spoil(reply):
        first, second, *_ = sorted(partners.folder.glob("oslo/received/*/*"))
        shutil.copy(first, second)
        return reply

    partners.faults["oslo", "query.prepare"] = spoil
    with pytest.raises(InputError, match=r'"oslo": the files that the server sent are missing or'):
        partners.submit(fedq)
    assert not partners.submit(fedq | {"resume": True}).refused


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "images"}, "--data is for simulations"),
        ({"anchors": ""}, "Give --anchors a folder"),
        ({"holdout": "roma"}, 'Did you mean "rome"'),
        ({"quorum": 5}, "only 4 sites train"),
    ],
)
def test_wrong_settings_are_refused(partners, fedq, changes, message):
    with pytest.raises(InputError, match=message):
        partners.submit(fedq | changes)


def test_a_sites_assignment_is_read_from_a_released_checkpoint():
    assignment = {"classes": ["a", "b"], "trains": True, "keeps_test": False, "turn": 2}
    assignment |= {"parcel_id": "files", "fingerprint": None, "data_id": "images"}
    stored = upgrade_registration({"brief": assignment, "readiness": {}})
    read = SiteAssignment.unpack(stored["assignment"])
    assert (read.encoder_index, read.files_id, read.data_id) == (2, "files", "images")
    assert upgrade_registration(stored) == stored
