import csv
import io
from pathlib import Path

import pytest

from fedsight.core.csv_output import write_csv


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1")),
        *((text, text) for text in ("a=b", '$x$, "<b>"', "-0.25", "-1e-05", "007", "")),
        (-3, "-3"),
        (Path("=a/b.png"), "./=a/b.png"),
        (Path("/=a/b.png"), "/=a/b.png"),
    ],
)
def test_only_what_would_be_a_formula_is_changed(cell, expected):
    file = io.StringIO()
    write_csv(file, [[cell, "next"]])
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [[expected, "next"]]


@pytest.mark.parametrize("name", ["a\rb.png", "a\nb.png", "a.png\r\n"])
def test_a_line_break_in_a_name_stays_in_its_cell(name):
    file = io.StringIO()
    write_csv(file, [[Path(name), "cat"]])
    assert file.getvalue() == f'"{name}",cat\n'
