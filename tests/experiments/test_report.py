import pytest

from fedsight.experiments.report import Estimate, Table, with_p_values, write_report


def estimate(*values):
    return Estimate(dict(enumerate(values)))


def test_wilcoxon_and_holm_by_hand():
    # Of the 2ⁿ ways to sign n differences of one sign, 2 are as extreme: 1/32, 1/64 and 1/16.
    differences = {"a": range(1, 7), "b": range(1, 8), "c": range(1, 6), "d": [0, 0]}
    tested = with_p_values({name: estimate(*values) for name, values in differences.items()})
    assert [each.p_value for each in tested.values()] == pytest.approx([3 / 32, 4 / 64, 2 / 16, 1])
    # A larger p-value is never corrected to less than a smaller one is.
    tied = with_p_values({"a": estimate(1, 2, 3, 4, 5), "b": estimate(1, 2, 3, 4, 5)})
    assert [each.p_value for each in tied.values()] == pytest.approx([2 / 16, 2 / 16])


def test_a_difference_pairs_the_seeds_that_both_sides_have():
    assert (estimate(0.5, 0.7, 0.9) - estimate(0.49, 0.67)).shown() == "+0.020 (-0.107 to +0.147)"


def test_names_stay_text_and_an_unknown_figure_is_left_out(tmp_path):
    table = Table("Sites", {"=a | *b*": {"accuracy": estimate(0.5, 0.7), "forecast": estimate()}})
    report = write_report(tmp_path, "# Title", [table], {})
    assert "| =a \\| \\*b\\* | 0.600 ± 0.141 |" in report
    assert "forecast" not in report
    rows = (tmp_path / "runs.csv").read_text(encoding="utf-8-sig").splitlines()
    assert rows[1:] == ["Sites,'=a | *b*,accuracy,0,0.5", "Sites,'=a | *b*,accuracy,1,0.7"]
