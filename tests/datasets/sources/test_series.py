"""Which folders of DICOM files are cases, and whose."""

import sys

import numpy as np
import pytest
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import list_data
from tests.datasets.helpers import plan
from tests.support.volumes import dataset, write_enhanced, write_nifti, write_series

CLASSES = ("ill", "well")


@pytest.fixture
def volume():
    generator = np.random.default_rng(0)
    return lambda: generator.integers(0, 999, (3, 8, 8)).astype(np.int16)


def listed(root, **options):
    entries = list_data(Source(root, **options)).entries
    return {(str(e.path.relative_to(root)), e.site, e.label) for e in entries}


@pytest.mark.parametrize("sites", [[""], ["lyon", "oslo"]])
@pytest.mark.parametrize("name", ["{number}", "1.2.840.{label}.{number}", "{label}-{number}/t1"])
def test_a_series_inside_a_class_is_one_case(tmp_path, volume, sites, name):
    expected = set()
    for site, label, number in ((s, c, n) for s in sites for c in CLASSES for n in range(5)):
        path = tmp_path / site / label / name.format(label=label, number=number)
        expected.add((str(write_series(path, volume()).relative_to(tmp_path)), site, label))
    layout = "classes" if "/" in name and not sites[0] else "auto"
    assert listed(tmp_path, layout=layout) == expected
    assert len(listed(tmp_path, layout="sites" if sites[0] else "classes", frames=0)) == 3 * len(
        expected
    )


def test_series_may_lie_beside_files(tmp_path, volume):
    for label in CLASSES:
        write_series(tmp_path / label / f"{label}-scan", volume())
        write_nifti(tmp_path / label / "other.nii.gz", volume())
        write_nifti(tmp_path / label / "other_seg.nii.gz", volume() // 500)
    names = {path.partition("/")[2] for path, *_ in listed(tmp_path)}
    assert names == {"ill-scan", "well-scan", "other.nii.gz"}


@pytest.mark.parametrize("sites", [[""], ["lyon", "oslo"]])
def test_a_class_folder_is_never_a_case(tmp_path, volume, sites):
    for site, label in ((s, c) for s in sites for c in CLASSES):
        write_series(tmp_path / site / label, volume())
    listing = list_data(Source(tmp_path))
    assert [e.label for e in listing.entries] == (["ill"] * 3 + ["well"] * 3) * len(sites)
    assert "is read as an image of its own" in listing.notes[0]


def test_a_few_numbered_series_could_be_classes(tmp_path, volume):
    for top, number in ((t, n) for t in ("lyon", "oslo") for n in "01"):
        write_series(tmp_path / top / number, volume())
    with pytest.raises(InputError, match="Set --layout"):
        listed(tmp_path)
    assert len(listed(tmp_path, layout="sites")) == 12
    assert len(listed(tmp_path, layout="classes")) == 4


def test_images_that_are_not_one_series_stay_images(tmp_path, volume):
    for _ in range(2):
        write_series(tmp_path / "ill/two series", volume())
    write_series(tmp_path / "ill/radiographs", volume(), Modality="DX")
    write_series(tmp_path / "ill/one place", volume(), Modality="CT", ImagePositionPatient=[0] * 3)
    Image.new("L", (8, 8)).save(write_series(tmp_path / "ill/mixed", volume()) / "photo.png")
    (tmp_path / "well/no places").mkdir(parents=True)
    for number, plane in enumerate(volume()):
        scan = dataset(plane, SeriesInstanceUID="1.2")
        scan.save_as(tmp_path / f"well/no places/{number}.dcm", enforce_file_format=True)
    assert len(listed(tmp_path, layout="classes")) == 6 + 3 + 3 + 4 + 3


@pytest.mark.parametrize("by_manifest", [False, True])
def test_the_series_of_a_patient_stay_on_one_side(tmp_path, volume, by_manifest):
    patients = {}
    for label, number in ((c, n) for c in CLASSES for n in range(10)):
        folder, patient = tmp_path / "data" / label, f"{label} {number}"
        patients[write_series(folder / f"{label}-a{number}", volume(), PatientID=patient)] = patient
        patients[write_series(folder / f"{label}-b{number}", volume(), PatientID=patient)] = patient
        patients[write_enhanced(folder / f"{number}.dcm", volume(), PatientID=patient)] = patient
    rows = [f"{path},{path.parent.name}" for path in patients]
    (tmp_path / "cases.csv").write_text("\n".join(["path,label", *rows]))
    federation = plan(tmp_path / ("cases.csv" if by_manifest else "data"), sites=2)
    places = {
        (patients[path], site.name, split)
        for site in federation.splits
        for split in ("train", "validation", "test")
        for path in getattr(site, split).paths
    }
    assert len(places) == 20
    assert {split for *_, split in places} == {"train", "validation", "test"}


def test_a_patient_joins_the_groups_of_the_folders_but_a_placeholder_does_not(tmp_path, volume):
    for number in range(6):
        folder = f"{CLASSES[number % 2]}/case{number}/t1"
        write_series(tmp_path / "named" / folder, volume(), PatientID=f"P{number // 2}")
        write_series(tmp_path / "anonymous" / folder, volume(), PatientID="0")
    groups = {entry.group for entry in list_data(Source(tmp_path / "named")).entries}
    assert groups == {"case0", "case2", "case4"}
    anonymous = list_data(Source(tmp_path / "anonymous"))
    assert len({entry.group for entry in anonymous.entries}) == 6
    assert "same patient ID" in anonymous.notes[-1]


def test_a_still_joins_the_volumes_of_its_patient_and_other_stills_stay_apart(tmp_path, volume):
    write_enhanced(tmp_path / "ill/volume.dcm", volume(), PatientID="A")
    for name, patient in (("ill/own", "A"), ("well/first", "B"), ("well/second", "B")):
        write_enhanced(tmp_path / f"{name}.dcm", volume()[:1], PatientID=patient)
    groups = {entry.path.stem: entry.group for entry in list_data(Source(tmp_path)).entries}
    assert groups == {"volume": "A", "own": "A", "first": "", "second": ""}


def test_a_link_to_itself_does_not_spoil_a_series(tmp_path, volume):
    (write_series(tmp_path / "ill/scan", volume()) / "loop").symlink_to("loop")
    assert listed(tmp_path, layout="classes") == {("ill/scan", "", "ill")}


def test_a_file_of_no_known_format_does_not_ask_for_pydicom(tmp_path, monkeypatch):
    (tmp_path / "ill").mkdir()
    (tmp_path / "ill/photo.heic").write_bytes(bytes(200))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert listed(tmp_path) == {("ill/photo.heic", "", "ill")}
