"""A run from its settings to its result."""

import logging
import os
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsight.config import Settings
from fedsight.config.registry import METHODS
from fedsight.core import progress
from fedsight.core.errors import FedsightError, RunError, explained, first_line
from fedsight.deployment.kits import SERVER_KIT_VARIABLE
from fedsight.deployment.submissions import as_submitted
from fedsight.report.terminal import summary_lines
from fedsight.runs.demo import asks_for_demo, prepare_demo
from fedsight.runs.formats import RunResult
from fedsight.runs.ownership import choose_run_folder, refuse_data_in
from fedsight.runs.resuming import (
    finished_already,
    parse_run_config,
    parse_simulated,
    submitted_to,
    unchanged_since_stored,
)
from fedsight.runs.watch import DataWatch
from fedsight.runs.writing import claim, require_tensorboard
from fedsight.server_app.participants import SiteSource
from fedsight.server_app.partners import Partners
from fedsight.server_app.simulated import Simulation

logger = logging.getLogger(__name__)

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the federation that the run config describes."""
    progress.log_to_flower()
    config: Mapping[str, Any] = context.run_config
    try:
        if server_kit := os.environ.get(SERVER_KIT_VARIABLE):
            config = as_submitted(Path(server_kit), config)
            run_at_partners(grid, parse_run_config(config, submitted_to(Path(server_kit), config)))
        else:
            parse = prepare_demo if asks_for_demo(config) else parse_simulated
            run(grid, parse_run_config(config, parse))
    except FedsightError as error:
        progress.report_failure(error)
        raise  # Flower marks the run as failed.
    except Exception as error:
        progress.report_failure(unexpected(error))
        raise


def unexpected(error: BaseException) -> FedsightError:
    """Return what the user is told of an error that the server has no words for."""
    return explained(error) or RunError(
        f"The server met an unexpected {type(error).__name__}: {first_line(error)}."
    )


def run(grid: Grid, settings: Settings) -> None:
    """Run a simulation, and write its run folder."""
    folder = choose_run_folder(settings)
    watch, sites = DataWatch(settings), Simulation(grid, settings)
    refuse_data_in(folder, settings.data, watch.catalogue)
    check_data = partial(watch.check, sites.data_id)
    _announce(_run_unless_finished(sites, settings, folder, check_data), folder)


def run_at_partners(grid: Grid, settings: Settings) -> None:
    """Run at the sites of a server kit, write the run folder, and give each site the model."""
    folder, partners = choose_run_folder(settings), Partners(grid, settings)
    result = _run_unless_finished(partners, settings, folder)
    partners.deliver(folder, result)
    _announce(result, folder)


def _run_unless_finished(
    site_source: SiteSource,
    settings: Settings,
    folder: Path,
    check_data: Callable[[], None] | None = None,
) -> RunResult:
    if finished := finished_already(folder, settings, site_source.data_id):
        logger.info("This run has finished already.")
        return finished
    require_tensorboard(settings)
    settings.refuse_those_without_effect(but=unchanged_since_stored(settings))
    with claim(folder, settings.overwrite, settings.resume, check_data) as writer:
        conduct = pkgutil.resolve_name(METHODS[settings.method].server)
        result: RunResult = conduct(site_source, settings, writer)
    return result


def _announce(result: RunResult, folder: Path) -> None:
    logger.info("\n%s", "\n".join(summary_lines(result)))
    progress.report_success(folder)
