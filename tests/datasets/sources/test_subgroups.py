"""The columns that --subgroups names."""

import pytest

from fedsight.core.errors import InputError
from tests.datasets.helpers import read
from tests.support.findings import write_sheet
from tests.support.images import touch_images

AGES = [str(age) for age in range(40, 100)]


@pytest.fixture
def sheet(tmp_path):
    def write(name="sheet.csv", **columns):
        paths = [f"{name[0]}/{'ab'[n % 2]}/{n:02}.png" for n in range(60)]
        touch_images(tmp_path, *paths)
        columns = {"path": paths, "label": [path[2] for path in paths]} | columns
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        write_sheet(tmp_path / name, [*columns], rows)
        return tmp_path / name

    return write


def test_cells_are_tidied_and_the_columns_are_announced(sheet):
    typed = ["45,5", " 90+", "NA", "", "Unknown", "#N/A", ">89", "045Y"]
    sex = ["Male ", "not\n said", "n/a", "none", "(others)", "a\x1b[2J"] * 10
    data = sheet(Age=typed + AGES[8:], sex=sex, other=[""] * 60)
    catalogue = read(data, subgroups="age, Sex")
    ages, sexes = zip(
        *(cells for _, cells in sorted(catalogue.subgroups.items(), key=lambda e: e[0].name)),
        strict=True,
    )
    assert ages[:8] == ("45.5", "90+", "", "", "", "", ">89", "045Y")
    assert sexes[:6] == ("Male", "not said", "", "none", "", "a\ufffd[2J")
    assert catalogue.columns[0].endswith('"Age", "sex" for subgroups.')
    assert catalogue.columns[1] == 'Columns ignored: "other".'


@pytest.mark.parametrize(
    ("title", "cells", "problem"),
    [
        ("age", ["6 months", *AGES[1:]], r'row 2: the column "age" has .*"6 months"'),
        ("age", [*AGES[1:], "1,250"], r'row 61: .*"1,250".*nothing between its thousands'),
        ("weight", [f"{age} kg" for age in AGES], r'"40 kg".*with no unit'),
        ("notes", [f"seen on day {age}" for age in AGES], "has 60 values in 60 rows"),
        ("patient", ["Ada", "Bo", "Cy"] * 20, "seems to name files or patients"),
        ("Surname", ["Ada", "Bo", "Cy"] * 20, "seems to name files or patients"),
        ("code", [f"P-{1000 + n // 5}" for n in range(60)], "seems to name files or patients"),
    ],
)
def test_a_column_that_makes_no_subgroups_is_refused(sheet, title, cells, problem):
    with pytest.raises(InputError, match=problem):
        read(sheet(**{title: cells}), subgroups=title, **{"group-column": "none"})


def test_a_column_that_is_not_there_is_refused_with_the_fix(sheet, tmp_path):
    data = sheet(gender=["f", "m", "m"] * 20)
    with pytest.raises(InputError, match=r'names "gendre", and no columns.*mean "gender"'):
        read(data, subgroups="gendre")
    with pytest.raises(InputError, match="name each column once"):
        read(data, subgroups="gender,Gender")
    with pytest.raises(InputError, match="Give a manifest with those columns as the data"):
        read(tmp_path / "s", subgroups="gender")


def test_every_one_of_several_sources_must_have_the_column(sheet, tmp_path):
    sheet("lyon.csv", sex=["f"] * 60)
    sheet("oslo.csv", SEX=["m"] * 60)
    sources = tmp_path / "sources.toml"
    sources.write_text('[[source]]\ndata = "lyon.csv"\n[[source]]\ndata = "oslo.csv"')
    assert set(read(sources, subgroups="sex").subgroups.values()) == {("f",), ("m",)}
    sources.write_text('[[source]]\ndata = "lyon.csv"\n[[source]]\ndata = "o"')
    with pytest.raises(InputError, match="/o is none"):
        read(sources, subgroups="sex")
