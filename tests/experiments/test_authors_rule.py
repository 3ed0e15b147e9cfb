import numpy as np
import pytest

from fedsight.config import Settings
from fedsight.experiments.authors_rule import adjust
from fedsight.experiments.ga_studies import AUTHORS
from fedsight.experiments.ga_trial import run_trial
from fedsight.runs.data import federation_of
from fedsight.training.scoring import evaluate
from tests.support.images import RESNET, write_sites

THIRDS = [1 / 3] * 3


@pytest.mark.parametrize(
    ("weights", "gaps", "r", "expected"),
    [
        # The step is 0.2/3, so the weights are (5 + 1, 5 + 1/2, 5 − 1/4)/15 before normalising.
        (THIRDS, [0.2, 0.1, -0.05], 2, [24 / 65, 22 / 65, 19 / 65]),
        # The largest gap is negative, and the step has halved: (10 + 1/4, 10 − 1, 10)/30.
        (THIRDS, [0.1, -0.4, 0], 7, [41 / 117, 36 / 117, 40 / 117]),
        # The first step is 0.22/2. Equal gaps, which the paper ignores, even the weights out.
        ([0.2, 0.8], [0.1, 0.1], 1, [0.31 / 1.22, 0.91 / 1.22]),
        # Both ends are clipped: (−0.05, 1.05).
        ([0.05, 0.95], [-0.3, 0.3], 2, [0, 1]),
        ([0.2, 0.8], [0, 0], 2, [0.2, 0.8]),
    ],
)
def test_the_rule_by_hand(weights, gaps, r, expected):
    assert adjust(np.array(weights), np.array(gaps), r, num_rounds=10) == pytest.approx(expected)


def test_a_run_moves_its_weights_by_the_accuracy_that_each_site_loses(tmp_path):
    write_sites(tmp_path, {"a": 8, "b": 6, "c": 4, "d": 1})
    # These two sites call the classes by each other's names, so no one head can serve both.
    first, second, *_ = sorted((tmp_path / "b").iterdir())
    spare = first.rename(tmp_path / "spare")
    second.rename(first)
    spare.rename(second)
    recipe = {"model": RESNET, "image-size": 32, "base": "fedavg", "learning-rate-drop": 1}
    settings = Settings.parse({"data": tmp_path, "holdout": "d", "local-epochs": 10, **recipe})
    one, two = (
        run_trial(
            settings.changed(rounds=rounds, **AUTHORS.changes),
            federation_of(settings),
            AUTHORS.method,
        )
        for rounds in (1, 2)
    )

    def accuracy(name, model):
        site = one.sites[name]
        examples = site.examples(site.data.validation, "images")
        answers = evaluate(site.network(model), examples, site.task, 16)
        return len(answers.right_labels) / len(answers)

    gaps = {s: accuracy(s, one.local_models[s]) - accuracy(s, one.last_model) for s in "abc"}
    assert gaps["b"] > 0
    assert two.selected.records[1].gaps == pytest.approx(gaps)
    moved = adjust(np.array(THIRDS), np.array(list(gaps.values())), r=1, num_rounds=2)
    assert two.selected.records[1].weights == pytest.approx(dict(zip("abc", moved, strict=True)))
