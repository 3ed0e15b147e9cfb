"""torchvision's and Hugging Face's data sets, on small files in their published formats."""

import io
import pickle
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.datasets.source import Source
from fedsight.datasets.sources.libraries import Sample, unpack_once
from fedsight.datasets.sources.reading import read_data
from tests.datasets.helpers import open_image, plan, read, rows, sizes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"Asked {host}"))
    return tmp_path / "cache"


def write_idx(folder, prefix, labels):
    """Write images whose only ink is in row 2, column 5 of the stored array."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((len(labels), 28, 28), np.uint8)
    pixels[:, 2, 5] = 255
    header = struct.pack(">4I", 0x803, *pixels.shape)
    (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
    header = struct.pack(">2I", 0x801, len(labels))
    (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(header + bytes(labels))


@pytest.mark.parametrize(
    ("name", "files", "labels", "classes", "ink"),
    [
        ("mnist", "MNIST/raw/", [0, 9], ("0 - zero", "9 - nine"), (5, 2)),
        ("fashion-mnist", "FashionMNIST/raw/", [9, 0], ("Ankle boot", "T-shirt/top"), (5, 2)),
        ("emnist/letters", "EMNIST/raw/emnist-letters-", [1, 26], ("a", "z"), (2, 5)),
        ("emnist/byclass", "EMNIST/raw/emnist-byclass-", [10, 36], ("A (10)", "a (36)"), (2, 5)),
    ],
)
def test_the_mnist_family(cache, name, files, labels, classes, ink):
    folder, _, prefix = files.rpartition("/")
    write_idx(cache / "torchvision" / folder, f"{prefix}train", labels * 2)
    write_idx(cache / "torchvision" / folder, f"{prefix}test" if prefix else "t10k", labels)
    catalogue = read(f"torchvision:{name}")
    assert [(label, split) for _, label, _, split in rows(catalogue)] == [
        (label, split) for label in classes for split in ("train", "train", "test")
    ]
    assert open_image(catalogue.images.paths[0]).getpixel(ink) == (255, 255, 255)

    shutil.rmtree(cache / "torchvision")  # A node needs only what was unpacked.
    assert read(f"torchvision:{name}").images.paths == catalogue.images.paths


@pytest.mark.parametrize(
    ("name", "folder", "batches", "meta", "kind"),
    [
        (
            "cifar10",
            "cifar-10-batches-py",
            [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
            "batches.meta",
            "",
        ),
        ("cifar100", "cifar-100-python", ["train", "test"], "meta", "fine_"),
    ],
)
def test_cifar(cache, monkeypatch, name, folder, batches, meta, kind):
    # These files cannot have the checksums of the real ones.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    root = cache / "torchvision" / folder
    root.mkdir(parents=True)
    planes = np.repeat(np.array([[10, 20, 30], [40, 50, 60]], np.uint8), 1024, axis=1)
    for batch in batches:
        (root / batch).write_bytes(pickle.dumps({"data": planes, f"{kind}labels": [1, 0]}))
    (root / meta).write_bytes(pickle.dumps({f"{kind}label_names": ["apple", "train"]}))
    catalogue = read(f"torchvision:{name}")
    test = catalogue.part(catalogue.images, "test")
    assert (catalogue.classes, len(catalogue.images)) == (("apple", "train"), 2 * len(batches))
    assert [open_image(path).getpixel((0, 0)) for path in test.paths] == [
        (40, 50, 60),
        (10, 20, 30),
    ]


def test_a_failed_download_says_where_the_files_go(cache, monkeypatch):
    def offline(_):
        raise RuntimeError("Error downloading train-images-idx3-ubyte.gz:")

    monkeypatch.setattr("torchvision.datasets.MNIST.download", offline)
    with pytest.raises(InputError, match=f"Error downloading .* in {cache}/torchvision"):
        read("torchvision:mnist")
    with pytest.raises(InputError, match='Did you mean "cifar10"'):
        read("torchvision:cifar-10")


def png(grey):
    file = io.BytesIO()
    Image.new("L", (4, 4), grey).save(file, "PNG")
    return file.getvalue()


def write_parquet(path, label_column, names, labels, **columns):
    import datasets

    images = [{"bytes": png(number), "path": None} for number in range(len(labels))]
    features = {"image": datasets.Image(), label_column: datasets.ClassLabel(names=names)}
    features |= dict.fromkeys(columns, datasets.Value("string"))
    values = {"image": images, label_column: labels, **columns}
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(values, datasets.Features(features)).to_parquet(path)
    return path


def test_femnist_has_a_site_for_each_writer(tmp_path):
    writers = ["f0000_14"] * 10 + ["f0001_41"] * 20
    path = tmp_path / "femnist [1].parquet"
    write_parquet(path, "character", ["0", "A", "a"], [0, 1, 2] * 10, writer_id=writers)
    federation = plan(f"hf:{path}")
    assert federation.classes == ("0", "A (1)", "a (2)")
    assert {site: sum(n) for site, n in sizes(federation).items()} == {
        "f0000_14": 10,
        "f0001_41": 20,
    }
    assert read(path).images.paths[0].read_bytes() == png(0)

    write_parquet(path, "character", ["x", "y"], [0, 1], writer_id=writers[:2])
    assert read(path).classes == ("x", "y")


def test_a_folder_of_parquet_files_keeps_its_splits(tmp_path):
    for split, labels in {"train": [0, 1, 1], "validation": [0], "test": [1, -1]}.items():
        path = tmp_path / f"pets/data/{split}-00000-of-00001.parquet"
        write_parquet(path, "label", ["cat", "dog"], labels)
    assert [(label, split) for _, label, _, split in rows(read(f"hf:{tmp_path}/pets"))] == [
        *(("cat", "train"), ("cat", "validation")),
        *(("dog", "train"), ("dog", "train"), ("dog", "test")),
    ]


def test_parquet_that_cannot_be_used_is_refused(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a.parquet", "mood", ["glad", "sad"], [0, 1])
    with pytest.raises(InputError, match=r'--label-column\. The columns are "mood"'):
        read(path)
    for _ in ("unpacked", "from the cache"):
        chosen = read(path, label_column="mood")
        assert chosen.classes == ("glad", "sad")
        assert chosen.columns[0] == 'Columns taken: "mood" as the label.'
    path.write_text("not Parquet")
    with pytest.raises(InputError, match=r"Cannot load hf:.*a\.parquet"):
        read(path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install 'fedsight\[hf\]'"):
        read(path)


def test_a_name_reaches_flower_as_it_is_and_a_path_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for given, sent in {
        "torchvision:emnist/digits": "torchvision:emnist/digits",
        "hf:flwrlabs/femnist": "hf:flwrlabs/femnist",
        "hf:./pets": f"hf:{tmp_path}/pets",
        "hf:pets.parquet": f"hf:{tmp_path}/pets.parquet",
    }.items():
        config = Settings.parse({"data": given}).to_run_config()
        assert config == Settings.parse(config).to_run_config() == {"data": sent}


def test_a_source_is_unpacked_whole_and_once(cache):
    def broken(_):
        yield Sample(b"1", ".png", "cat")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unpack_once("pets", "", broken)
    assert list(cache.rglob("*.png")) == []

    calls = []

    def samples(_):
        calls.append(1)
        return [Sample(b"1", ".png", "cat")] * 50

    with ThreadPoolExecutor(4) as threads:
        (manifest,) = set(threads.map(lambda _: unpack_once("pets", "", samples), range(4)))
    assert (len(calls), len(manifest.read_text().splitlines())) == (1, 51)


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


def test_a_name_is_loaded_as_the_library_loads_it(tmp_path, monkeypatch):
    """The library resolves a relative folder as it does a name on the hub, with no network."""
    for split, labels in {"train": [0, 1], "test": [1]}.items():
        write_parquet(tmp_path / f"owner/pets/{split}.parquet", "label", ["cat", "dog"], labels)
    monkeypatch.chdir(tmp_path)
    found = rows(read_data(Source(Path("hf:owner/pets:default"))))
    assert [row[1::2] for row in found] == [("cat", "train"), ("dog", "train"), ("dog", "test")]
