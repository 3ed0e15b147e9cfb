"""Several sources in one run, and classes that are renamed, merged or dropped."""

import pytest

from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.runs.data import catalogue_of
from tests.support.images import touch_images

LYON = '[[source]]\nsite = "lyon"\ndata = "lyon"\n'
OSLO = """
[[source]]
site = "oslo"
data = "sheets/oslo.csv"
label-column = "Befund"
image-root = "scans"
rename-classes = { "Karzinom, NOS" = "malignant", gutartig = "benign" }
"""


@pytest.fixture
def read(tmp_path):
    touch_images(tmp_path, "lyon/benign/1.png", "lyon/normal/2.png", "lyon/malignant/3.png")
    touch_images(tmp_path, "lyon/blurred/4.png", *(f"scans/{n}.png" for n in range(5)))
    (tmp_path / "sheets").mkdir()
    (tmp_path / "sheets/oslo.csv").write_text(
        "path;Befund;patient\n0.png;gutartig;P1\n1.png;Karzinom, NOS;p1\n2.png;Gutartig;P2\n"
    )
    (tmp_path / "pune.csv").write_text("path,label,patient\nscans/3.png,benign,P1\n")

    def read(text, **flags):
        (tmp_path / "sources.toml").write_text(text)
        return catalogue_of(Settings.parse({"data": tmp_path / "sources.toml", **flags}))

    return read


def labels_by_site(catalogue):
    return {
        site: {
            path.stem: catalogue.classes[label]
            for path, label in zip(own.paths, own.labels, strict=True)
        }
        for site, own in catalogue.sites.items()
    }


def test_folders_and_sheets_become_one_federation_with_the_runs_classes(read):
    changes = {"rename-classes": "benign=harmless, Normal = harmless", "drop-classes": "blurred"}
    catalogue = read(LYON + OSLO + '[[source]]\nsite = "pune"\ndata = "pune.csv"', **changes)
    assert catalogue.classes == ("harmless", "malignant")
    assert labels_by_site(catalogue) == {
        "lyon": {"1": "harmless", "2": "harmless", "3": "malignant"},
        "oslo": {"0": "harmless", "1": "malignant", "2": "harmless"},
        "pune": {"3": "harmless"},
    }
    groups = {path.stem: name for path, name in catalogue.group_names.items()}
    assert groups == {"0": "oslo/P1", "1": "oslo/P1", "2": "oslo/P2", "3": "pune/P1"}
    assert len(set(catalogue.images.groups)) == 6


def test_a_number_is_one_name_however_each_source_writes_it(read, tmp_path):
    (tmp_path / "a.csv").write_text("path,label,patient\nscans/0.png,7,3\nscans/1.png,8,4\n")
    (tmp_path / "b.csv").write_text("path,label,patient\nscans/2.png,7.0,3.0\n")
    text = '[[source]]\nsite = 1\ndata = "a.csv"\n[[source]]\nsite = 1.0\ndata = "b.csv"\n'
    catalogue = read(text, **{"rename-classes": "8.0=9"})
    assert labels_by_site(catalogue) == {"1": {"0": "7", "1": "9", "2": "7"}}
    assert list(catalogue.group_names.values()) == ["1/3", "1/3", "1/4"]


def test_two_classes_can_swap_their_names(read):
    swapped = read(LYON, **{"rename-classes": "benign=normal,normal=benign"})
    assert [labels_by_site(swapped)["lyon"][name] for name in "12"] == ["normal", "benign"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (LYON, {"rename-classes": "bening=a"}, r'--rename-classes names .* Did you mean "benign"'),
        (LYON, {"drop-classes": "blured"}, r'--drop-classes names .* Did you mean "blurred"'),
        (LYON, {"rename-classes": "benign,normal=a"}, "give each class a new name"),
        (LYON, {"rename-classes": "benign=a", "drop-classes": "Benign"}, "dropped twice"),
        (LYON, {"drop-classes": "benign,normal,malignant,blurred"}, "leaves no image"),
        (LYON, {"label-column": "x"}, r"Set label-column in the \[\[source\]\]"),
        (OSLO.replace("gutartig", "gutartg"), {}, r"rename-classes in its \[\[source\]\] names"),
        (OSLO.replace("label-column", "label_column"), {}, 'Did you mean "label-column"'),
        (LYON + 'drop-classes = ["a", "A"]', {}, "dropped twice"),
        (LYON + '[[source]]\ndata = "pune.csv"', {}, "pune.csv has no site"),
        (LYON + LYON, {}, "Keep each image in one source"),
        (LYON.replace('data = "lyon"', ""), {}, "data is not set"),
        (LYON.replace('data = "lyon"', 'data = "lion"'), {}, "neither a folder"),
        (LYON.replace('data = "lyon"', 'data = "sources.toml"'), {}, "neither a folder"),
        (LYON.replace("[[source]]", "[source]"), {}, r"with the line \[\[source\]\]"),
        ('data = "lyon"', {}, r"with the line \[\[source\]\]"),
        ("", {}, r"with the line \[\[source\]\]"),
        ("format-version = 2\n" + LYON, {}, "reads version 1"),
    ],
)
def test_a_mistake_is_named(read, text, flags, message):
    with pytest.raises(InputError, match=message):
        read(text, **flags)


def test_class_changes_survive_the_run_config():
    settings = Settings.parse(
        {"data": "x", "rename-classes": ">=50=severe,a=b", "drop-classes": "c"}
    )
    assert settings.rename_classes == ((">=50", "severe"), ("a", "b"))
    for stored in (settings.to_run_config(), settings.resolved()):
        assert Settings.parse(stored).resolved() == settings.resolved()
