"""Partner sites' counts by subgroup: masked, within their limits, and never of a small subgroup."""

import json

import pytest

from fedsight.client_app.partner.approval import what_is_sent
from fedsight.client_app.partner.limits import settings_within
from fedsight.config.site_file import read_partner_file
from fedsight.core.errors import InputError
from fedsight.runs.reading import read_result
from tests.client_app.partner.test_faults import failing
from tests.support.findings import write_sheet
from tests.support.partners import Partners
from tests.support.subgroups import is_in, read_rows, rows_of, write_people


@pytest.fixture
def sites(shapes, tiny_model, tmp_path):
    def use_sheet(site, **keys):
        sheet = write_people(tmp_path / f"{site}.csv", rows_of(shapes / site))
        partners.write_file(site, **{"data": str(sheet), "encoder": str(tiny_model)} | keys)

    partners = Partners(tmp_path / "sites", shapes)
    partners.use_sheet = use_sheet
    for site in partners.names:
        use_sheet(site)
    return partners


@pytest.fixture
def config(tiny_model, tmp_path):
    recipe = {"model": tiny_model, "tune": "head", "image-size": 32, "test-fraction": 0.4}
    return recipe | {"subgroups": "sex,age", "out": tmp_path / "run"}


def records_sent(sites, site):
    lines = (sites.folder / site / "sent.jsonl").read_text().splitlines()
    return {name for line in lines for name in json.loads(line).get("records", ())}


def test_the_masked_totals_are_those_of_the_sites_own_answers(sites, config, tmp_path):
    for site in sites.names:
        sites.use_sheet(site, min_class_images=1)
    result = sites.submit(config | {"min-class-images": 1, "positive": "ring"})
    people = {row["path"]: row for s in sites.names for row in read_rows(tmp_path / f"{s}.csv")}
    lists = sites.folder.glob("*/models/*.private/split.csv")
    tested = [row for path in lists for row in read_rows(path) if row["prediction"]]
    assert len(result.subgroups["age"]) > 3
    for column, subgroups in result.subgroups.items():
        assert sum(own.images for own in subgroups.values()) == len(tested)
        for name, own in subgroups.items():
            rows = [row for row in tested if is_in(people[row["path"]], column, name, own)]
            right = sum(row["label"] == row["prediction"] for row in rows)
            assert (own.images, own.accuracy) == (len(rows), pytest.approx(right / len(rows)))
            assert own.operating_point.positives == sum(row["label"] == "ring" for row in rows)
    assert all("subgroups" not in records_sent(sites, site) for site in sites.names)
    assert read_result(*sites.copies_at("pune")).subgroups == result.subgroups


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_a_held_out_site_hides_one_patient_among_five(sites, config, shapes, tmp_path, method):
    rows = read_rows(sheet := tmp_path / "lyon.csv")
    write_sheet(sheet, [*rows[0]], [rows[0] | {"sex": "intersex"}, *rows[1:]])
    sites.use_sheet("pune", data=str(shapes / "pune"))  # It has no test, and so needs no sheet.
    del config["test-fraction"]
    if method == "fedq":
        config |= {"encoders": config.pop("model"), "anchors": shapes / "pune/ring", "tune": ""}
    result = sites.submit(config | {"method": method, "holdout": "lyon"})
    sizes = {name: own.images for name, own in result.subgroups["sex"].items()}
    assert (list(sizes), sizes["(others)"], sum(sizes.values())) == (
        ["female", "male", "(others)"],
        5,
        60,
    )
    assert min(own.groups for own in result.subgroups["age"].values()) >= 5
    assert "subgroups" in records_sent(sites, "lyon") - records_sent(sites, "oslo")
    assert "intersex" not in (sites.folder / "lyon/sent.jsonl").read_text()


def test_a_site_refuses_before_training_and_says_what_it_would_send(sites, config, shapes):
    for keys, columns, problem in (
        ({"subgroup_columns": ["Sex"]}, "sex,age", "does not allow --subgroups age, only: Sex"),
        ({"data": str(shapes / "oslo")}, "sex", "its data is no manifest"),
        ({}, "ward", r'"ward", and no columns have that title\. Correct'),
    ):
        sites.use_sheet("oslo", **keys)
        with pytest.raises(InputError, match=f'Site "oslo": .*{problem}') as refusal:
            sites.submit(config | {"subgroups": columns})
        assert ".csv" not in str(refusal.value)
        assert not any(sites.trained.values())
    file = read_partner_file(sites.folder / "oslo/site.toml")
    lines = what_is_sent(file, settings_within(file, {"subgroups": "sex,age"}))
    assert any("columns sex, age: each value that 5 patients" in line for line in lines)


def test_no_total_is_taken_without_a_site_of_the_tests_total(sites, config):
    def after(replies):
        def wait(reply):
            sites.faults["oslo", "evaluate"] = after(replies - 1)
            return reply

        return wait if replies else failing(5)

    sites.faults["oslo", "evaluate"] = after(2)
    result = sites.submit(config | {"quorum": 2})
    assert (result.missed, result.subgroups) == ({"oslo": ["the subgroups"]}, None)
    assert result.balanced_accuracy
