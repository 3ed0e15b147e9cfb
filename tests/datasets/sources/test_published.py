"""Small trees in the layouts that the data sets are published in."""

import json

import pytest

from fedsight.core.errors import InputError
from tests.datasets.helpers import plan, read, rows, sizes, uses
from tests.support.images import touch_images


def write_lists(images, lists, domains, names, first_label, numbers_by_split):
    lists.mkdir(parents=True, exist_ok=True)
    for domain in domains:
        for split, numbers in numbers_by_split.items():
            lines = {
                f"{domain}/{name}/pic {number}.jpg": label
                for label, name in enumerate(names, start=first_label)
                for number in numbers
            }
            touch_images(images, *lines)
            text = "".join(f"{path} {label}\r\n" for path, label in lines.items())
            (lists / f"{domain}_{split}.txt").write_text(text)


@pytest.fixture
def domainnet(tmp_path):
    numbers = {"train": range(10), "test": range(10, 13)}
    write_lists(tmp_path, tmp_path, ["clipart", "real", "sketch"], ["axe", "train"], 0, numbers)
    return tmp_path


@pytest.mark.parametrize(
    ("images", "lists"), [(".", "."), ("kfold", "."), ("images/kfold", "splits")]
)
def test_pacs_holds_out_a_whole_domain_and_validates_on_crossval(tmp_path, images, lists):
    numbers = {"train_kfold": range(9), "crossval_kfold": [9], "test_kfold": range(10)}
    domains = ["art_painting", "photo", "sketch"]
    write_lists(tmp_path / images, tmp_path / lists, domains, ["dog", "house"], 1, numbers)
    federation = plan(tmp_path, holdout="sketch")
    assert federation.classes == ("dog", "house")
    assert sizes(federation) == {
        "art_painting": (18, 2, 0),
        "photo": (18, 2, 0),
        "sketch": (0, 0, 20),
    }
    validation = federation.sites[0].validation
    assert [path.name for path in validation.paths] == ["pic 9.jpg"] * 2
    assert validation.labels.tolist() == [0, 1]
    assert federation.notes == ()
    assert sizes(plan(tmp_path))["photo"] == (14, 2, 4)


def test_domainnet_holds_out_a_test_list_and_trains_on_no_other(domainnet):
    federation = plan(domainnet, holdout="real")
    assert federation.classes == ("axe", "train")
    trained = ("train", "validation", 20)
    assert uses(federation) == {"clipart": trained, "sketch": trained, "real": ("test", 6)}


def test_a_domain_without_lists_is_named(domainnet):
    for path in domainnet.glob("real_*.txt"):
        path.unlink()
    assert read(domainnet).notes == (
        "Left out, in no list file: real/axe/pic 0.jpg, real/axe/pic 1.jpg, real/axe/pic 10.jpg "
        "and 23 more.",
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("real/axe/pic 0.jpg 0", "in both real_test.txt and real_train.txt"),
        ("real/axe/new.jpg 1", 'line 7: the label 1 and the folder "axe"'),
        ("real/axe/new.jpg", "line 7: .* is not a path and a number"),
    ],
)
def test_a_list_that_contradicts_itself_is_refused(domainnet, line, message):
    with (domainnet / "real_test.txt").open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=message):
        read(domainnet)


def test_office_home(tmp_path):
    files = ["Art/Alarm_Clock/00001.jpg", "Real World/Bed/00002.jpg", "ImageInfo.csv"]
    touch_images(tmp_path / "OfficeHomeDataset_10072016", *files, "imagelist.txt")
    assert rows(read(tmp_path)) == [
        ("00001.jpg", "Alarm_Clock", "Art", None),
        ("00002.jpg", "Bed", "Real World", None),
    ]


def test_tiny_imagenet_is_tested_on_its_labelled_val(tmp_path):
    root = touch_images(
        tmp_path / "tiny-imagenet-200",
        *("train/n01/images/n01_0.JPEG", "train/n01/n01_boxes.txt", "train/n02/images/n02_0.JPEG"),
        *("val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG", "wnids.txt"),
    )
    annotations = "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t52\t55\t57\t59\n"
    (root / "val/val_annotations.txt").write_text(annotations)
    assert rows(read(root)) == rows(read(tmp_path))
    assert rows(read(root)) == [
        ("n01_0.JPEG", "n01", None, "train"),
        ("val_1.JPEG", "n01", None, "test"),
        ("n02_0.JPEG", "n02", None, "train"),
        ("val_0.JPEG", "n02", None, "test"),
    ]


def test_terra_incognita_as_domainbed_lays_it_out(tmp_path):
    touch_images(tmp_path / "terra_incognita", "location_100/cat/a.jpg", "location_38/empty/b.jpg")
    assert rows(read(tmp_path)) == [
        ("a.jpg", "cat", "location_100", None),
        ("b.jpg", "empty", "location_38", None),
    ]


def test_terra_incognita_from_its_annotations_groups_the_bursts(tmp_path):
    species = ["cat", "dog", "car"]
    shots = {  # location, burst, species of each box
        "a": (38, "s1", [0, 0]),
        "b": (38, "s1", [0]),
        "c": (100, "s2", [1]),
        "other location": (7, "s3", [1]),
        "other class": (38, "s4", [2]),
        "two species": (38, "s5", [0, 1]),
    }
    touch_images(tmp_path / "eccv_18_all_images_sm", *(f"{name}.jpg" for name in shots))
    with pytest.raises(InputError, match="has no annotations"):
        read(tmp_path)
    document = {
        "categories": [{"id": number, "name": name} for number, name in enumerate(species)],
        "images": [
            {"id": name, "file_name": f"{name}.jpg", "location": location, "seq_id": burst}
            for name, (location, burst, _) in shots.items()
        ],
        "annotations": [
            {"image_id": name, "category_id": box} for name in shots for box in shots[name][2]
        ],
    }
    (tmp_path / "eccv_18_annotation_files").mkdir()
    (tmp_path / "eccv_18_annotation_files/train_annotations.json").write_text(json.dumps(document))
    catalogue = read(tmp_path)
    (tmp_path / "sources.toml").write_text('[[source]]\ndata = "."')
    assert rows(read(tmp_path / "sources.toml")) == rows(catalogue)
    assert rows(catalogue) == [
        ("c.jpg", "dog", "location_100", None),
        ("a.jpg", "cat", "location_38", None),
        ("b.jpg", "cat", "location_38", None),
    ]
    assert catalogue.images.groups.tolist() == [0, 1, 1]
    assert catalogue.notes == ("Images left out because they show two species: 1.",)
