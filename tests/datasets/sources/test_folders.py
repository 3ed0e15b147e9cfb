import os
import sys
from itertools import permutations, product

import pytest
from openpyxl import Workbook

from fedsight.core.errors import InputError
from fedsight.datasets.images.files import images_under
from tests.datasets.helpers import read, rows
from tests.support.images import touch_images


def labelled(catalogue, images):
    return {p.name: catalogue.classes[y] for p, y in zip(images.paths, images.labels, strict=True)}


def test_a_site_that_lacks_a_class_keeps_the_right_labels(tmp_path):
    touch_images(tmp_path, "a/cat/1.png", "a/dog/2.png", "b/dog/3.png", "b/emu/4.png")
    catalogue = read(tmp_path)
    assert catalogue.classes == ("cat", "dog", "emu")
    assert catalogue.sites["b"].labels.tolist() == [1, 2]


def test_class_folders_alone_have_no_sites(tmp_path):
    catalogue = read(touch_images(tmp_path, "dog/1.png", "cat/2.png"))
    assert catalogue.sites == {}
    assert labelled(catalogue, catalogue.images) == {"1.png": "dog", "2.png": "cat"}


def test_clutter_is_passed_over(tmp_path):
    clutter = [".DS_Store", "a/cat/._1.png", "a/notes.txt", ".git/x/0.png", "__MACOSX/a/cat/1.png"]
    touch_images(tmp_path, "a/cat/1.JPG", "a/dog/2024/2.png", "cover.png", *clutter)
    (tmp_path / "a/unused").mkdir()
    (tmp_path / "a/dog/2024/loop").symlink_to(tmp_path / "a/dog")
    catalogue = read(tmp_path)
    assert list(catalogue.sites) == ["a"]
    assert catalogue.classes == ("cat", "dog")
    assert [path.name for path in catalogue.images.paths] == ["1.JPG", "2.png"]


def test_links_are_followed_unless_they_lead_back(tmp_path):
    root = touch_images(tmp_path / "data", "cat/1.png", "a_train.txt", "cat/Thumbs.db")
    store = touch_images(tmp_path / "store", "dog/2.png", "3.png")
    links = {"dog": store / "dog", "cat/3.png": store / "3.png", "cat/up": root, "self": "."}
    for link, target in (links | {"dog/up": root, "knot": "knot"}).items():
        (root / link).symlink_to(target)
    assert [row[:2] for row in rows(read(root))] == [
        ("1.png", "cat"),
        ("3.png", "cat"),
        ("2.png", "dog"),
    ]


def test_folders_under_a_class_hold_more_of_it(tmp_path):
    files = ["cat/1.png", "cat/new/2.png", "dog/3.png", "dog/new/a, b/4.png", "emu/2024/5.png"]
    catalogue = read(touch_images(tmp_path, *files))
    assert (catalogue.classes, catalogue.sites) == (("cat", "dog", "emu"), {})
    assert catalogue.images.labels.tolist() == [0, 0, 1, 1, 2]
    assert catalogue.notes == ("Read as classes, with all the folders in them: emu.",)


def test_a_folder_called_images_is_no_class(tmp_path):
    catalogue = read(touch_images(tmp_path, "cat/images/1.png", "dog/Images/2.png"))
    assert (catalogue.classes, catalogue.sites) == (("cat", "dog"), {})


@pytest.mark.parametrize(
    "layout",
    [
        "{split}/{site}/{label}",
        "{site}/{split}/{label}",
        "{site}/{label}/{split}",
        "{split}/{label}",
        "{label}/{split}",
    ],
)
def test_the_split_may_be_any_level(tmp_path, layout):
    splits = {"Training": "train", "val": "validation", "test_set": "test"}
    expected = set()
    for site, label, folder in product("ab", ["cat", "dog"], splits):
        name = f"{site}-{label}-{folder}.png"
        touch_images(tmp_path / layout.format(site=site, label=label, split=folder), name)
        expected.add((name, label, site if "site" in layout else None, splits[folder]))
    assert set(rows(read(tmp_path))) == expected


def test_a_train_among_classes_is_a_vehicle(tmp_path):
    catalogue = read(touch_images(tmp_path, "a/bus/1.png", "a/train/2.png", "b/train/3.png"))
    assert (catalogue.classes, catalogue.splits) == (("bus", "train"), {})


def test_unlabelled_test_images_are_left_out_by_name(tmp_path):
    catalogue = read(touch_images(tmp_path, "train/a/1.png", "train/b/2.png", "test/3.png"))
    assert len(catalogue.images) == 2
    assert catalogue.notes == (f"Left out, in no class folder: {tmp_path}/test/3.png.",)


def test_spellings_of_one_class_are_one_class(tmp_path):
    spellings = ["a/Nævus e\u0301/1.png", "b/nævus é /2.png", "c/nævus é/3.png"]
    catalogue = read(touch_images(tmp_path, *spellings, "a/other/4.png"))
    assert catalogue.classes == ("nævus é", "other")
    assert catalogue.images.labels.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["notes.txt"], "holds no images"),
        (["1.png", "2.png"], "holds no class folders"),
        (["cat/1.png", "cat/2.png"], 'only the class "cat"'),
        (["cat/1.png", "lyon/dog/2.png"], "both cat/1.png and lyon/dog/2.png"),
        (["a/logo.png", "a/cat/1.png", "b/cat/2.png"], "may be classes or sites"),
        (["cat/1.png", "dog/2.png", "lyon/dog/3.png"], "may be classes or sites"),
        ([f"{s}/{n}.png" for s in "ab" for n in ("logo", "cat/1", "dog/2")], "classes or sites"),
        (["train/cat/1.png", "test/dog/2.png", "more/dog/3.png"], '"more" beside the split'),
    ],
)
def test_a_folder_that_could_be_misread_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(touch_images(tmp_path, *files))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS allows no such name")
def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    (touch_images(tmp_path, "cat/1.png") / os.fsdecode(b"caf\xe9")).mkdir()
    with pytest.raises(InputError, match="is not UTF-8"):
        read(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        ("lyon/cat/1.png", "oslo/dog/2.png", "test/cat/3.png"),
        ("lyon/cat/1.png", "lyon/dog/2.png", "lyon/test/cat/3.png"),
        ("cat/1.png", "dog/2.png", "cat/val/3.png"),
    ],
)
def test_a_test_folder_without_a_train_folder_is_never_trained_on(tmp_path, files):
    with pytest.raises(InputError, match='no "train" beside it'):
        read(touch_images(tmp_path, *files))


@pytest.mark.parametrize(
    "names", [("seg_train", "seg_test"), ("Training 2019", "Test 2019"), ("train", "test1")]
)
def test_splits_may_be_one_word_of_a_folders_name(tmp_path, names):
    touch_images(tmp_path, f"{names[0]}/cat/1.png", f"{names[1]}/test tube/2.png")
    assert rows(read(tmp_path)) == [
        ("1.png", "cat", None, "train"),
        ("2.png", "test tube", None, "test"),
    ]


def test_a_site_is_one_site_however_its_folders_are_spelt(tmp_path):
    touch_images(tmp_path, "train/Lyon/cat/1.png", "train/Lyon/dog/2.png", "test/lyon/cat/3.png")
    assert {name: len(images) for name, images in read(tmp_path).sites.items()} == {"Lyon": 3}


def test_a_link_within_a_class_adds_no_copies_and_a_dead_one_is_named(tmp_path):
    touch_images(tmp_path, "cat/0.png", "cat/2024/1.png", "dog/2.png")
    (tmp_path / "cat/latest").symlink_to("2024")
    (tmp_path / "emu").symlink_to("/unmounted/emu")
    catalogue = read(tmp_path)
    assert [path.name for path in catalogue.images.paths] == ["0.png", "1.png", "2.png"]
    assert catalogue.notes == (f"Left out, as links that lead nowhere: {tmp_path / 'emu'}.",)


def test_folders_under_every_class_draw_a_warning_and_a_setting_settles_it(tmp_path):
    touch_images(tmp_path, *(f"{c}/{y}/{c}{y}.png" for c in ("cat", "dog") for y in (2023, 2024)))
    assert "use --layout classes" in read(tmp_path).notes[0]
    settled = read(tmp_path, layout="classes")
    assert (settled.classes, settled.sites, settled.notes) == (("cat", "dog"), {}, ())


def test_years_are_no_patients_if_the_classes_share_them(tmp_path):
    for name, first_of_dogs, groups in (("years", 2001, 0), ("patients", 2007, 12)):
        starts = {"cat": 2001, "dog": first_of_dogs}
        files = (f"{kind}/{start + n}/1.png" for kind, start in starts.items() for n in range(6))
        found = read(touch_images(tmp_path / name, *files), layout="classes")
        assert len(set(found.group_names.values())) == groups


def test_a_stray_list_does_not_take_over_and_a_manifest_is_pointed_out(tmp_path):
    touch_images(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png")
    (tmp_path / "mistakes_train.txt").write_text("cat/1.png 0\ndog/3.png 1\n")
    (tmp_path / "labels.csv").write_text("path,label,patient\ncat/1.png,cat,7\n")
    catalogue = read(tmp_path)
    assert len(catalogue.images) == 3
    assert "To use labels.csv instead" in catalogue.notes[-1]
    assert catalogue.group_names == {tmp_path / "cat/1.png": "7"}


def write_workbook(path, *table):
    workbook = Workbook()
    for row in table:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("labels", ["cat dog dog dog", "0 1 1 1", "dog dog cat cat"])
def test_a_sheet_that_disagrees_with_the_folders_is_never_silent(tmp_path, labels):
    touch_images(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png")
    table = zip("1234", labels.split(), "wxyz" if "cat" in labels else "xyxy", strict=True)
    header = ["Image_filename", "Pathology", "Other finding"]
    sheet = write_workbook(tmp_path / "cases.xlsx", header, *table)
    with pytest.raises(InputError, match=r"cases\.xlsx disagrees with the folders.* --layout"):
        read(tmp_path)
    by_folders = read(tmp_path, layout="classes")
    assert by_folders.images.labels.tolist() == [0, 0, 1, 1]
    assert "disagrees" in by_folders.notes[-1]
    by_sheet = read(sheet, path_column="Image_filename", label_column="Pathology")
    assert [label for _, label, _, _ in sorted(rows(by_sheet))] == labels.split()
    assert ("in the folder of another class" in "".join(by_sheet.notes)) == ("cat" in labels)


@pytest.mark.parametrize("labels", ["Cat Cat Dog Dog", "0 0 1 1", "manx tabby pug pug"])
def test_other_words_for_the_same_classes_are_no_disagreement(tmp_path, labels):
    touch_images(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png")
    table = zip("1234", labels.split(), strict=True)
    write_workbook(tmp_path / "cases.xlsx", ["file", "label"], *table)
    assert read(tmp_path).classes == ("cat", "dog")


def patients(catalogue):
    """Return the sets of files that are kept together."""
    groups = {}
    for path, group in zip(catalogue.images.paths, catalogue.images.groups, strict=True):
        groups.setdefault(group, []).append(path)
    return list(groups.values())


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [
        ("{label}/patient{n}/{view}", {}),
        ("{label}/P00{n}/{view}", {}),
        ("{label}/Case {n}/study{view}/1", {}),
        ("{label}/subject_{n}_{view}", {}),
        ("{label}/100{n}/{view}", {"layout": "classes"}),
        ("lyon/{label}/{name}/{view}", {}),
        ("lyon/{label}/{view}00X/patient{n}/1", {}),
        ("lyon/{label}/images/B_14-{n}AB/{view}00X/1", {}),
    ],
)
def test_a_patient_in_the_path_is_a_group_and_no_class(tmp_path, pattern, flags):
    for n, view in product(range(6), "12"):
        file = pattern.format(label=("cat", "dog")[n % 2], n=n, name="uvwxyz"[n] * 3, view=view)
        touch_images(tmp_path, f"{file}.png")
    found = read(tmp_path, **flags)
    assert (found.classes, list(map(len, patients(found)))) == (("cat", "dog"), [2] * 6)
    assert len(patients(read(tmp_path, group_column="none", **flags))) == 12


def test_a_patient_may_have_two_classes_and_each_site_numbers_its_own(tmp_path):
    touch_images(tmp_path, *(f"{s}/{c}/patient1/1.png" for s in "ab" for c in ("cat", "dog")))
    assert set(read(tmp_path).group_names.values()) == {"a/patient1", "b/patient1"}


def test_each_sites_sheet_names_its_own_patients(tmp_path):
    for site in "ab":
        touch_images(tmp_path / site, "cat/1.png", "dog/2.png")
        (tmp_path / site / "cases.csv").write_text("file,label,patient\n1.png,cat,7\n2.png,dog,7")
    assert list(read(tmp_path).group_names.values()) == ["a/7", "a/7", "b/7", "b/7"]


def test_a_patient_in_two_split_folders_is_refused(tmp_path):
    touch_images(tmp_path, "train/cat/patient1/1.png", "test/dog/patient1/2.png")
    with pytest.raises(InputError, match=r"spans two splits.* --group-column to none"):
        read(tmp_path)


@pytest.mark.parametrize(
    "names",
    [("Roux Berg Rao", "Li Cruz Kaya"), ("101 102", "103"), (" ".join(map(str, range(21))),) * 2],
)
def test_folders_that_may_be_patients_or_classes_need_the_layout(tmp_path, names):
    for top, below in zip(("east", "west"), names, strict=True):
        touch_images(tmp_path, *(f"{top}/{name}/x.png" for name in below.split()))
    with pytest.raises(InputError, match=r"may be the patients of a class.* --layout"):
        read(tmp_path)
    assert read(tmp_path, layout="classes").classes == ("east", "west")
    assert list(read(tmp_path, layout="sites").sites) == ["east", "west"]


def test_a_folder_without_images_is_no_split(tmp_path):
    touch_images(tmp_path, "car/1.png", "train/2.png", "evaluation/notes.txt")
    (tmp_path / "test").mkdir()
    assert read(tmp_path).classes == ("car", "train")


def test_a_class_may_be_named_like_a_split_if_the_layout_says_so(tmp_path):
    touch_images(tmp_path, "valid/1.png", "invalid/2.png")
    assert read(tmp_path, layout="classes").classes == ("invalid", "valid")


@pytest.mark.parametrize("names", [("train", "val", "eval"), ("a_train", "a_test", "b_train")])
def test_split_folders_that_could_be_read_in_two_ways_are_refused(tmp_path, names):
    touch_images(tmp_path, *(f"{name}/{label}/1.png" for name in names for label in "xy"))
    with pytest.raises(InputError, match="Keep one folder for each split"):
        read(tmp_path)


def test_files_that_are_passed_over_are_counted_by_suffix(tmp_path):
    others = ["a/cat/1.XML", "a/dog/deep/2.xml", "a/3.npy", "README", "a/site.toml", ".DS_Store"]
    touch_images(tmp_path, "a/cat/1.png", "a/dog/2.png", *others)
    assert read(tmp_path).notes == (
        "Files passed over, as they are not named as images: 2 .xml, 1 without a suffix, 1 .npy.",
    )


def test_a_folder_without_images_says_what_it_holds(tmp_path):
    touch_images(tmp_path, *(f"cat/1.{number}" for number in range(10, 25)))
    with pytest.raises(InputError, match=r"no images.*: 1 \.10, .* 1 \.21, 3 with other suffixes"):
        read(tmp_path)


@pytest.mark.parametrize("place", ["data", "data/cat", "elsewhere"])
def test_folders_that_link_to_each_other_are_read_once_each(tmp_path, place):
    names, root = "abcdefgh", touch_images(tmp_path / "data", "dog/dog.png", "cat/cat.png")
    touch_images(tmp_path / place, *(f"{name}/{name}.png" for name in names))
    for name, other in permutations(names, 2):
        (tmp_path / place / name / f"to_{other}").symlink_to(f"../{other}")
    for name in names if place == "elsewhere" else ():
        (root / name).symlink_to(tmp_path / place / name)
    catalogue = read(root)
    expected = [(f"{name}.png", "cat" if place == "data/cat" else name) for name in names]
    expected += [("cat.png", "cat"), ("dog.png", "dog")]
    assert sorted(row[:2] for row in rows(catalogue)) == sorted(expected)
    assert "links to folders that are read already" in catalogue.notes[0]
    assert len(list(images_under(root))) == len(expected)


def test_two_sites_may_link_to_one_folder(tmp_path):
    root = touch_images(tmp_path, "a/cat/1.png", "a/dog/2.png", "b/dog/3.png")
    (root / "b/cat").symlink_to("../a/cat")
    assert {name: len(images) for name, images in read(root).sites.items()} == {"a": 2, "b": 2}


def test_links_that_double_at_each_level_are_refused(tmp_path):
    touch_images(tmp_path, *(f"{level}/1.png" for level in range(41)))
    for level, name in product(range(40), ("left", "right")):
        (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    with pytest.raises(InputError, match=r"/10 by more than the limit of 1,000 routes"):
        list(images_under(tmp_path / "0"))


def test_folders_may_be_nested_up_to_the_limit(tmp_path):
    touch_images(tmp_path, "cat/1.png", "dog/2.png", f"dog/{'d/' * 99}3.png")
    assert len(read(tmp_path).images) == 3
    touch_images(tmp_path, f"dog/{'d/' * 100}4.png")
    with pytest.raises(InputError, match=r"dog/d/d holds .* beyond the limit of 100 levels"):
        read(tmp_path)
    errors = []
    assert (len(list(images_under(tmp_path, errors.append))), len(errors)) == (3, 1)
