import numpy as np
import safetensors.numpy

from fedsight.core.files import write_whole
from fedsight.runs.checkpoint import Checkpoint, Progress, read_checkpoint
from fedsight.runs.formats import TrainedRound
from fedsight.runs.resuming import ResumeKey

ARRAYS = {
    "held": np.array([True, False, True]),
    "counter": np.array(7),
    "by columns": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "empty": np.zeros((0, 2)),
    "encoder/half": np.ones(3, np.float16),
}


def described(arrays):
    return {name: (array.dtype, array.shape, array.tolist()) for name, array in arrays.items()}


def test_a_checkpoint_is_a_safetensors_file_and_can_be_read_after_it_is_replaced(tmp_path):
    progress = Progress(
        **{name: {} for name in Progress.model_fields if name != "format_version"}
        | {
            "terms": ResumeKey(terms={"holdout": "Zürich"}, found={}),
            "records": [],
            "latest": TrainedRound(round=1, train_loss=1, weights={}),
            "best_round": None,
        }
    )
    path = tmp_path / "checkpoint"
    write_whole(path, Checkpoint(progress, {"a": ARRAYS}).to_parts())
    expected = {f"a/{name}": array for name, array in ARRAYS.items()}
    assert described(safetensors.numpy.load_file(path)) == described(expected)

    checkpoint = read_checkpoint(path)
    write_whole(path, b"the next one")
    assert checkpoint.progress == progress
    assert described(checkpoint.models["a"]) == described(ARRAYS)
