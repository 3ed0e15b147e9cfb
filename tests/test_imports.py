import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import fedsight.strategies, fedsight.fedq, fedsight.ga", {"torch", "ray"}),
        ("import fedsight.quotient.server", {"torch", "flwr", "fedsight.config"}),
        ("import fedsight.config", {"scipy"}),
        ("import fedsight.datasets.federation", {"torch", "flwr"}),
        ("import fedsight.training.loop, fedsight.inference.predictor", {"flwr"}),
        ("import fedsight.cli.entry as e; e.build_parser().format_help()", {"torch", "flwr"}),
    ],
)
def test_layers_do_not_load_what_they_do_not_need(statement, unwanted):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fedsight" in loaded
    assert not unwanted & set(loaded)
