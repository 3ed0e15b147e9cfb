"""What the server holds in memory as sites and classes are added."""

import errno
import os
import tempfile
import tracemalloc
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict

from fedsight.core.errors import RunError
from fedsight.runtime.flower_internals.messages import act_as_node
from fedsight.server_app.transport import Transport
from tests.server_app.made_up_sites import serve


@pytest.fixture
def peak(tmp_path_factory):
    def measure(classes, sites, width):
        tracemalloc.start()
        try:
            serve(classes, sites, width, tmp_path_factory.mktemp("run"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    serve(2, 2, 2, tmp_path_factory.mktemp("run"))  # A first run imports and caches things.
    return measure


def test_no_matrix_is_held_for_each_site(peak, monkeypatch):
    monkeypatch.setattr("fedsight.server_app.review._MOST_FORECAST_SITES", 3)
    matrix = 4 * 256 * 257 // 2
    assert peak(2, 30, 256) - peak(2, 3, 256) < 27 * matrix / 4


def test_no_matrix_of_classes_by_classes_is_held_for_each_site(peak, monkeypatch):
    monkeypatch.setattr("fedsight.server_app.review._MOST_FORECAST_SITES", 3)
    assert peak(500, 30, 4) - peak(500, 3, 4) < 8 * 500 * 500


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(RunError, match=r"No space left.*or set TMPDIR"):
        serve(2, 2, 2, tmp_path)


def test_simulated_sites_are_all_asked_at_once_and_each_reply_is_passed_on_as_it_comes():
    act_as_node(1)
    nodes, waiting = {"lyon": 2, "oslo": 3, "hangs": 4}, {}

    def push(messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(message.metadata.dst_node_id)
            waiting[message.metadata.message_id] = message
        return list(waiting)

    def pull(ids):
        ready = sorted(set(ids) - {"4"})[-1:]
        return [Message(RecordDict(), reply_to=waiting.pop(id_)) for id_ in ready]

    transport = Transport(SimpleNamespace(push_messages=push, pull_messages=pull), nodes)
    messages = {site: Message(RecordDict(), node, "train") for site, node in nodes.items()}
    seen = [(site, len(waiting)) for site, _ in transport.exchange(messages, "round 1", timeout=1)]
    assert seen == [("oslo", 2), ("lyon", 1)]
