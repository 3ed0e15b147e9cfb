from fedsight.core.tables import format_table, markdown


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
