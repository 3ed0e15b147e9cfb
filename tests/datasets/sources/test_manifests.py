import csv
import io
import unicodedata
from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from fedsight.core.errors import InputError
from tests.datasets.helpers import read, rows
from tests.support.images import touch_images

TABLE = [
    ["path", "label", "site", "split", "group"],
    ["scans/a, b.png", "007", "Besançon", "train", "p1"],
    ["scans/été.png", "None", "Besançon", "train", "p1"],
    ["scans/3.png", "7", "Oslo", "val", ""],
    ["scans/4.png", "None", "Oslo", "test", "p2"],
]
EXPECTED = [
    ("a, b.png", "007", "Besançon", "train"),
    ("été.png", "None", "Besançon", "train"),
    ("3.png", "7", "Oslo", "validation"),
    ("4.png", "None", "Oslo", "test"),
]


def as_text(table=TABLE, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(table)
    return text.getvalue()


CLEAN = as_text()


@pytest.fixture
def manifest(tmp_path):
    root = touch_images(tmp_path / "data", *(row[0] for row in TABLE[1:]))

    def write(content, name="labels.csv"):
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root / name

    return write


MESSES = {
    "clean": CLEAN,
    "semicolons": as_text(delimiter=";"),
    "tabs": as_text(delimiter="\t"),
    "separator line": "sep=;\n" + as_text(delimiter=";"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": as_text(delimiter="\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "backslashes": CLEAN.replace("/", "\\"),
    "title": "Study 12; final, really\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "spaces": as_text([[f" {cell} " for cell in row] for row in TABLE]),
    "other order": as_text([row[::-1] for row in (TABLE[0], *TABLE[:0:-1])]),
    "other titles": as_text(
        [["File name", "Class", "Hospital", "SPLIT", "patient_id"], *TABLE[1:]]
    ),
    "other columns": as_text([["", *row, "note\nmore"] for row in TABLE]),
    "a note with commas and lines": as_text([[*row, "a\nb, c, d, e, f, g, h"] for row in TABLE]),
    "inches": CLEAN.replace("\n", ',2" wide\n'),
    "invisible marks": CLEAN.replace(",7,", ",7\u200b,").replace("path", "\u200epath"),
    "listed twice": CLEAN + CLEAN,
    "other case": CLEAN.replace("scans/3.png", "Scans/3.PNG"),
    "no extensions": CLEAN.replace(".png", ""),
    "bare names": CLEAN.replace("scans/", ""),
    "from the folder above": CLEAN.replace("scans/", "data/scans/"),
    "clutter": CLEAN + "scans/._3.png,7,Oslo,val,\n",
}


@pytest.mark.parametrize("content", MESSES.values(), ids=MESSES)
def test_a_messy_manifest_reads_as_the_clean_one(manifest, content):
    catalogue = read(manifest(content))
    assert rows(catalogue) == EXPECTED
    assert catalogue.images.groups.tolist() == [0, 0, 2, 3]
    assert all(path.is_file() for path in catalogue.images.paths)
    assert catalogue.notes == ()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("label", ["é", "Nævus", "größe", "œil – 5 µm", "ÄÖÜ", "à", "€", "½°"])
def test_a_few_accents_are_enough_to_tell_the_encoding(manifest, encoding, label):
    text = f"path,label\nscans/3.png,{label}\nscans/4.png,other\n"
    assert label in read(manifest(text.encode(encoding))).classes


def test_a_workbook_reads_as_it_is_shown(manifest):
    book = Workbook()
    book.active.append(["About this study"])
    sheet = book.create_sheet("images")
    for row in (["Study 12"], [], *TABLE):
        sheet.append(row)
    sheet["B4"], sheet["B6"] = 7, 7.0
    sheet["B4"].number_format = "000"
    path = manifest("", "labels.XLSX")
    book.save(path)
    assert rows(read(path)) == EXPECTED

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="several sheets: images, images Copy"):
        read(path)


def test_a_manifest_of_folders_reads_as_the_folders(shapes, tmp_path):
    table = [[path, path.parent.name, path.parts[-3]] for path in shapes.rglob("*.png")]
    (tmp_path / "all.csv").write_text(as_text([["path", "label", "site"], *table]))
    assert read(tmp_path / "all.csv").images.paths == read(shapes).images.paths


def test_a_total_is_no_unlabelled_image(manifest):
    catalogue = read(manifest(CLEAN + "Total: 4,,,,\n"))
    assert (rows(catalogue), catalogue.unlabelled) == (EXPECTED, ())


def test_a_group_that_may_mean_none_draws_a_warning(manifest):
    (note,) = read(manifest(CLEAN.replace("p1", "Unknown"))).notes
    assert 'whose group is "unknown" are one group' in note


def test_a_misspelt_column_draws_a_warning(manifest):
    (note,) = read(manifest(CLEAN.replace("site", "sitte"))).notes
    assert note.startswith('The column "sitte" looks like the site but is ignored')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", 'no header with the columns "path" and "label"'),
        (as_text(TABLE[1:]), "No title is recognised as the path"),
        (as_text(TABLE[:1]), "a header but no rows"),
        (
            CLEAN.replace("label,site", "class,category"),
            'Either "class" or "category" .* --label-column',
        ),
        (CLEAN.replace('"', ""), "row 2: it has more cells than the header"),
        (CLEAN.replace(",7,", ',"7,'), "row 4: a quotation mark is not closed"),
        (CLEAN.replace(",7,", ',"7\n8",'), "row 4: the label .* has a line break"),
        (CLEAN.replace("scans/3.png", ""), "row 4: it has no path"),
        (CLEAN.replace(",7,", ",#REF!,"), "row 4: the label is the error #REF!"),
        (CLEAN.replace("7,Oslo", "7,"), "row 4: it has no site"),
        (CLEAN.replace("val", "fold 2"), 'row 4: "fold 2" is no split'),
        (CLEAN.replace("val", ""), r"no split for .*3\.png"),
        (CLEAN.replace("4.png", "3.png"), "row 5: .* also in row 4, with another label"),
        (CLEAN.replace("p2", "P1"), 'the group "p1" spans two splits'),
        (CLEAN.replace("scans/", "C:\\scans\\"), r'such as "C:\\scans\\a, b.png"'),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(manifest, content, message):
    with pytest.raises(InputError, match=message):
        read(manifest(content))


def test_bare_names_that_two_folders_have_are_refused(manifest):
    path = manifest(CLEAN.replace("scans/", ""))
    touch_images(path.parent, "masks/3.png")
    with pytest.raises(InputError, match=r"3.png. in .* could be .*masks/3.png or .*scans/3.png"):
        read(path)


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "as a workbook"), ("a.xls", "saved as")])
def test_a_file_of_another_kind_is_refused(manifest, name, message):
    with pytest.raises(InputError, match=message):
        read(manifest(CLEAN, name))


def retitled(**titles):
    return as_text([[titles.get(title, title) for title in TABLE[0]], *TABLE[1:]])


@pytest.mark.parametrize("group", ["Patient No", "case_id", "lesion_id", "burst"])
@pytest.mark.parametrize("split", ["set", "train/test", "Dataset"])
def test_splits_and_groups_are_not_lost_under_other_titles(manifest, group, split):
    catalogue = read(manifest(retitled(group=group, split=split).replace("val,", "val,p3")))
    assert rows(catalogue) == EXPECTED
    assert len(set(catalogue.images.groups)) == 3
    assert catalogue.notes == ()
    assert f'"{split}" as the split, "{group}" as the group' in catalogue.columns[0]


def test_a_placeholder_is_no_group_and_folds_are_no_split(manifest):
    table = [["path", "label", "PatientName", "fold0", "fold1"]]
    table += [[path, label, "Anonymous", split, split] for path, label, _, split, _ in TABLE[1:]]
    catalogue = read(manifest(as_text(table)))
    assert (len(set(catalogue.images.groups)), catalogue.splits) == (4, {})
    (note,) = catalogue.notes
    assert '"fold0" or "fold1" looks like the split but is ignored' in note


def test_a_header_merged_over_two_rows_is_no_image(manifest):
    path, workbook = manifest("", "labels.xlsx"), Workbook()
    for row in ([*TABLE[0], "size"], [*[None] * 5, "width"], *TABLE[1:]):
        workbook.active.append(row)
    for column in "ABCDE":
        workbook.active.merge_cells(f"{column}1:{column}2")
    workbook.save(path)
    assert rows(read(path)) == EXPECTED


def test_a_cell_merged_over_rows_holds_for_each_and_one_left_empty_draws_a_warning(manifest):
    path, workbook = manifest("", "labels.xlsx"), Workbook()
    for row in TABLE:
        workbook.active.append(row)
    workbook.active["E3"] = None
    workbook.save(path)
    assert "2 of 4 rows have no group" in read(path).notes[0]
    workbook.active.merge_cells("E2:E3")
    workbook.save(path)
    assert rows(read(path)) == EXPECTED
    assert len(set(read(path).images.groups)) == 3


@pytest.mark.parametrize("target", ["/xl/worksheets/", "worksheets/"])
def test_merged_cells_are_those_of_the_sheet_that_is_read(manifest, target):
    path, workbook, saved = manifest("", "labels.xlsx"), Workbook(), io.BytesIO()
    workbook.active.merge_cells("B2:B5")
    sheet = workbook.create_sheet("images")
    for row in TABLE:
        sheet.append(row)
    sheet.merge_cells("E2:E3")
    workbook.save(saved)
    # openpyxl links to its sheets by absolute paths, and Excel by relative ones.
    with ZipFile(saved) as written, ZipFile(path, "w") as archive:
        for name in written.namelist():
            content = written.read(name)
            if name.endswith(".rels"):
                content = content.replace(b"/xl/worksheets/", target.encode())
            archive.writestr(name, content)
    assert rows(read(path)) == EXPECTED
    assert len(set(read(path).images.groups)) == 3
