import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fedsight"

# Each may import only those before it. docs/architecture.md lists the main ones in this order.
LAYERS = [
    *("core", "algorithms", "evaluation", "config", "strategies", "ga", "fedq", "datasets"),
    *("models", "training", "runs", "report", "runtime", "deployment", "client_app", "server_app"),
    *("experiments", "cli", "__init__", "__main__"),
]


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("fedsight."))


def test_imports_run_one_way():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        upward += [(path, name) for name in layers_imported_by(path) if LAYERS.index(name) > own]
    assert not upward


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import fedsight.strategies, fedsight.fedq, fedsight.ga", {"torch", "ray"}),
        ("import fedsight.algorithms.fedq.server", {"torch", "flwr", "fedsight.config"}),
        ("import fedsight.config", {"scipy"}),
        ("import fedsight.datasets.federation", {"torch", "flwr"}),
        ("import fedsight.training.loop, fedsight.runs.classifier", {"flwr"}),
        ("import fedsight.cli as c; c.main(['run', '--help'])", {"torch", "flwr"}),
    ],
)
def test_layers_do_not_load_what_they_do_not_need(statement, unwanted):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fedsight" in loaded
    assert not unwanted & set(loaded)
