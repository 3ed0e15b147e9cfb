import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from numpy.testing import assert_allclose

from fedsight.config.protocol import from_record
from fedsight.core.errors import InputError, RunError
from fedsight.fedq import summary_reply
from fedsight.strategies import QuotientOneShot
from tests.support.embeddings import make_sites
from tests.support.local_grid import LocalGrid


def run(sites, shuffle=0, readout="moments", by_site=None, **options):
    def app(message, context):
        name, site = list(sites.items())[context.node_config["partition-id"]]
        if site is None:
            return Message(Error(0, "broken"), reply_to=message)
        if message.metadata.message_type == "train":
            arguments = {"classes": list("abcdefghijkl"), "site": name, "min_class_images": 1}
            arguments |= (by_site or {}).get(name, {})
            return summary_reply(message, site.train, site.labels, site.anchors, **arguments)
        accuracy = site.accuracy(from_record(message.content["arrays"]))
        content = {
            "metrics": MetricRecord({"num-examples": 120, "accuracy": accuracy}),
            "site": ConfigRecord({"name": name}),
        }
        return Message(RecordDict(content), reply_to=message)

    strategy, grid = QuotientOneShot(readout=readout), LocalGrid(app, len(sites), shuffle=shuffle)
    return strategy.start(grid, **options), strategy, grid


@pytest.mark.parametrize("readout", ["prototype", "moments", "transport"])
def test_two_exchanges_give_a_result_that_random_rotations_do_not_change(readout):
    sites, _ = make_sites(1)
    generator = np.random.default_rng(1)
    plain, _, grid = run(sites, readout=readout)
    turned, _, _ = run({name: s.rotated(generator) for name, s in sites.items()}, readout=readout)
    assert grid.exchanges == ["train", "evaluate"]
    assert plain.evaluate_metrics_clientapp[1]["accuracy"] > 0.8
    assert turned.evaluate_metrics_clientapp == plain.evaluate_metrics_clientapp
    geometries = (result.arrays["geometry"].numpy() for result in (turned, plain))
    assert_allclose(*geometries, atol=0.01 if readout == "transport" else 1e-5)  # It has 8 bits.


def test_by_default_a_site_withholds_small_classes_unless_it_adds_noise():
    site = make_sites(0)[0]["site-0"]
    counts = np.bincount(site.labels, minlength=12)

    def sent(readout, **limits):
        def app(message, context):
            if message.metadata.message_type != "train":
                return Message(RecordDict(), reply_to=message)
            embedded = site.train, site.labels, site.anchors
            return summary_reply(message, *embedded, classes=list("abcdefghijkl"), **limits)

        strategy = QuotientOneShot(readout=readout, min_available_nodes=1)
        return from_record(strategy.start(LocalGrid(app, 1)).arrays)

    assert np.isin(counts, [1, 2, 3, 4]).any()
    assert sent("moments")["profile_counts"].tolist() == (counts * (counts >= 5)).tolist()
    assert "mixes" in sent("prototype", epsilon=2)


def test_the_order_of_replies_changes_no_bit():
    sites, _ = make_sites(2)
    assert run(sites, shuffle=1)[0].arrays == run(sites, shuffle=2)[0].arrays


def test_a_failed_site_is_left_out_but_all_failing_is_an_error():
    sites, _ = make_sites(0)
    assert run(sites | {"broken": None})[0].arrays == run(sites)[0].arrays
    with pytest.raises(RunError, match="No site sent a usable summary"):
        run(dict.fromkeys(sites))


def test_sites_with_other_classes_or_anchors_are_refused_and_do_not_score_the_model():
    arguments = {
        "site-1": {"classes": list("bacdefghijkl")},
        "site-4": {"anchors_id": "last year's"},
    }
    result, strategy, _ = run(make_sites(0)[0], by_site=arguments)
    assert list(strategy.findings.refused) == ["site-1", "site-4"]
    assert list(strategy.site_metrics) == ["site-0", "site-2", "site-3", "site-5"]
    assert result.train_metrics_clientapp[1]["sites-used"] == 4


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("labels", lambda labels: labels + 12, "integers from 0 to 11"),
        ("labels", lambda labels: labels[1:], r"must be \(n, d\) and \(n,\)"),
        ("anchors", lambda anchors: anchors[:, 1:], "from the encoder of the images"),
        ("anchors", lambda anchors: None, "needs the embeddings of the anchors"),
    ],
)
def test_a_site_is_told_what_is_wrong_with_its_arrays(field, change, message):
    sites, _ = make_sites(0)
    setattr(sites["site-0"], field, change(getattr(sites["site-0"], field)))
    with pytest.raises(InputError, match=message):
        run(sites)


def test_the_server_is_only_asked_to_evaluate_a_model_that_exists():
    def count_arrays(server_round, arrays):
        return MetricRecord({"arrays": len(arrays)})

    result, _, _ = run(make_sites(0)[0], evaluate_fn=count_arrays)
    assert result.evaluate_metrics_serverapp == {1: MetricRecord({"arrays": 5})}


def test_wrong_arguments_are_refused():
    with pytest.raises(InputError, match="one round"):
        run(make_sites(0)[0], num_rounds=3)
    with pytest.raises(InputError, match='readout cannot be "best"'):
        QuotientOneShot(readout="best")
