from dataclasses import replace

import numpy as np
import pytest

from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.partition import Draws, SiteSplits, withhold_small_classes
from fedsight.runs.data import catalogue_of
from tests.support.images import touch_images

COLUMNS, SEPARATOR = {"label-columns": "effusion,mass"}, {"label-separator": "|"}


@pytest.fixture
def read(tmp_path):
    def call(header, rows, flags):
        lines = [f"{number}.png,{row}" for number, row in enumerate(rows)]
        touch_images(tmp_path, *(line.split(",")[0] for line in lines))
        (tmp_path / "sheet.csv").write_text("\n".join([f"path,{header}", *lines]))
        return catalogue_of(Settings.parse({"data": tmp_path / "sheet.csv", **flags}))

    return call


def test_a_column_for_each_finding_in_any_usual_spelling(read):
    rows = ["1,0", "Yes,no", "FALSE,true", "0.0,1E+00", ",1", "NA,0", ","]
    found = read("Mass,Effusion", rows, COLUMNS)
    assert found.classes == ("Effusion", "Mass")
    assert found.images.labels.tolist() == [[0, 1], [0, 1], [1, 0], [1, 0], [1, -1], [0, -1]]
    assert [entry.path.name for entry in found.unlabelled] == ["6.png"]


@pytest.mark.parametrize(("meaning", "label"), [("", -1), ("present", 1), ("absent", 0)])
def test_chexperts_uncertain_label(read, meaning, label):
    found = read("effusion,mass", ["−1.0,1.0"], COLUMNS | {"uncertain-as": meaning})
    assert found.images.labels.tolist() == [[label, 1]]
    assert any("--uncertain-as" in note for note in found.notes) == (not meaning)


def test_several_findings_in_one_cell(read):
    found = read("label", ["Mass|Effusion", "no finding", " mass | ", "Mass", ""], SEPARATOR)
    assert found.classes == ("Effusion", "Mass")
    assert found.images.labels.tolist() == [[1, 1], [0, 0], [0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("separator", "rows"),
    [
        (",", ["\"['mass', 'effusion']\"", "[]", "['mass']"]),
        (",", ['"{mass,effusion}"', "{}", '"[""mass""]"']),
        (" ", ["mass effusion", "No Finding", "mass"]),
    ],
)
def test_lists_as_programs_write_them(read, separator, rows):
    found = read("label", rows, {"label-separator": separator})
    assert found.classes == ("effusion", "mass")
    assert found.images.labels.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_a_column_of_ticks_gets_a_warning(read):
    (note,) = read("effusion,mass", ["1,1", "0,", ",1"], COLUMNS).notes
    assert "no 0: mass." in note


def test_merged_findings_are_absent_only_if_all_are(read):
    flags = {"label-columns": "a,b,c", "rename-classes": "a=ab,b=ab", "drop-classes": "c"}
    found = read("a,b,c", ["1,0,0", ",1,0", "0,0,1", "0,,1"], flags)
    assert (found.classes, found.images.labels.tolist()) == (("ab",), [[1], [1], [0]])


def test_each_source_labels_its_own_findings(tmp_path):
    touch_images(tmp_path, "0.png", "1.png")
    (tmp_path / "a.csv").write_text("path,mass\n0.png,0")
    (tmp_path / "b.csv").write_text("path,label\n1.png,effusion")
    first = '[[source]]\ndata = "a.csv"\nlabel-columns = ["mass"]\n[[source]]\ndata = "b.csv"\n'
    (tmp_path / "all.toml").write_text(first + 'label-separator = "|"')
    settings = Settings.parse({"data": tmp_path / "all.toml"})
    assert catalogue_of(settings).images.labels.tolist() == [[-1, 0], [1, -1]]
    (tmp_path / "all.toml").write_text(first)
    with pytest.raises(InputError, match="Give every source label-columns or label-separator"):
        catalogue_of(settings)


@pytest.mark.parametrize(
    ("header", "rows", "flags", "message"),
    [
        ("effusion,mass", ["1,0", "1,2"], COLUMNS, 'row 3: "2" in the column "mass"'),
        ("effusion,masses", ["1,0"], COLUMNS, 'names "mass", and no .* Did you mean "masses"'),
        ("effusion,mass,mass", ["1,0,1"], COLUMNS, "2 columns have that title"),
        ("effusion,mass,study", [f"1,0,s{n // 2}" for n in range(8)], COLUMNS, "may name patients"),
        ("effusion,mass", ["1,0"], COLUMNS | SEPARATOR, "Leave one of them out"),
        ("label", ["Mass|No Finding"], SEPARATOR, 'row 2: .* beside "No Finding"'),
        ("label", ["Mass|Effusion", "Mass"], {}, "Set --label-separator"),
        ("label", ["Mass|Effusion"], {"label-separator": ";"}, "Set --label-separator"),
    ],
)
def test_what_is_refused(read, header, rows, flags, message):
    with pytest.raises(InputError, match=message):
        read(header, rows, flags)


def images_with(labels):
    return ImageSet(tuple(range(len(labels))), np.array(labels), np.arange(len(labels)))


def test_a_rare_finding_is_on_both_sides_of_a_split():
    images = images_with([[1, 0]] * 100 + [[1, 1]] * 2 + [[0, 0]] * 100)
    for seed in range(20):
        assert images.labels[Draws(seed).sample(images, 0.1, "test", "lyon"), 1].sum() == 1


def test_the_least_class_size_holds_for_each_finding():
    labels = np.column_stack([np.arange(40) % 2, np.arange(40) < 4, np.arange(40) >= 4])
    site = SiteSplits("lyon", images_with(labels), test=images_with([[1, 0, 1]]))
    kept, note = withhold_small_classes(site, ("even", "rare", "common"), 5)
    assert len(kept.train) == 40
    assert (kept.train.labels[:, 1:] == -1).all()
    assert kept.test.labels.tolist() == [[1, -1, -1]]
    assert note.endswith("rare, common.")


@pytest.mark.parametrize("odd_one", [[1, 0], [1, -1]])
def test_no_difference_between_two_findings_gives_an_image_away(odd_one):
    site = SiteSplits("lyon", images_with([odd_one] + [[1, 1], [0, 0]] * 10))
    kept, note = withhold_small_classes(site, ("a", "b"), 5)
    assert kept.train.paths == site.train.paths[1:]
    assert "1 training image" in note
    assert withhold_small_classes(replace(site, train=kept.train), ("a", "b"), 5)[1] is None
