"""Subgroups on made-up patients: their bands, what is withheld, their figures and the alarm."""

from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedsight.evaluation.findings import FindingsTask
from fedsight.evaluation.subgroup_counts import Answers, count, figures_of, shapes_of
from fedsight.evaluation.subgroups import NOT_GIVEN, OTHERS, Division, number_in, without_small
from fedsight.evaluation.task import Task
from tests.evaluation.test_coverage import SIZES

DETECTING = Task(("well", "ill"), "ill")


def counts_of(task, columns, logits, labels, groups, seed=0):
    """Return the divisions and the counts. `columns` has each image's cell, by title."""
    divisions = {
        title: Division(values=sorted({*cells} - {""})) for title, cells in columns.items()
    }
    places = [(own.place(columns[title]), len(own.names)) for title, own in divisions.items()]
    rule = task.rule_of({key: part.rule(None, 0.5) for key, part in task.parts.items()})
    answers = [Answers(np.arange(len(labels)), logits, rule)]
    return divisions, count(task, labels, groups, answers, places, seed)


def proposed(cells, groups=None):
    groups = np.arange(len(cells)) if groups is None else groups
    return Division.proposed([*map(str, cells)], groups, least=1)


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        *[("45,5", 45.5), ("90+", 90), ("≥ 90", 90), ("045Y", 45), ("45 Years", 45), ("−3", -3)],
        *[("0,125", 0.125), ("1e-3", 0.001), ("1,250", None), ("6 months", None), ("40-49", None)],
        *[("inf", None), ("", None)],
    ],
)
def test_numbers_are_read_as_people_type_them(cell, number):
    assert number_in(cell) == number


def test_bands_have_round_edges_that_no_outlier_moves_and_all_sites_share():
    ages = np.random.default_rng(0).normal(58, 18, (3, 200)).round(1) + np.c_[[0, 2, -2]]
    assert proposed([*ages[0], 107]) == proposed(ages[0]) == Division(edges=[50, 60, 70])
    agreed = Division.agreed([*map(proposed, ages), proposed([35] * 5)])
    assert agreed.names[2:] == ["under 50", "50 to under 60", "60 to under 70", "70 and over"]
    cells = ["49,9", "50", "<50", ">69", "90+", "", "old"]
    assert agreed.place(cells).tolist() == [2, 3, 2, 4, 5, NOT_GIVEN, OTHERS]
    assert proposed([0] * 80 + [*range(1, 21)]).edges == [2]
    assert proposed(range(9)) == Division()  # No edge has five on each side.


def test_only_a_value_that_five_patients_share_is_named():
    cells = ["male"] * 3 + ["Male"] * 2 + ["Okonkwo"] * 9 + ["3"] * 5 + ["rare"] * 4 + [""] * 5
    groups = np.r_[0:5, [5] * 9, 6:20]
    assert proposed(cells, groups).values == ["3", "male"]
    others = Division(values=["MALE", "100+", "18-39", "<18"])
    names = Division.agreed([proposed(cells, groups), others]).values
    assert names == ["3", "<18", "18-39", "100+", "male"]


@pytest.mark.parametrize("seed", range(30))
def test_no_subgroup_and_no_remainder_is_small(seed):
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(40), generator.integers(1, 4, 40))
    of_patients = generator.choice(5, 40, p=[0.02, 0.03, 0.45, 0.4, 0.1])[groups]
    columns = [of_patients, generator.choice(6, len(groups), p=[0, 0.02, 0.5, 0.3, 0.15, 0.03])]
    for before, after in zip(columns, without_small(columns, groups, 5, seed), strict=True):
        assert all(len({*groups[after == place]}) >= 5 for place in {*after})
        assert (after == before)[after != OTHERS].all()
        assert np.mean(after == OTHERS) < 0.4


def test_one_rare_patient_costs_four_others_and_not_a_whole_subgroup():
    sex = np.repeat([2, 3, NOT_GIVEN], [30, 20, 1])
    (at_a_partner,) = without_small([sex], np.arange(51), 5, seed=0)
    assert np.bincount(at_a_partner).tolist() == [5, 0, 26, 20]
    (in_a_simulation,) = without_small([sex], np.arange(51), 5, 0, sites=np.zeros(51, int))
    assert (in_a_simulation == sex).all()


@pytest.mark.parametrize("first_is_the_site", [False, True])
def test_two_columns_that_nearly_agree_do_not_give_the_patient_away(first_is_the_site):
    first, groups = np.repeat([2, 3, 4, 5], 10), np.arange(40)
    second = np.r_[3, first[1:]]
    if first_is_the_site:
        (second,) = without_small([second], groups, 5, 0, sites=first)
    else:
        first, second = without_small([first, second], groups, 5, 0)
    assert {4, 5} <= {*second}
    sums = np.array([own == place for own in (first, second) for place in {*own}], float)
    rank = np.linalg.matrix_rank(sums)
    for two in combinations(groups, 2):  # A combination of only these would lose rank without them.
        assert np.linalg.matrix_rank(np.delete(sums, two, axis=1)) == rank


def test_the_figures_are_scikit_learns_and_the_intervals_those_of_patients():
    generator = np.random.default_rng(0)
    labels, sex = generator.integers(2, size=300), generator.choice(["f", "m", ""], 300)
    logits = generator.normal(size=(300, 2)) + np.eye(2)[labels]
    divisions, counts = counts_of(DETECTING, {"sex": sex}, logits, labels, np.arange(300))
    assert {name: own.shape for name, own in counts.items()} == shapes_of(DETECTING, divisions)
    found = figures_of(DETECTING, divisions, counts)["sex"]
    assert list(found) == ["f", "m", "(not given)"]
    for subgroup, value in zip(found.values(), ("f", "m", ""), strict=True):
        truth, scores = labels[sex == value], np.diff(logits[sex == value])[:, 0]
        right, point = (scores > 0) == truth, subgroup.operating_point
        assert (subgroup.images, point.positives) == (len(truth), truth.sum())
        assert subgroup.accuracy_interval == pytest.approx(
            binomtest(right.sum(), len(right)).proportion_ci()
        )
        assert subgroup.balanced_accuracy == pytest.approx(
            balanced_accuracy_score(truth, scores > 0)
        )
        assert (point.sensitivity, point.specificity) == pytest.approx(
            (right[truth == 1].mean(), right[truth == 0].mean())
        )
        assert point.auroc == pytest.approx(roc_auc_score(truth, scores), abs=1e-3)

    copies = np.repeat(np.arange(300), 8)  # Eight images of a patient tell no more than one.
    counted = counts_of(DETECTING, {"sex": sex[copies]}, logits[copies], labels[copies], copies)
    again = figures_of(DETECTING, *counted)["sex"]["f"]
    assert again.accuracy_interval == pytest.approx(found["f"].accuracy_interval, abs=0.015)


def test_a_finding_counts_where_it_is_known_and_is_named_where_it_fails():
    task, generator = FindingsTask(("effusion", "mass")), np.random.default_rng(0)
    labels, view = generator.integers(-1, 2, (600, 2)), generator.choice(["AP", "PA"], 600)
    margins = 1.5 * (2 * labels - 1) + generator.normal(size=(600, 2))
    margins[(view == "AP") & (labels[:, 1] == 1), 1] -= 2
    logits = np.stack([0 * margins, margins], axis=2).reshape(600, 4)
    found = figures_of(task, *counts_of(task, {"view": view}, logits, labels, np.arange(600)))
    front, back = found["view"].values()
    known = [(view == "AP") & (column >= 0) for column in labels.T]
    areas = [roc_auc_score(labels[own, f], margins[own, f]) for f, own in enumerate(known)]
    assert front.macro_auroc == pytest.approx(np.mean(areas), abs=1e-3)
    assert (front.accuracy, front.findings["mass"].images) == (None, known[1].sum())
    assert [(own.figure, own.about) for own in front.worse] == [
        ("sensitivity", "mass"),
        ("auroc", "mass"),
    ]
    assert not back.worse


def raises_an_alarm(task, generator, patients, sizes, alike, harm):
    """Test by sex, age and body part. For a quarter of the patients the margin is `harm` less."""
    groups = np.repeat(np.arange(patients), SIZES[sizes](generator, patients))
    labels, age = (
        1 * (generator.random(patients) < 1 / 3)[groups],
        generator.integers(4, size=patients),
    )
    columns = {
        "sex": generator.choice(["f", "m"], patients)[groups],
        "age": age.astype(str)[groups],
        "part": generator.choice([*"abcde"], len(groups), p=[0.5, 0.25, 0.15, 0.07, 0.03]),
    }
    noise = np.sqrt(alike) * generator.normal(size=patients)[groups]
    noise += np.sqrt(1 - alike) * generator.normal(size=len(groups))
    logits = (1.04 - harm * (age == 0)[groups] + noise)[:, None] * np.eye(2)[labels]
    counted = counts_of(task, columns, logits, labels, groups, int(generator.integers(2**60)))
    found = figures_of(task, *counted)
    return any(own.worse for column in found.values() for own in column.values())


@pytest.mark.slow
@pytest.mark.parametrize("task", [Task(DETECTING.classes), DETECTING], ids=["plain", "threshold"])
@pytest.mark.parametrize(
    ("patients", "sizes", "alike"), [(60, "one", 0), (400, "one", 0), (150, "skewed", 0.9)]
)
def test_false_alarms_are_rare(task, patients, sizes, alike):
    generator = np.random.default_rng(0)
    false, true = (
        np.mean([raises_an_alarm(task, generator, patients, sizes, alike, harm) for _ in range(n)])
        for harm, n in ((0, 200), (0.79, 50))
    )
    print(f"Alarms: {false:.1%} by chance, and {true:.0%} at a fall from 85% to 60%")
    assert false <= 0.05


def test_a_fall_from_85_to_60_percent_is_found_in_400_patients():
    generator, task = np.random.default_rng(0), Task(DETECTING.classes)
    assert sum(raises_an_alarm(task, generator, 400, "one", 0, 0.79) for _ in range(20)) >= 17
