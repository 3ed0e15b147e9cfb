"""Manifests as hospitals keep them: their own titles, spellings, encodings and sizes."""

import re
from pathlib import Path

import pytest
from openpyxl import Workbook
from openpyxl.styles import Font

from fedsight.config.settings import parse_submitted
from fedsight.config.site_file import read_partner_file
from fedsight.core import text_files
from fedsight.core.errors import InputError
from fedsight.datasets import catalogue
from fedsight.datasets.own_images import describe_own_images, list_own_images
from fedsight.datasets.sources import spreadsheets
from fedsight.datasets.sources.columns import LIKELY_GROUPS, OTHER_TITLES
from tests.datasets.helpers import read
from tests.support.images import touch_images

ROWS = range(24)
FILES = [f"{row}.png" for row in ROWS]
LABELS = [("benign", "malignant")[row // 4 % 2] for row in ROWS]
SITES = [("lyon", "oslo")[row // 12] for row in ROWS]
PATIENTS = [str(row // 4) for row in ROWS]
HALVES = [str(row % 2) for row in ROWS]
BASIC = {"path": FILES, "label": LABELS}
CLINICAL = {
    "CaseID": PATIENTS,
    "Image_filename": FILES,
    "Mask_filename": [f"mask-{name}" for name in FILES],
    "Diagnosis": [("cyst", "fibroadenoma", "carcinoma")[row % 3] for row in ROWS],
    "Classification": LABELS,
}


@pytest.fixture
def sheet(tmp_path):
    """Write columns as a CSV with no quoting, beside their images."""
    root = touch_images(tmp_path / "a/b/c/scans", *FILES)

    def write(columns, encoding="utf-8", folder=root):
        lines = map(",".join, [columns, *zip(*columns.values(), strict=True)])
        (folder / "sheet.csv").write_bytes("\n".join(lines).encode(encoding))
        return folder / "sheet.csv"

    write.root = root
    return write


def count_groups(found):
    return len(set(found.images.groups))


def test_a_refusal_lists_the_columns_and_suggests_one(sheet):
    with pytest.raises(InputError) as refusal:
        read(sheet(CLINICAL))
    assert 'It may be "Image_filename" or "Mask_filename". Name it with --path' in str(
        refusal.value
    )
    assert all(f'"{title}"' in str(refusal.value) for title in CLINICAL)


@pytest.mark.parametrize("before", ["", "D:\\old\\scans\\", "/mnt/old/", "scans/"])
def test_flags_choose_the_columns_and_the_folder(sheet, tmp_path, before):
    path = sheet(CLINICAL | {"Image_filename": [before + name for name in FILES]}, folder=tmp_path)
    flags = {"path_column": "image filename", "label_column": "Classification"}
    with pytest.raises(InputError, match="Set --image-root"):
        read(path, **flags)
    found = read(path, image_root=sheet.root, **flags)
    assert set(found.images.paths) == {sheet.root / name for name in FILES}
    assert (found.classes, count_groups(found), found.notes) == (("benign", "malignant"), 6, ())
    assert found.columns == (
        'Columns taken: "Image_filename" as the path, "Classification" as the label, '
        '"CaseID" as the group.',
        'Columns ignored: "Mask_filename", "Diagnosis".',
    )


@pytest.mark.parametrize(
    ("role", "columns"),
    [
        ("label", {"Diagnosis": HALVES, "Classification": LABELS}),
        ("site", {"site": HALVES, "hospital": SITES}),
    ],
)
def test_two_columns_that_could_serve_are_both_named(sheet, role, columns):
    path = sheet(({"path": FILES} if role == "label" else BASIC) | columns)
    taken, other = columns
    (note,) = read(path).notes
    assert re.match(f'"{taken}" is taken as the {role}, .*"{other}".*--{role}-column', note)
    assert f'"{other}" as the {role}' in read(path, **{f"{role}_column": other}).columns[0]


@pytest.mark.parametrize(
    ("role", "titles"),
    [
        ("site", ["Hospital Name", "InstitutionName", "clinic_id", "Lab"]),
        ("split", ["is_test", "isTrain", "Fold", "partition"]),
    ],
)
def test_an_ignored_column_that_looks_like_a_role_draws_a_warning(sheet, role, titles):
    for title in titles:
        path = sheet(BASIC | {title: HALVES})
        notes = read(path).notes
        assert any(f'"{title}" looks like the {role} but is ignored' in note for note in notes)
        silenced = read(path, **{f"{role}_column": "none"}).notes
        assert not any(f"--{role}-column" in note for note in silenced)


def test_columns_that_only_describe_draw_none(sheet):
    titles = ["Patient Age", "PatientSex", "anatom_site", "Study Date", "Folder", "Latest"]
    assert read(sheet(BASIC | dict.fromkeys(titles, HALVES))).notes == ()


def test_a_second_group_draws_a_warning_only_if_it_would_be_split(sheet):
    path = sheet(BASIC | {"MRN": PATIENTS, "Series": [str(row // 2) for row in ROWS]})
    assert read(path, group_column="MRN").notes == ()
    (note,) = read(path, group_column="Series").notes
    assert '"MRN"' in note


SHUFFLED = [row * 7 % 12 for row in ROWS]


@pytest.mark.parametrize(
    "columns",
    [
        *({title: PATIENTS} for title in ("Study UID", "Pat. ID", "Medical Record No", "gruop")),
        {"Hashed biopsy case ID": PATIENTS},
        {"Patientin": [("Roux", "Berg", "Rao")[row % 3] for row in ROWS]},
        {"Fallnummer": [f"F-{number}" for number in SHUFFLED]},
        {"编号": [str(row // 2) for row in ROWS]},
        {"Nom": [chr(ord("a") + row // 2) * 4 for row in ROWS]},
        {"group": HALVES, "patient_id": PATIENTS},
        {"group": [""] * 24, "MRN": PATIENTS},
        {"lesion_id": [str(row // 2) for row in ROWS], "NHS no": PATIENTS},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_a_column_that_may_name_patients_is_never_passed_over(sheet, columns):
    path, (*_, title) = sheet(BASIC | columns), columns
    with pytest.raises(InputError, match=f'"{title}" may name patients.* --group-column'):
        read(path)
    assert count_groups(read(path, group_column=title)) == len(set(columns[title]))
    assert count_groups(read(path, group_column="none")) == 24


@pytest.mark.parametrize(
    "columns",
    [
        {"Alter": [str(40 + number) for number in SHUFFLED]},
        {"Datum": [f"2020-03-{10 + row // 2}" for row in ROWS]},
        {"Monat": [f"2020-{1 + row // 2:02}" for row in ROWS]},
        {"taken": [f"{1 + row // 2} Jan 2020" for row in ROWS]},
        {"Camera model": [f"EOS {number}0D" for number in SHUFFLED]},
        {"PatientView": [("AP", "PA", "LL")[row % 3] for row in ROWS]},
        {"mm": [f"0.{10 + row // 2}" for row in ROWS]},
        {"Stelle": [("face", "back", "foot")[row % 3] for row in ROWS]},
        {"AccessionNumber": [f"A{row}" for row in ROWS]},
        {"sha256": [f"9f8{number}" for number in SHUFFLED]},
        {"patient": PATIENTS, "visit": [str(row % 4) for row in ROWS]},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_other_columns_need_no_flag_even_if_rows_are_repeated(sheet, columns):
    found = read(sheet({title: cells * 2 for title, cells in (BASIC | columns).items()}))
    assert count_groups(found) == (6 if "patient" in columns else 24)


@pytest.mark.parametrize("rounded", ["2.0470{}E+11", "2,0470{}E+11", "20470000000000{}000"])
def test_numbers_that_a_spreadsheet_has_rounded_are_refused(sheet, rounded):
    with pytest.raises(InputError, match=r'row 2: .* rounded the group .* "MRN" formatted as text'):
        read(sheet(BASIC | {"MRN": [f'"{rounded.format(number)}"' for number in PATIENTS]}))
    assert count_groups(read(sheet(BASIC | {"MRN": [f"1.0{n}E+2" for n in PATIENTS]}))) == 6


@pytest.mark.parametrize(
    "joined",
    [
        *(f"Effusion{between}mass" for between in ("|", "; ", ",", "+", "/", " and ", " ", "_")),
        *("Hernia|Edema", "['Hernia', 'Edema']"),
    ],
)
def test_several_findings_are_no_class(sheet, joined):
    path = sheet(BASIC | {"label": ["Effusion", "Mass", f'"{joined}"', "No Finding"] * 6})
    with pytest.raises(InputError, match=f'"{re.escape(joined)}", which names several findings'):
        read(path)
    assert "both" in read(path, rename_classes=[f"{joined}=both"]).classes


def test_a_class_may_have_a_separator_in_its_name(sheet):
    names = ["Karzinom", "Karzinom, NOS", "T-shirt/top", "3+4", "3", "5", "3.5", "baseball bat"]
    names += ["baseball", "bat", "HER2+", "HER2"]
    found = read(sheet(BASIC | {"label": [f'"{name}"' for name in names] * 2}))
    assert set(found.classes) == set(names)
    ranges = read(sheet(BASIC | {"label": ['"(0, 10]"', '"[10, 20)"'] * 12}))
    assert ranges.classes == ("(0, 10]", "[10, 20)")


@pytest.mark.parametrize(
    ("train", "test", "classes", "unlabelled"),
    [
        (["a", "b", ""], ["a", "-1", ""], ("a", "b"), 12),
        (["0", "1", "-1.0"], ["0", "1", "1"], ("0", "1"), 4),
        (["-1", "1", "1"], ["-1", "1", "1"], ("-1", "1"), 0),
        (["-1", "1", "1"], ["-1", "-1", "-1"], ("-1", "1"), 12),
    ],
)
def test_an_empty_label_or_minus_one_is_no_class(sheet, train, test, classes, unlabelled):
    splits = ["train"] * 12 + ["test"] * 12
    found = read(sheet(BASIC | {"label": train * 4 + test * 4, "split": splits}))
    assert (found.classes, len(found.unlabelled)) == (classes, unlabelled)
    paths = [*found.images.paths, *(entry.path for entry in found.unlabelled)]
    assert sorted(path.name for path in paths) == sorted(FILES)


def test_minus_one_is_a_class_once_it_is_renamed(sheet):
    path = sheet(BASIC | {"label": ["0", "1", "-1.0"] * 8})
    assert read(path, rename_classes="-1=unsure").classes == ("0", "1", "unsure")
    with pytest.raises(InputError, match=r"No image of .* has a label"):
        read(sheet(BASIC | {"label": [""] * 24}))


@pytest.mark.parametrize("missing", ["NA", "n/a", "NaN", "#N/A", "NULL", "<NA>"])
def test_a_missing_value_is_neither_a_class_nor_a_patient(sheet, missing):
    path = sheet(BASIC | {"label": ["None", "mass", missing] * 8})
    found = read(path)
    assert (found.classes, len(found.unlabelled)) == (("mass", "None"), 8)
    assert any("8 of 24 rows have no label" in note for note in found.notes)
    assert read(path, rename_classes=f"{missing}=other").classes == ("mass", "None", "other")

    found = read(sheet(BASIC | {"patient": ["p1", "p2", missing] * 8}))
    assert len(set(found.images.groups)) == 2 + 8
    assert any("8 rows have a missing group" in note for note in found.notes)


def test_a_column_can_be_turned_off_or_given_another_role(sheet):
    path = sheet(BASIC | {"site": HALVES})
    assert read(path, site_column="none").sites == {}
    by_site = read(path, label_column="site")
    assert (by_site.classes, by_site.sites) == (("0", "1"), {})


@pytest.mark.parametrize(("title", "yes"), [("is_test", "test"), ("isTrain", "train")])
def test_a_column_of_yes_and_no_can_be_the_split(sheet, title, yes):
    splits = read(sheet(BASIC | {title: HALVES}), split_column=title).splits
    assert {path.name for path, split in splits.items() if split == yes} == set(FILES[1::2])
    assert set(splits.values()) == {"train", "test"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"site_column": "Hopsital"}, 'no column "Hopsital", which --site-column .* "Hospital"'),
        ({"label_column": "Result"}, 'no column "Result".* The columns are "path", "label"'),
        ({"split_column": "train/test"}, '"0" is no split'),
        ({"image_root": "nowhere"}, "nowhere is not a folder. Set --image-root"),
        ({"encoding": "klingon"}, "--encoding cannot be klingon"),
        ({"encoding": "utf-32"}, "is not text in utf-32"),
    ],
)
def test_a_wrong_flag_is_refused(sheet, flags, message):
    with pytest.raises(InputError, match=message):
        read(sheet(BASIC | {"Hospital": SITES, "train/test": HALVES}), **flags)


def test_the_flags_are_refused_where_they_would_do_nothing(shapes):
    with pytest.raises(InputError, match="--label-column is for a CSV"):
        read(shapes, label_column="Diagnosis")
    with pytest.raises(InputError, match="--image-root is for simulations"):
        parse_submitted({"image-root": "scans"}, shapes)


def test_a_site_file_has_the_same_keys(sheet, tmp_path):
    sheet(CLINICAL, folder=tmp_path)
    path = tmp_path / "site.toml"
    path.write_text(text := 'name = "lyon"\ndata = "sheet.csv"\nimage-root = "a/b/c/scans"\n')
    with pytest.raises(InputError, match=r"path-column in site\.toml"):
        list_own_images(read_partner_file(path))
    path.write_text(f'{text}path-column = "Image_filename"\nlabel-column = "Classification"\n')
    described = describe_own_images(read_partner_file(path))
    assert "benign (12), malignant (12)" in described
    assert '"Classification" as the label' in described


@pytest.mark.parametrize("line", ['data =\xa0"scans"', "data = “scans”", 'data = "D:\\scans"'])
def test_a_line_that_pasting_has_spoilt_is_named_with_its_fix(tmp_path, line):
    (tmp_path / "site.toml").write_bytes(f'name = "lyon"\r{line}\r'.encode())
    with pytest.raises(InputError, match=r"at line 2, .*plain text editor.* with / between"):
        read_partner_file(tmp_path / "site.toml")


def test_every_recognised_title_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text()
    for title in (*LIKELY_GROUPS, *(t for titles in OTHER_TITLES.values() for t in titles)):
        assert f"`{title}`" in manual


@pytest.mark.parametrize("role", ["label", "site", "group"])
@pytest.mark.parametrize(
    ("usual", "other", "are_one"),
    [
        ("7", "7.0", True),
        ("St Mary", "St\xa0Mary", True),
        ("St Mary", "st  mary", True),
        ("7", "007", False),
        ("Besançon", "Besancon", False),
        ("P-17", "P17", False),
    ],
)
def test_two_spellings_never_split_a_value_in_silence(sheet, role, usual, other, are_one):
    values = [(usual, usual, other, "x")[row % 4] for row in ROWS]
    path = sheet(BASIC | {role: values})
    found = read(path)
    count = {"label": len(found.classes), "site": len(found.sites), "group": count_groups(found)}
    assert count[role] == (2 if are_one else 3)
    if are_one or role != "label":  # Classes that look alike are among the `data_warnings`.
        (note,) = found.notes
        assert f'"{usual}"' in note


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (BASIC | {"note": ['"' * (4 <= row < 10) for row in ROWS]}, "row 6: .* joins the rows"),
        ({"note": ['"big' * (row in (2, 9)) for row in ROWS]} | BASIC, "row 4: .* joins the rows"),
        (
            {"path": [name[:-4] for name in FILES], "label": LABELS, "note": ['"'] * 24},
            "row 2: .* joins the rows",
        ),
        (
            {"path": FILES, "a": ['"'] * 24, "b": ['"'] * 24, "label": LABELS, "age": HALVES},
            "row 2: .* joins the cells",
        ),
    ],
)
def test_stray_quotation_marks_lose_nothing_in_silence(sheet, columns, message):
    with pytest.raises(InputError, match=message):
        read(sheet(columns))


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1250", ("złośliwy", "łagodny")),
        ("cp1251", ("меланома", "невус")),
        ("cp1252", ("bénin", "Nævus")),
        ("gbk", ("良性", "恶性")),
    ],
)
def test_a_code_page_is_named_until_it_is_given(sheet, encoding, classes):
    path = sheet(BASIC | {"label": [classes[row % 2] for row in ROWS]}, encoding)
    assert re.match(f"sheet.csv is not Unicode.* --encoding.*{encoding}", read(path).notes[0])
    given = read(path, encoding=encoding)
    assert (set(given.classes), given.notes) == (set(classes), ())


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1252", ("bénin", "Nævus")),
        ("cp1252", ("carcinome à cellules", "œdème")),
        ("cp1252", ("cáncer", "niño")),
        ("gbk", ("黑色素瘤", "角化病")),
    ],
)
def test_western_and_east_asian_text_need_no_flag(sheet, encoding, classes):
    found = read(sheet(BASIC | {"label": [classes[row % 2] for row in ROWS]}, encoding))
    assert set(found.classes) == set(classes)


def test_labels_that_never_repeat_draw_a_warning_and_many_are_refused(sheet):
    (note,) = read(sheet(BASIC | {"label": FILES})).notes
    assert note.startswith("sheet.csv has 24 labels in 24 rows")
    many = [f"case {row}" for row in range(1001)]
    with pytest.raises(InputError, match=r"sheet\.csv has 1,001 labels .* --label-column"):
        read(sheet({"path": many, "label": many}))


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (spreadsheets, "MOST_ROWS"),
        (spreadsheets, "MOST_CELLS"),
        (text_files, "MOST_BYTES"),
        (catalogue, "MOST_CLASSES"),
    ],
)
def test_a_file_beyond_a_limit_is_named(sheet, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(InputError, match=r"sheet\.csv .*limit"):
        read(sheet(BASIC))


def test_a_workbook_is_read_only_as_wide_as_its_header(sheet, monkeypatch):
    workbook, path = Workbook(), sheet.root / "sheet.xlsx"
    for number, row in enumerate([BASIC, *zip(FILES, LABELS, strict=True)], start=1):
        workbook.active.append(list(row))
        workbook.active[f"XFD{number}"].font = Font(bold=True)
    workbook.active["XFD1"] = "stray"
    workbook.save(path)
    monkeypatch.setattr(spreadsheets, "MOST_CELLS", 50)
    assert len(read(path).images) == 24
    monkeypatch.setattr(spreadsheets, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match=r"sheet\.xlsx unpack to"):
        read(path)
