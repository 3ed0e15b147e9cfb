"""`fedq` with the real apps and real encoders, joined without Ray."""

import shutil

import pytest
from numpy.testing import assert_equal

from fedsight.config.protocol import site_name
from fedsight.core.errors import InputError
from fedsight.runs.reading import read_evaluation, read_own_heads, read_quotient_info
from tests.support.images import DINO, RESNET, write_classes
from tests.support.in_process import run_in_process


@pytest.fixture
def config(shapes, tmp_path):
    common = {"method": "fedq", "image-size": 56, "encoders": f"{RESNET},{DINO}"}
    return common | {"data": shapes, "out": tmp_path / "run"}


def test_one_summary_then_calibration_and_the_test(config):
    result, grid = run_in_process(config | {"readout": "prototype"}, spare_nodes=2)
    assert grid.exchanges == ["query", "train", "evaluate", "evaluate"]
    assert [site.encoder for site in result.per_site.values()] == [RESNET, DINO, RESNET]
    assert result.accuracy > 0.85
    classes, rank, anchors = 3, 3, 27
    payload = 4 * (classes * rank + rank + classes + classes * anchors)
    assert payload < result.bytes_per_site < payload + 1200
    lyon = result.per_site["lyon"]
    assert lyon.score_bytes > result.bytes_per_site
    assert lyon.total_upload_bytes == lyon.largest_upload_bytes + lyon.score_bytes


@pytest.mark.parametrize("readout", ["prototype", "moments", "transport"])
def test_sites_learn_the_classes_that_they_lack(config, shapes, tmp_path, readout):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.rmtree(data / "lyon/disc")
    shutil.rmtree(data / "oslo/stripes")
    result, _ = run_in_process(config | {"data": data, "holdout": "pune", "readout": readout})
    assert result.alone_accuracy <= 2 / 3 < 0.85 < result.accuracy
    figures = read_evaluation(config["out"], result)
    assert (figures.shared, figures.overall.images) == (True, 30)
    assert figures.overall.gain.low > 0
    assert result.per_site["lyon"].own_accuracy is None  # The test is not of its own images.
    assert len(read_quotient_info(config["out"]).calibrations) == 2


def test_test_images_play_no_part_in_calibration_or_in_the_choice_of_a_head(
    config, shapes, tmp_path
):
    data, out = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "mislabelled"
    for old, new in (("disc", "spare"), ("ring", "disc"), ("spare", "ring")):
        (data / "pune" / old).rename(data / "pune" / new)
    correct, _ = run_in_process(config | {"holdout": "pune"})
    mislabelled, _ = run_in_process(config | {"holdout": "pune", "data": data, "out": out})
    assert mislabelled.accuracy < 0.5 < correct.accuracy
    assert_equal(read_own_heads(out), read_own_heads(config["out"]))
    calibrations = read_quotient_info(out).calibrations
    assert calibrations == read_quotient_info(config["out"]).calibrations != {}


def test_the_same_seed_gives_the_same_model_whatever_the_order_of_replies(config):
    models = []
    for shuffle in (1, 2):
        run_in_process(config | {"sites": 5, "overwrite": True}, shuffle)
        models.append((config["out"] / "model.safetensors").read_bytes())
    assert models[0] == models[1]


def test_readout_none_uses_no_anchors_and_gives_only_a_geometry(config):
    result, _ = run_in_process(config | {"readout": "none"})
    assert result.accuracy is None
    assert result.per_site["lyon"].train_images == 60 - result.per_site["lyon"].test_images
    assert result.bytes_per_site < 1000
    assert not (config["out"] / "anchors").exists()
    assert "made no classifier" in (config["out"] / "report.html").read_text()


def test_under_privacy_a_site_sends_no_number_but_its_noised_sums(config):
    config |= {"readout": "prototype", "epsilon": 50, "overwrite": True}
    result, grid = run_in_process(config)
    assert result.accuracy > 0.8
    assert result.alone_accuracy is None
    assert "Confidences are not calibrated" in (config["out"] / "report.html").read_text()

    arrays_sent = []
    for reply in (reply for reply in grid.replies if site_name(reply) in result.sites):
        assert not reply.content.metric_records
        for record in reply.content.config_records.values():
            numbers = {key for key, value in record.items() if not isinstance(value, str | bool)}
            assert numbers <= {"noise-scale"}
        arrays_sent += [name for record in reply.content.array_records.values() for name in record]
    assert arrays_sent == ["noised_mixes"] * 3

    first = (config["out"] / "model.safetensors").read_bytes()
    run_in_process(config)
    assert (config["out"] / "model.safetensors").read_bytes() != first


def test_a_site_with_swapped_labels_is_named_in_the_result(config, shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    write_classes(data / "riga", per_class=15)
    for old, new in (
        ("disc", "spare"),
        ("ring", "disc"),
        ("stripes", "ring"),
        ("spare", "stripes"),
    ):
        (data / "pune" / old).rename(data / "pune" / new)
    result, _ = run_in_process(config | {"data": data})
    assert result.outliers == result.better_alone == ["pune"]
    assert result.per_site["lyon"].accuracy > 0.9
    assert 'Warning: "pune" is left out' in capsys.readouterr().out
    assert "3 sites" in (config["out"] / "report.html").read_text()
    pune = result.per_site["pune"]
    assert pune.shared_accuracy == pune.accuracy < 0.2 < 0.8 < pune.own_accuracy

    result, _ = run_in_process(config | {"data": data, "keep-sites": "pune", "overwrite": True})
    assert result.outliers == []
    assert any("kept only because keep-sites" in caution.text for caution in result.cautions)


def test_a_site_to_keep_must_exist(config):
    with pytest.raises(InputError, match=r'no site "lyons" to keep\. Did you mean "lyon"'):
        run_in_process(config | {"keep-sites": "lyons"})


def test_a_site_that_withholds_every_class_is_refused_and_the_rest_go_on(config):
    result, _ = run_in_process(config | {"min-class-images": 11, "anchor-count": 12})
    assert list(result.refused) == ["pune"]
    assert result.per_site["pune"].accuracy is None
    assert result.accuracy > 0.6
    assert result.balanced_accuracy > 0.6
