"""Checkpoints in the forms in which they are published."""

import re

import numpy as np
import pytest
import torch
from torchvision.models import DenseNet

from fedsight.core.errors import InputError
from fedsight.models.weights import load_weights


def network():
    return DenseNet(growth_rate=2, block_config=(1, 1), num_init_features=4, num_classes=3)


def old_names(state):
    return {"module.net." + re.sub(r"(norm|conv)([12])", r"\1.\2", k): v for k, v in state.items()}


def assert_loads(path, state):
    load_weights(loaded := network(), path)
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)


FORMS = {
    "any key": lambda state: {"loss": torch.ones(1), "best": state},
    "nested": lambda state: {"model": {"epoch": 3, "ours": state}},
    "beside another model": lambda state: {"model": {"w": torch.ones(2)}, "encoder": state},
    "the usual key first": lambda state: {"ema": network().state_dict(), "model": state},
    "NumPy": lambda state: {"net": state, "auc": np.float32(0.9), "losses": np.ones(3)},
    "old names": lambda state: {"state_dict": old_names(state)},
}


@pytest.mark.parametrize("wrap", FORMS.values(), ids=FORMS)
def test_the_state_dict_is_found(tmp_path, wrap, caplog):
    torch.save(wrap(state := network().state_dict()), tmp_path / "best.pth")
    assert_loads(tmp_path / "best.pth", state)
    assert not caplog.text


def test_a_file_of_old_pytorch_and_numpy_loads(tmp_path):
    path, state = tmp_path / "model.pth.tar", network().state_dict()
    torch.save({"net": state, "auc": np.float64(1)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert_loads(path, state)


def test_a_choice_between_models_is_named(tmp_path, caplog):
    state = network().state_dict()
    torch.save({"online": state, "target": network().state_dict()}, tmp_path / "best.pth")
    assert_loads(tmp_path / "best.pth", state)
    assert '"online" is used' in caplog.text


def test_weights_that_do_not_match_are_refused_under_any_key(tmp_path):
    state = network().state_dict()
    del state["features.conv0.weight"]
    torch.save({"best": state}, tmp_path / "best.pth")
    with pytest.raises(InputError, match=r"They lack features\.conv0\.weight"):
        load_weights(network(), tmp_path / "best.pth")


def test_no_code_in_the_file_is_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    checkpoint = {"net": network().state_dict(), "scores": np.array([Touching()])}
    torch.save(checkpoint, tmp_path / "best.pth")
    with pytest.raises(InputError, match="not a plain state dict"):
        load_weights(network(), tmp_path / "best.pth")
    assert not (tmp_path / "touched").exists()
