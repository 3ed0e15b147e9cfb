import shutil

import pytest
from PIL import Image

from fedsight.cli import main
from fedsight.datasets.spellings import look_alikes
from tests.support.images import touch_images, write_classes

CLEAN = """\
Images: 135  Classes: 3  Sites: 3

       disc  ring  stripes  (all)
lyon     20    20       20     60
oslo     15    15       15     45
pune     10    10       10     30
(all)    45    45       45    135

Unreadable files: none

Class names that look alike: none

Identical images in two sites, splits or classes: none

Other identical images, which a split keeps together: none
"""


@pytest.fixture
def check(capsys):
    def call(*arguments):
        status = main(["check", *map(str, arguments)])
        return status, *capsys.readouterr()

    return call


def test_clean_data_is_counted(check, shapes):
    assert check(shapes) == (0, CLEAN, "")


def test_each_fault_is_named(check, shapes, tmp_path):
    root = touch_images(shutil.copytree(shapes, tmp_path / "data"), "lyon/disc/broken.jpg")
    (root / "oslo/ring").rename(root / "oslo/rings")
    (root / "pune/disc").rename(root / "pune/Disc ")
    with Image.open(root / "lyon/stripes/000.png") as image:
        image.save(root / "oslo/stripes/copy.bmp")
    shutil.copy(root / "pune/ring/001.png", root / "pune/ring/copy.png")
    status, output, errors = check(root)
    assert status == 2
    assert "1 of 138 files cannot be read" in errors
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert lines[2:4] == ["disc ring rings stripes (all)", "lyon 20 20 0 20 60"]
    assert f"Cannot read {root}/lyon/disc/broken.jpg" in output
    assert [line for line in lines if line.startswith('"') or " = " in line] == [
        '"Disc " is read as "disc"',
        '"ring" and "rings" are two classes',
        "lyon/stripes/000.png = oslo/stripes/copy.bmp (across sites)",
        "pune/ring/001.png = pune/ring/copy.png",
    ]


def test_a_copy_in_two_splits_is_found(check, tmp_path):
    write_classes(tmp_path / "train", 3)
    write_classes(tmp_path / "test", 1)
    shutil.copy(tmp_path / "train/disc/002.png", tmp_path / "test/disc/new.png")
    status, output, _ = check(tmp_path)
    assert status == 0
    assert "       train  test  (all)\n(all)      9     4     13\n" in output
    assert "test/disc/new.png = train/disc/002.png (across splits)" in output


def test_many_classes_run_down_the_page(check, tmp_path):
    for site in range(15):
        write_classes(tmp_path / f"hospital {site}", 1, [f"class {site}", f"class {site + 15}"])
    output = check(tmp_path)[1]
    rows = [line.split() for line in output.splitlines()]
    assert sum(row[:1] == ["class"] for row in rows) == 30
    assert ["(all)", *["2"] * 15, "30"] in rows
    assert "No two sites share a class" in output


def test_the_columns_are_chosen_by_flags_and_shown(check, shapes, tmp_path):
    rows = [f"{p.relative_to(shapes)},{p.parent.name},40\n" for p in shapes.glob("pune/*/*.png")]
    (tmp_path / "sheet.csv").write_text("".join(["Scan,Shape,Age\n", *rows]))
    flags = ("--path-column", "Scan", "--label-column", "Shape", "--image-root", shapes)
    status, output, _ = check(tmp_path / "sheet.csv", *flags)
    assert status == 0
    assert output.splitlines()[:3] == [
        'Columns taken: "Scan" as the path, "Shape" as the label.',
        'Columns ignored: "Age".',
        "Images: 30  Classes: 3",
    ]


@pytest.mark.parametrize(
    ("lyon", "oslo", "warning"),
    [
        ((5, 5), (5, 0), 'Warning: Every image of "ring" comes from the site "lyon"'),
        ((5, 19), (5, 1), 'Warning: Nearly every image of "ring" comes from the site "lyon"'),
        ((5, 19), (5, 2), None),
        ((19, 19), (1, 1), None),
    ],
)
def test_a_class_from_one_site_is_warned_of(check, tmp_path, lyon, oslo, warning):
    for site, counts in (("lyon", lyon), ("oslo", oslo)):
        for name, count in zip(("disc", "ring"), counts, strict=True):
            write_classes(tmp_path / site, count, [name] * bool(count))
    status, output, _ = check(tmp_path, "--layout", "sites")
    warnings = [line.partition(",")[0] for line in output.splitlines() if "Warning" in line]
    assert (status, warnings) == (0, [warning] if warning else [])


@pytest.mark.parametrize(("elsewhere", "is_warned_of"), [("", False), ("0", True)])
def test_a_finding_that_one_site_alone_labels_is_not(
    check, shapes, tmp_path, elsewhere, is_warned_of
):
    rows = [
        f"{p},{site},{n % 2},{n // 2 % 2 if site == 'lyon' else elsewhere}\n"
        for site in ("lyon", "oslo")
        for n, p in enumerate(sorted(shapes.glob(f"{site}/disc/*")))
    ]
    (tmp_path / "sheet.csv").write_text("".join(["path,site,mass,scar\n", *rows]))
    output = check(tmp_path / "sheet.csv", "--label-columns", "mass,scar")[1]
    assert ('Every image of "scar"' in output) == is_warned_of


def test_a_kit_is_read_as_its_file_says_and_may_hold_one_class(check, tmp_path):
    write_classes(tmp_path / "scans", 3, ["disc", "ring"])
    assert (
        main(["provision", str(tmp_path / "kits"), "--host", "localhost", "--sites", "lyon"]) == 0
    )
    kit = tmp_path / "kits/sites/lyon"
    keys = f'name = "lyon"\ndata = "{tmp_path}/scans"\ndrop-classes = ["ring"]\n'
    (kit / "site.toml").write_text(keys)
    status, output, _ = check(kit, "--out", tmp_path / "page.html")
    assert (status, "Images: 3  Classes: 1" in output) == (0, True)
    assert (tmp_path / "page.html").read_text().count("<img") == 3
    assert "Leave --layout out" in check(kit, "--layout", "classes")[2]


def test_a_wrong_path_is_refused(check, shapes):
    status, output, errors = check(f"{shapes}x")
    assert (status, output) == (2, "")
    assert "does not exist. Did you mean" in errors


@pytest.mark.parametrize(
    ("names", "alike"),
    [
        (("benign", "bengin"), True),
        (("basal cell", "Basal-Cell"), True),
        (("cafe", "café"), True),
        (("007", "7"), True),
        (("1", "1.0"), True),
        (("horse", "house"), False),
        (("normal", "abnormal"), False),
        (("class A", "class B"), False),
        (("stage II", "stage III"), False),
        (("HER2+", "HER2-"), False),
        (("-1", "1"), False),
        (("grade 1", "grade 2"), False),
        (("n01443537", "n01443538"), False),
    ],
)
def test_which_names_look_alike(names, alike):
    assert list(look_alikes(names)) == ([names] if alike else [])


def test_many_copies_of_one_image_fit_a_line(check, tmp_path):
    write_classes(tmp_path, 1)
    for name in (*(f"disc/copy{number}" for number in range(30)), "ring/copy"):
        shutil.copy(tmp_path / "disc/000.png", tmp_path / f"{name}.png")
    shown = "disc/000.png = ring/copy.png = disc/copy0.png = disc/copy1.png"
    assert f"  {shown} and 28 more (across classes)\n" in check(tmp_path)[1]
