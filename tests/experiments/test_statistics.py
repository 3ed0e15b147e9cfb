import pytest

from fedsight.experiments.statistics import holm, paired_p_value


def test_wilcoxon_and_holm_by_hand():
    # Five differences of one sign: 2 of the 32 ways to sign them are as extreme.
    assert paired_p_value([1, 2, 3, 4, 5], [0] * 5) == pytest.approx(2 / 32)
    assert paired_p_value([1, 2], [1, 2]) == 1
    adjusted = holm({"a": 0.04, "b": 0.01, "c": 0.03, "d": 0.6})
    assert adjusted == pytest.approx({"a": 0.09, "b": 0.04, "c": 0.09, "d": 0.6})
