"""What a site's own file decides, whatever the run asks."""

import hashlib
import json
import os
from contextlib import nullcontext

import pytest

from fedsight.algorithms.fedq.privacy import gaussian_sigma
from fedsight.algorithms.fedq.summary import Contribution
from fedsight.client_app.partner import storage
from fedsight.client_app.partner.limits import (
    PrivateSummary,
    choose_encoder,
    models_of,
    settings_within,
)
from fedsight.config import protocol
from fedsight.config.site_file import PartnerFile, read_partner_file
from fedsight.core.errors import InputError, RefusalError
from fedsight.datasets.images import decoding
from fedsight.runs.summaries import read_private_summaries


def site(**keys):
    keys = {key.replace("_", "-"): value for key, value in keys.items()}
    return PartnerFile(name="lyon", data="/images", **keys)


def test_a_run_cannot_name_a_folder_or_a_device():
    paths = {"data": "/other", "anchors": "/other", "out": "/other"}
    settings = settings_within(site(device="cpu"), paths | {"method": "fedq", "device": "cuda"})
    assert "/other" not in settings.model_dump_json()
    assert (str(settings.data), settings.device) == ("/images", "cpu")
    assert settings_within(site(), {"weights": "/other"}).weights is None
    for run in ({"model": "/other"}, {"model": "../other"}, {"method": "fedq", "encoders": "~/x"}):
        with pytest.raises(RefusalError, match="opens only those that it names itself"):
            choose_encoder(site(), models_of(settings_within(site(), run)), index=0)


@pytest.mark.parametrize("name", ["timm/local-dir:/x", "a/../b", "hf-hub:a/b", "package.module:f"])
def test_a_model_is_named_only_as_a_published_one(name):
    with pytest.raises(RefusalError, match="not the name of a published model"):
        choose_encoder(site(), models_of(settings_within(site(), {"model": name})), index=0)


def test_a_refusal_does_not_tell_where_a_path_leads_at_the_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.toml").symlink_to("jane-doe.toml")
    for name in ("./link.toml", "link.toml", str(tmp_path / "link.toml")):
        with pytest.raises(RefusalError, match=r"server's file link\.toml"):
            choose_encoder(site(), models_of(settings_within(site(), {"model": name})), index=0)


def test_a_site_downloads_only_the_models_that_it_lists():
    file = site(models=["a/a"])
    names = models_of(settings_within(file, {"method": "fedq", "encoders": "a/a,b/b"}))
    assert choose_encoder(file, names, 0).encoder == "a/a"
    with pytest.raises(RefusalError, match=r"not allow the model b/b, only: a/a.*add it to models"):
        choose_encoder(file, names, 1)


def altering(partners, kind, change):
    """Have the server's messages of one kind contradict the run's settings."""
    push = partners.push_messages

    def push_altered(messages):
        for message in messages:
            if message.metadata.message_type == kind:
                change(message.content)
        return push(messages)

    partners.push_messages = push_altered


def test_a_message_cannot_ask_for_a_fuller_summary_than_the_run(partners, fedq):
    partners.write_file("lyon", readouts=["prototype"])
    altering(partners, "train", lambda content: content["config"].update(readout="transport"))
    with pytest.raises(InputError, match="summary for --readout transport, in a run of"):
        partners.submit(fedq | {"readout": "prototype"})
    assert "own_sums" not in (partners.folder / "lyon/sent.jsonl").read_text()


def test_a_site_that_the_run_holds_out_cannot_be_made_to_train(partners, ga):
    altering(partners, "query.prepare", lambda content: content["assignment"].update(trains=True))
    with pytest.raises(InputError, match='"rome": it is asked to train in a run that holds it out'):
        partners.submit(ga)


def test_the_servers_name_for_a_step_cannot_forge_a_line(partners, ga, capsys):
    altering(partners, "query", lambda content: content[protocol.HEADER].update(step="a\nforged"))
    with pytest.raises(InputError, match="There is no class"):  # It ends after the first check.
        partners.submit(ga | {"positive": "none of them"})
    assert "Run run, a\ufffdforged: sent its description" in capsys.readouterr().out


def test_a_site_stores_only_the_files_of_a_run(partners, ga):
    extra = protocol.pack_files({"module.py": b"1", "model.onnx": b"2", "private/x": b"3"})
    altering(partners, "query.deliver", lambda content: content["files"].update(extra))
    partners.submit(ga)
    names = {path.name for path in partners.folder.glob("lyon/models/*/**/*")}
    assert "model.safetensors" in names
    assert not names & {"module.py", "model.onnx", "x"}


def test_an_image_is_hashed_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_COARSEST_TICK_NS", 0)
    read, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *a: read.append(a) or digest(*a))
    (image := tmp_path / "a.png").write_bytes(b"one")
    before, first = image.stat(), decoding.content_digest(image)
    assert (decoding.content_digest(image), len(read)) == (first, 1)
    while image.stat().st_ctime_ns == before.st_ctime_ns:
        image.write_bytes(b"two")
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert decoding.content_digest(image) == hashlib.sha256(b"two").digest()


def test_sites_take_the_runs_encoders_in_turn_unless_they_have_their_own():
    names = models_of(settings_within(site(), {"method": "fedq", "encoders": "a/a,b/b"}))
    assert [choose_encoder(site(models=["a/a", "b/b"]), names, n).encoder for n in range(3)] == [
        "a/a",
        "b/b",
        "a/a",
    ]
    assert choose_encoder(site(encoder="c/c"), names, 0).encoder == "c/c"


@pytest.mark.parametrize(
    ("own", "asked", "key", "expected"),
    [
        ({"min_class_images": 5}, {}, "min_class_images", 5),
        ({"min_class_images": 5}, {"min-class-images": 9}, "min_class_images", 9),
        ({"epsilon": 2}, {}, "epsilon", 2),
        ({"epsilon": 2}, {"epsilon": 8}, "epsilon", 2),
        ({"epsilon": 2}, {"epsilon": 1}, "epsilon", 1),
        ({"epsilon": 2, "delta": 1e-7}, {"epsilon": 1, "delta": 0.1}, "delta", 1e-7),
        ({}, {"epsilon": 1, "delta": 0.01}, "delta", 0.01),
    ],
)
def test_the_stricter_limit_holds(own, asked, key, expected):
    settings = settings_within(site(**own), {"method": "fedq", "readout": "prototype"} | asked)
    assert getattr(settings, key) == expected


@pytest.mark.parametrize(
    ("own", "asked", "message"),
    [
        ({"methods": ["fedq"]}, {}, "does not allow --method ga, only: fedq"),
        ({"readouts": ["prototype"]}, {"method": "fedq"}, "does not allow --readout moments"),
        ({"epsilon": 2}, {"method": "plain"}, "only FedQ adds noise"),
        ({"epsilon": 2}, {"method": "fedq"}, "Set the read-out to prototype"),
        (
            {"min_class_images": 5},
            {"method": "fedq", "readout": "prototype", "epsilon": 1},
            "it withholds small classes",
        ),
    ],
)
def test_a_run_beyond_the_limits_is_refused(own, asked, message):
    with pytest.raises(RefusalError, match=message):
        settings_within(site(**own), asked)


def test_a_small_class_is_neither_named_nor_trained_on(partners, ga):
    classes = ",".join(path.name for path in (partners.data / "lyon").iterdir())
    for path in sorted(partners.data.glob("lyon/ring/*"))[2:]:
        path.unlink()
    partners.write_file("lyon", min_class_images=3)
    result = partners.submit(ga | {"classes": classes, "base": "fedcsa"})
    log = (partners.folder / "lyon/sent.jsonl").read_text()
    counts = json.loads(log.splitlines()[2])["records"]["metrics"]["class-counts"]
    assert [count > 0 for count in counts] == [name != "ring" for name in result.classes]
    assert '"ring"' not in log


def test_no_count_gives_a_withheld_class_away(partners, fedq):
    classes = ",".join(path.name for path in (partners.data / "lyon").iterdir())
    for path in sorted(partners.data.glob("lyon/ring/*"))[2:]:
        path.unlink()
    partners.write_file("lyon", min_class_images=3)
    lyon = partners.submit(fedq | {"classes": classes}).per_site["lyon"]
    assert lyon.train_images + lyon.test_images == 6 + 6


@pytest.mark.parametrize("limit", [{"epsilon": 1}, {"min_class_images": 2}])
def test_a_secret_class_that_the_run_lacks_causes_no_telling_error(partners, fedq, limit, capsys):
    (partners.data / "lyon/rare").mkdir()
    (partners.data / "lyon/ring/000.png").rename(partners.data / "lyon/rare/000.png")
    partners.write_file("lyon", **limit)
    assert "lyon" in partners.submit(fedq | {"readout": "prototype"}).sites
    assert "the run lacks their class: rare" in capsys.readouterr().out
    assert "rare" not in (partners.folder / "lyon/sent.jsonl").read_text()


def test_a_site_that_only_scores_does_not_block_a_private_run():
    run = {"method": "fedq", "readout": "prototype", "epsilon": 1}
    settings = settings_within(site(evaluation_only=True, min_class_images=5), run)
    assert settings.min_class_images == 5


def test_the_budget_is_spent_once_for_each_summary_and_then_refused(partners, fedq, tmp_path):
    def run(name, **changes):
        out = tmp_path / name
        partners.submit(fedq | {"readout": "prototype", "out": out} | changes)
        return read_private_summaries(out)["lyon"].contribution.arrays["noised_mixes"]

    partners.write_file("lyon", epsilon=2, epsilon_budget=3)
    assert (run("first") == run("again")).all()
    with pytest.raises(InputError, match=r"spent ε = 2 of its budget of 3.*--epsilon to 1 or less"):
        run("other anchors", seed=1)
    assert not any(partners.trained.values())

    lines = map(json.loads, (partners.folder / "lyon/sent.jsonl").read_text().splitlines())
    sent = {key for line in lines for record in line.get("records", {}).values() for key in record}
    assert not sent & {"train-images", "data-id", "counts"}


@pytest.mark.parametrize(
    ("earlier", "limits", "is_refused"),
    [
        ([], {"epsilon": 2}, False),
        ([(2, 1e-5)] * 2, {"epsilon": 2, "epsilon-budget": 6}, False),
        ([(1, 0.05)], {"epsilon": 1, "epsilon-budget": 2}, True),
        ([(1e-4, 0.01)] * 3, {"epsilon": 1e-4, "epsilon-budget": 0.01, "delta": 0.01}, True),
    ],
)
def test_the_budget_counts_delta_too(tmp_path, earlier, limits, is_refused):
    file = PartnerFile(name="lyon", data="images", **limits)
    for number, (epsilon, delta) in enumerate(earlier):
        sent = Contribution("", "", {}, gaussian_sigma(epsilon, delta))
        PrivateSummary.of(tmp_path, epsilon, delta, number).load_or_create(lambda sent=sent: sent)
    refusal = pytest.raises(RefusalError, match="together would have δ")
    with refusal if is_refused else nullcontext():
        PrivateSummary.of(tmp_path, file.epsilon, file.delta, "new").require_within_budget(file)


def test_a_private_site_is_not_held_out(partners, fedq):
    partners.write_file("rome", epsilon=2)
    with pytest.raises(InputError, match="so it sends no scores"):
        partners.submit(fedq | {"readout": "prototype", "holdout": "rome"})


def test_no_file_name_leaves_a_site(partners, ga):
    (partners.data / "oslo/ring/jane-doe.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match='"oslo": it cannot use') as raised:
        partners.submit(ga)
    assert "jane-doe" not in str(raised.value) + (partners.folder / "oslo/sent.jsonl").read_text()
    assert partners.submit(ga | {"skip-unreadable": True}).skipped_images == 1


def test_received_files_stay_in_their_folder(partners, ga, tmp_path):
    partners.submit(ga)
    sent = {path.name: path.read_bytes() for path in ga["out"].iterdir()}
    sent |= {"anchors/../../../x": b"1", "anchors//y": b"2", "/z": b"3"}
    (home := tmp_path / "home/kit").mkdir(parents=True)
    folder = storage.store_copy(home, "../run", sent, encoder=None)
    files = [path for path in home.parent.rglob("*") if path.is_file()]
    assert {path.name for path in files} >= {"x", "y"}
    assert all(str(path).startswith((f"{folder}/", f"{folder}.private/")) for path in files)
    assert folder.parent == home / "models"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "data is not set"),
        ('data = ""', "data is not set"),
        ('dat = "x"', 'Did you mean "data"'),
        ('data = "x"\nmethods = "fedq"', "methods must be a list"),
        ('data = "x"\nmethods = ["fed"]', "methods cannot be 'fed'"),
        ('data = "x"\nepsilon-budget = 3', "need epsilon"),
        ('data = "x"\nepsilon = 4\nepsilon-budget = 3', "the total over all runs"),
        ('data = "x"\nepsilon = 4\nevaluation-only = true', "scores are exact"),
        ('data = "x"\nformat-version = 2', "reads version 1"),
    ],
)
def test_a_wrong_site_file_names_the_fix(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(f'name = "lyon"\n{text}')
    with pytest.raises(InputError, match=message):
        read_partner_file(tmp_path / "site.toml")
