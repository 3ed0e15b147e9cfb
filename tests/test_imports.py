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

# Only these may see all the settings. Any other module takes the few values that it uses.
MAY_IMPORT_SETTINGS = {
    # The top of a command, of a sweep, and of a run at the server.
    *("cli/flags", "cli/run", "cli/preflight", "cli/fedq"),
    *("runs/predict", "runs/new_site_commands", "runs/fedq_summarise"),
    *("experiments/benchmark", "experiments/sweep", "experiments/encoder_comparison"),
    *("experiments/ga_trial", "experiments/fedq_trial"),
    *("server_app/main", "server_app/in_process", "server_app/simulated", "server_app/partners"),
    *("server_app/ga", "server_app/choice", "server_app/first_model", "server_app/fedq"),
    # A site builds itself from them, and a partner holds all of them against its limits.
    *("client_app/site", "client_app/partner/work"),
    *("client_app/partner/limits", "client_app/partner/approval"),
    # These turn them into small values.
    *("runs/data", "server_app/recipe", "client_app/specs"),
    # These make, store or compare them as a whole.
    *("config/__init__", "runs/demo", "runs/ownership", "runs/resuming", "runs/watch"),
    "runs/writing",
}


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


def test_only_the_named_modules_import_the_settings():
    importers = {
        path.relative_to(PACKAGE).with_suffix("").as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.alias) and node.name == "Settings"
    }
    assert importers == MAY_IMPORT_SETTINGS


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
