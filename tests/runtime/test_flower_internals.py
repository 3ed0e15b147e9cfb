"""Only the modules named `flower_internals` reach past Flower's public API."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import fedsight

PACKAGE = Path(fedsight.__file__).parent
PUBLIC_MODULES = {
    *("flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"),
    *("flwr.common", "flwr.client", "flwr.server", "flwr.server.strategy"),
}


def internal_imports(source):
    """Yield the imported names that are Flower's, and that no public module exports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            # Any attribute could be read from a whole module, so names are imported one by one.
            yield from (alias.name for alias in node.names if alias.name.split(".")[0] == "flwr")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "flwr":
            is_public = node.module in PUBLIC_MODULES
            exported = importlib.import_module(node.module).__all__ if is_public else ()
            yield from (f"{node.module}.{a.name}" for a in node.names if a.name not in exported)


def test_no_other_module_imports_flowers_internals():
    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "runtime/flower_internals")
        and path != PACKAGE / "strategies/flower_internals.py"
        for name in internal_imports(path.read_text(encoding="utf-8"))
    ]
    assert found == []


@pytest.mark.parametrize(
    ("source", "is_internal"),
    [
        ("from flwr.common import log", False),
        ("from flwr_datasets import FederatedDataset", False),
        ("from flwr.common import constant", True),
        ("import flwr.supercore", True),
        ("def later():\n    from flwr.proto.fab_pb2 import Fab", True),
    ],
)
def test_internals_are_told_from_the_public_api(source, is_internal):
    assert any(internal_imports(source)) == is_internal


def test_what_runs_on_an_old_flower_loads_no_adapter_that_needs_a_current_one():
    script = (
        "import sys, fedsight.server_app, fedsight.client_app, fedsight.strategies; "
        "import fedsight.cli.entry as entry; entry.build_commands(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    adapters = {name.partition("fedsight.runtime.flower_internals.")[2] for name in loaded}
    assert adapters - {"", "secagg"} == {"messages"}
