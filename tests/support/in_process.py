"""The real ServerApp and ClientApp, joined without Ray."""

from fedsight.client_app import app as client_app
from fedsight.runs.data import federation_of
from fedsight.runs.reading import read_result
from fedsight.runs.resuming import parse_resumed
from fedsight.server_app.main import run
from tests.support.local_grid import LocalGrid


def run_in_process(config, shuffle=0, spare_nodes=0):
    """Return the result, and the grid that recorded the exchanges."""
    settings = parse_resumed(config)
    num_nodes = len(federation_of(settings).sites) + spare_nodes
    grid = LocalGrid(client_app, num_nodes, settings.to_run_config(), shuffle)
    run(grid, settings)
    return read_result(settings.out), grid
