import csv
import io
from pathlib import Path

import pytest

from fedsight.core.tables import format_table, markdown, write_csv


def test_names_stay_text_and_whole_even_where_colour_is_forced(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    name = "[bold]:cat: [/x] https://a.b 12 " + "long " * 60 + "name"
    assert format_table([(name, "1")]) == [f"{name}  1"]


def test_wide_characters_are_aligned():
    rows = [("site", "images"), ("東京都", "7"), ("lyon", "1,200")]
    assert format_table(rows, right={1}) == ["site    images", "東京都       7", "lyon     1,200"]


def test_markdown_has_its_figures_on_the_right():
    assert markdown({"ga": {"mean": "0.9"}, "plain": {"worst": "0.75"}}) == [
        "|       | mean | worst |",
        "| ---   | ---: |  ---: |",
        "| ga    |  0.9 |       |",
        "| plain |      |  0.75 |",
    ]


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
