"""Arrays into Flower's records, and out again."""

import numpy as np
import pytest
from flwr.app import Array
from numpy.testing import assert_array_equal

from fedsight.config import protocol

ARRAYS = {
    "counter": np.array(5),
    "empty": np.zeros((0, 3), np.float32),
    "flags": np.array([True, False]),
    "transposed": np.arange(6.0).reshape(2, 3).T,
}


@pytest.mark.parametrize("name", ARRAYS)
def test_a_record_is_the_one_that_flower_would_make_and_its_view_is_the_array(name):
    record = protocol.to_record(ARRAYS)
    assert record[name] == Array(np.asarray(ARRAYS[name], order="C"))
    view = protocol.take_arrays(record)[name]
    assert_array_equal(view, ARRAYS[name], strict=True)
    assert not view.flags.writeable
    assert not record
