"""`fedsight check` on small trees in the layouts in which well-known data sets are published."""

import csv

import numpy as np
import pytest
from PIL import Image

from fedsight.cli import main
from fedsight.core.errors import InputError
from tests.datasets.helpers import read, rows
from tests.datasets.sources.test_masks import disc, photograph, save


@pytest.fixture
def check(capsys):
    """Run the command, and return its line of counts and the catalogue that a run would use."""

    def check(data, **columns):
        flags = [f"--{name.replace('_', '-')}={title}" for name, title in columns.items()]
        assert main(["check", str(data), *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        return next(line for line in lines if line.startswith("Images:")), read(data, **columns)

    return check


def write_table(path, header, table):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *table])
    return path


def groups(catalogue):
    return {path.stem: name for path, name in catalogue.group_names.items()}


def test_ham10000(tmp_path, check):
    table = [
        [f"HAM_{n // 2:07}", f"ISIC_{24306 + n:07}", ("bkl", "mel", "nv")[n // 4], "histo"]
        for n in range(12)
    ]
    for n, row in enumerate(table):
        save(photograph(n), tmp_path / f"HAM10000_images_part_{n % 2 + 1}/{row[1]}.jpg")
        row += [f"{40 + n // 2 * 5}.0", "male", "scalp", "vidir_modern"]
    header = "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"
    for data in (write_table(tmp_path / "HAM10000_metadata.csv", header, table), tmp_path):
        counts, found = check(data, label_column="dx")
        assert counts == "Images: 12  Classes: 3  Groups: 6"
        assert sorted(rows(found)) == [(f"{row[1]}.jpg", row[2], None, None) for row in table]
        assert groups(found) == {row[1]: row[0] for row in table}
    with pytest.raises(InputError, match=r"metadata\.csv disagrees with the folders"):
        read(tmp_path)


def test_busi(tmp_path, check):
    expected = []
    for n, label in enumerate(["benign", "malignant", "normal"] * 3):
        stem = tmp_path / "Dataset_BUSI_with_GT" / label / f"{label} ({n // 3 + 1})"
        expected.append((save(photograph(n), stem.with_suffix(".png")).name, label, None, None))
        for ending in ("_mask.png", "_mask_1.png")[: 1 + (n == 0)]:
            mask = Image.fromarray(np.asarray(disc(0 if label == "normal" else 5 + n)) > 0)
            save(mask, stem.with_name(stem.name + ending))
    counts, found = check(tmp_path)
    assert counts == "Images: 9  Classes: 3"
    assert sorted(rows(found)) == sorted(expected)


def test_chexpert_with_one_finding(tmp_path, check):
    root, expected = tmp_path / "CheXpert-v1.0-small", set()
    header = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Cardiomegaly,Pleural Effusion"
    for folder, split, first, findings in (
        ("train", "train", 1, ["1.0", "0.0", "1.0", "1.0", "0.0", "-1.0", "", "0.0"]),
        ("valid", "validation", 64541, ["0.0", "1.0", "0.0"]),
    ):
        table = []
        for n, finding in enumerate(findings):
            patient = f"patient{first + n // 2:05}"
            path = f"{root.name}/{folder}/{patient}/study{n % 2 + 1}/view1_frontal.jpg"
            save(photograph(first + n), tmp_path / path)
            normal = "1.0" * (finding == "0.0")
            table.append([path, "Female", 60 + n // 2, "Frontal", "AP", normal, "", finding])
            if finding in ("0.0", "1.0"):
                expected.add((tmp_path / path, finding, split, patient))
        write_table(root / f"{folder}.csv", header, table)

    counts, found = check(root, label_column="Pleural Effusion")
    assert counts == "Images: 9  Classes: 2  Groups: 6"
    assert expected == {
        (path, found.classes[label], found.splits[path], found.group_names[path])
        for path, label in zip(found.images.paths, found.images.labels, strict=True)
    }
    counts, _ = check(root / "train.csv", label_column="Pleural Effusion")
    assert counts == "Images: 6  Classes: 2  Groups: 4"
    with pytest.raises(InputError, match=r"train\.csv disagrees with the folders"):
        read(root)


def test_iwildcam_of_wilds(tmp_path, check):
    splits = {"train": "train", "id_val": "validation", "id_test": "test"}
    splits |= {"val": "validation", "test": "test"}
    table, expected = [], []
    for n, split in enumerate(split for split in splits for _ in range(4)):
        camera, y, image = {"val": 288, "test": 59}.get(split, 3), n // 2 % 2, f"97f4{n:04x}-21bc"
        save(photograph(n), tmp_path / f"train/{image}.jpg")
        burst = [n // 2, f"3019{n // 2:04x}-7d42"]
        taken = f"2013-06-{n // 2 + 10} 04:10:57.000"
        table.append(
            [n, split, camera // 2, camera, *burst, y, 9 * y, taken, f"{image}.jpg", image]
        )
        expected.append((f"{image}.jpg", str(y), str(camera), splits[split]))
    header = (
        ",split,location_remapped,location,sequence_remapped,seq_id,y,category_id,datetime,"
        "filename,image_id"
    )
    sheet = write_table(tmp_path / "metadata.csv", header, table)
    counts, found = check(sheet, path_column="filename", label_column="y", site_column="location")
    assert counts == "Images: 20  Classes: 2  Sites: 3  Groups: 10"
    assert sorted(rows(found)) == expected
    assert groups(found) == {row[-1]: row[5] for row in table}
