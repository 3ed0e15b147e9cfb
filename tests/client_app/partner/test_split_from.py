"""Each partner site keeps the split of its own copy of an earlier run."""

import shutil

import pytest

from fedsight.core.errors import FedsightError
from fedsight.runs.split_list import read_split_list


def test_each_site_keeps_its_split_under_another_seed(partners, ga, tmp_path):
    recipe = ga | {"holdout": "", "rounds": 1}
    partners.submit(recipe)
    later = recipe | {"seed": 1, "split-from": ga["out"]}
    partners.submit(later | {"out": tmp_path / "second"})
    for site in partners.names:
        first, second = (
            read_split_list(copy.with_suffix(".private") / "split.csv")
            for copy in partners.copies_at(site)
        )
        assert first == second

    shutil.rmtree(partners.folder / "oslo/models")
    with pytest.raises(FedsightError, match="lacks the run that --split-from names"):
        partners.submit(later | {"out": tmp_path / "third"})


def test_a_site_finds_a_copy_to_which_it_has_added_its_own_encoders_head(partners, fedq, tmp_path):
    partners.write_file("oslo", mean=[0.1, 0.2, 0.3])
    partners.submit(fedq)
    partners.submit(fedq | {"seed": 1, "split-from": fedq["out"], "out": tmp_path / "second"})
    first, second = (
        read_split_list(copy.with_suffix(".private") / "split.csv")
        for copy in partners.copies_at("oslo")
    )
    assert first == second
