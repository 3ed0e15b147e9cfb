"""The labels of several Parquet files are joined by name."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedsight.core.errors import InputError
from tests.datasets.helpers import read, rows
from tests.datasets.sources.test_libraries import cache, png, write_parquet  # noqa: F401

CARD = """---
dataset_info:
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: {class_label: {names: [cat, dog]}}}
---
"""


def write_numbers(path, labels, **columns):
    images = [{"bytes": png(number), "path": "x.png"} for number in range(len(labels))]
    pq.write_table(pa.table({"image": images, "label": labels, **columns}), path)


def labels_of(folder):
    return [(label, split) for _, label, _, split in sorted(rows(read(f"hf:{folder}")))]


def test_each_file_has_its_own_order_of_classes(tmp_path):
    write_parquet(tmp_path / "set/train-0.parquet", "label", ["cat", "dog"], [0, 1])
    write_parquet(tmp_path / "set/train-1.parquet", "label", ["emu", "dog", "cat"], [0, 2])
    write_parquet(tmp_path / "set/test-0.parquet", "label", ["dog", "cat"], [0, -1])
    trained = [(label, "train") for label in ("cat", "dog", "emu", "cat")]
    assert labels_of(tmp_path / "set") == [*trained, ("dog", "test")]


def test_numbers_get_names_only_from_the_folders_card(tmp_path):
    write_parquet(tmp_path / "set/train.parquet", "label", ["dog", "cat"], [0, 1])
    write_numbers(tmp_path / "set/test.parquet", [0])
    with pytest.raises(InputError, match="others only number them"):
        read(f"hf:{tmp_path}/set")
    (tmp_path / "set/README.md").write_text(CARD)
    assert labels_of(tmp_path / "set") == [("dog", "train"), ("cat", "train"), ("cat", "test")]


def test_a_table_follows_the_rules_of_a_sheet(tmp_path):
    write_numbers(path := tmp_path / "a.parquet", [0.0, 2.0, -1.0, float("nan")])
    assert (read(path).classes, len(read(path).unlabelled)) == (("0.0", "2.0"), 2)
    write_numbers(path, [["a", "b"], ["a"]])
    with pytest.raises(InputError, match="several findings"):
        read(path)
    write_numbers(path, [0, 1] * 3, PatientKey=[1, 1, 2, 2, 3, 3])
    with pytest.raises(InputError, match='"PatientKey" may name patients'):
        read(path)
