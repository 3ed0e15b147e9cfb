import re

import numpy as np
import pytest

from fedsight.experiments.benchmark import report_on_ga
from fedsight.experiments.ga_studies import EQUAL, Arm, Plan, RunFigures, Study, ga_arm
from fedsight.runs.formats import RoundRecord

PLAN = Plan(ga_arm(0.05, decay=True), ["fedavg"], ["a", "b"], seeds=2)


def results_of(study, accuracy, plan=PLAN):
    """Two sites by two seeds. Equal weights score .5 at "a" and .7 at "b"; plain, .1 less."""
    table, stored = {"plain": [[0.4, 0.6]] * 2, "equal": [[0.5, 0.7]] * 2}, {}
    for run in plan.runs(study):
        gaps = {"x": 0.1, "y": 0.5 if run.arm.name in table else 0.2}
        figures = dict.fromkeys(["train_loss", "validation_loss", "validation_accuracy"], 0)
        own = accuracy if run.base == "fedavg" else table["equal"]
        stored[run.name] = RunFigures(
            base=run.base,
            weighting=run.arm.name,
            holdout=run.holdout,
            seed=run.seed,
            accuracy=table.get(run.arm.name, own)[run.seed]["ab".index(run.holdout)],
            rounds=[RoundRecord(round=1, weights={"x": 0.5, "y": 0.5}, gaps=gaps, **figures)],
        )
    return stored


def test_the_tables_by_hand(tmp_path):
    stored = results_of(PLAN.studies["bases"], [[0.5, 0.72], [0.56, 0.7]])
    report = re.sub(" +", " ", report_on_ga(tmp_path, "", PLAN, stored))
    row = "0.530 ± 0.042 | 0.710 ± 0.014 | 0.620 ± 0.014 | 0.530 ± 0.042 | 0.1500 ± 0.0000 | 0.0500"
    assert f"| fedavg, GA 0.05 | {row}" in report
    # The seeds gain .01 and .03 over equal weights: .02 ± 12.706 · .01. At "a" it is 0 and .06.
    assert "minus equal | +0.020 (-0.107 to +0.147) | +0.030 (-0.351 to +0.411) | -0.1500" in report
    assert "minus plain | +0.120 (-0.007 to +0.247) |" in report
    assert "**GA's effect is within noise.**" in report


@pytest.mark.parametrize(
    ("accuracy", "verdict"),
    [
        ([[0.52, 0.72], [0.521, 0.72]], "GA helped"),
        ([[0.48, 0.68], [0.481, 0.68]], "GA did harm"),
        ([[0.51, 0.7], [0.5, 0.71]], "It takes more seeds"),  # They only happen to agree.
    ],
)
def test_ga_is_credited_only_with_what_it_adds_to_equal_weights(accuracy, verdict):
    assert PLAN.verdict(results_of(PLAN.studies["bases"], accuracy)).startswith(f"**{verdict}")


def test_the_verdict_is_on_the_mean_over_the_bases():
    plan = Plan(PLAN.ga, ["fedavg", "fedprox"], ["a", "b"], seeds=2)
    stored = results_of(plan.studies["bases"], [[0.54, 0.74]] * 2, plan)
    assert plan.verdict(stored).endswith("by +0.0200.")


def test_the_rules_are_each_paired_with_equal_weights():
    study = PLAN.studies["rules"]
    differences, figures = PLAN.tables(study, results_of(study, [[0.5, 0.72], [0.56, 0.7]]))
    gains = {
        row.removeprefix("fedavg, "): {name: round(e.mean, 6) for name, e in columns.items()}
        for row, columns in differences.rows.items()
    }
    assert gains.pop("plain minus equal") == {"mean": -0.1, "worst site": -0.1}
    assert gains == {
        f"{rule} minus equal": {"mean": 0.02, "worst site": 0.03}
        for rule in ("paper 0.05", "GA 0.05", "authors")
    }
    assert figures.rows["fedavg, authors"]["worst site"].mean == pytest.approx(0.53)


def test_a_new_study_only_names_its_arms():
    study = Study("Damping", [Arm("undamped", {"step_damping": False})], against=[EQUAL])
    differences, figures = PLAN.tables(study, results_of(study, [[0.6, 0.7]] * 2))
    found = differences.rows["fedavg, undamped minus equal"]
    assert np.allclose([found["mean"].mean, found["worst site"].mean], [0.05, 0.1])
    assert list(figures.rows) == ["fedavg, equal", "fedavg, undamped"]
