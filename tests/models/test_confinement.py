"""A model's configuration cannot make a library fetch or run anything."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
from huggingface_hub import constants

from fedsight.core.errors import InputError
from fedsight.models.loading import load_by_name
from tests.models.test_families import (
    OPEN_CLIP_HALVES,
    TIMM_VIT,
    edit_config,
    ijepa,
    open_clip_folder,
    saved,
    timm_folder,
)


@pytest.fixture(autouse=True)
def requests(monkeypatch):
    """Go online, to a Hub on this machine that has nothing and notes what it is asked."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield asked
        server.shutdown()


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"attn_implementation": "lab/kernel"}, "attn_implementation"),
        ({"attn_implementation": {"": "lab/kernel"}}, "attn_implementation"),
        ({"_attn_implementation_internal": "lab/kernel"}, "_attn_implementation_internal"),
        ({"vision_config": {"attn_implementation": "flash_attention_2"}}, "attn_implementation"),
        ({"experts_implementation": "lab/kernel"}, "experts_implementation"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
    ],
)
def test_a_key_that_leads_to_other_code_is_refused(tmp_path, requests, changes, key):
    edit_config(saved(tmp_path, *ijepa()[:2]), **changes)
    with pytest.raises(InputError, match=f'sets "{key}"'):
        load_by_name(str(tmp_path))
    assert not requests


def test_an_adapter_is_refused(tmp_path):
    saved(tmp_path, *ijepa()[:2])
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "lab/base"}')
    with pytest.raises(InputError, match="Merge the adapter"):
        load_by_name(str(tmp_path))


def test_timm_is_not_told_where_to_find_weights(tmp_path):
    timm_folder(tmp_path, TIMM_VIT | {"pretrained_cfg_overlay": {"hf_hub_id": "lab/weights"}})
    with pytest.raises(InputError, match='sets "pretrained_cfg_overlay"'):
        load_by_name(str(tmp_path))


def test_a_part_that_is_named_by_its_repository_is_not_fetched(tmp_path, requests):
    config = open_clip_folder(tmp_path, next(iter(OPEN_CLIP_HALVES)))
    config["model_cfg"]["vision_cfg"] = {"timm_model_name": "hf-hub:lab/tower"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="asks for files from elsewhere"):
        load_by_name(str(tmp_path))
    assert not requests

    with pytest.raises(InputError):  # The Hub is back, and would have heard of it.
        load_by_name("lab/tower")
    assert requests


def test_a_plain_model_loads_with_the_hubs_kernels_off(tmp_path, requests, monkeypatch):
    edit_config(saved(tmp_path, *ijepa()[:2]), attn_implementation="eager")
    seen, load = [], transformers.AutoModel.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModel,
        "from_pretrained",
        lambda *a, **k: seen.append(os.environ["USE_HUB_KERNELS"]) or load(*a, **k),
    )
    assert load_by_name(str(tmp_path)).width == 16
    assert (seen, requests) == (["NO"], [])
