"""FL4Health's FedDG-GA as one command: a server here, and a process for each site.

python fl4health_app.py DATA HOLDOUT ROUNDS frozen|recipe

It needs Python 3.10 with fl4health.txt installed, and ../stock on PYTHONPATH.
"""

import os

# Flower reads this when it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import multiprocessing
import socket
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import flwr
import torch
from fl4health.client_managers.fixed_sampling_client_manager import FixedSamplingClientManager
from fl4health.clients.basic_client import BasicClient
from fl4health.metrics import Accuracy
from fl4health.metrics.metric_aggregation import (
    evaluate_metrics_aggregation_fn,
    fit_metrics_aggregation_fn,
)
from fl4health.parameter_exchange.full_exchanger import FullParameterExchanger
from fl4health.parameter_exchange.layer_exchanger import FixedLayerExchanger
from fl4health.parameter_exchange.parameter_exchanger_base import ParameterExchanger
from fl4health.servers.base_server import FlServer
from fl4health.strategies.feddg_ga import FedDgGa
from fl4health.utils.parameter_extraction import get_all_model_parameters
from flwr.common import Config, parameters_to_ndarrays
from stock_app import recipe, task
from torch import nn
from torch.utils.data import DataLoader


class Site(BasicClient):
    """The stock app's model and data, in FL4Health's own loops, which measure GA's gap."""

    def get_model(self, config: Config) -> nn.Module:
        """Return a blank model, since round 1 brings all the weights, frozen or not."""
        return task.build_model(self.data_path, bool(config["frozen"]), pretrained=False)[0]

    def get_data_loaders(self, config: Config) -> tuple[DataLoader[Any], DataLoader[Any]]:
        """Return the training and validation images."""
        return task.load_data(self.data_path, "train"), task.load_data(self.data_path, "validation")

    def get_criterion(self, config: Config) -> nn.CrossEntropyLoss:
        """Return the loss."""
        return nn.CrossEntropyLoss()

    def get_optimizer(self, config: Config) -> torch.optim.Optimizer:
        """Return the same optimiser as `task.train` makes."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, lr=0.001, momentum=0.9, weight_decay=5e-4)

    def get_parameter_exchanger(self, config: Config) -> ParameterExchanger:
        """Return what picks the weights to send."""
        return exchanger(bool(config["frozen"]))

    def update_before_epoch(self, epoch: int) -> None:
        """Keep BatchNorm's statistics and forget the momentum, as `task.train` does."""
        self.model.eval()
        self.optimizers["global"].state.clear()


class RecipeSite(Site):
    """A site that trains by the recipe. FL4Health still measures the gap."""

    def get_model(self, config: Config) -> nn.Module:
        """Return a blank model."""
        return recipe.build_model(self.data_path, frozen=False, pretrained=False)[0]

    def get_data_loaders(self, config: Config) -> tuple[DataLoader[Any], ...]:
        """Return the training and validation images."""
        return tuple(recipe.load_data(self.data_path, split) for split in ("train", "validation"))

    def train_by_epochs(self, epochs: int, current_round: int) -> tuple[dict[str, float], Config]:
        """Take the round's steps, in place of an epoch."""
        return {"backward": recipe.train(self.model, self.train_loader, current_round)}, {}


class Server(FlServer):
    """A server that starts its sites and announces its rounds."""

    def __init__(self, sites: list[BaseProcess], config: Config, strategy: FedDgGa) -> None:
        super().__init__(FixedSamplingClientManager(), config, strategy, accept_failures=False)
        self.sites, self.by_round = sites, []

    def update_before_fit(self, num_rounds: int, timeout: float | None) -> None:
        """Start the sites, now that the port is open."""
        for site in self.sites:
            site.start()
        for site in self.sites:
            threading.Thread(target=self._end_if_failed, args=[site], daemon=True).start()

    def evaluate_round(self, server_round: int, timeout: float | None) -> Any:
        """Validate the global model, which is the last step of a round."""
        result = super().evaluate_round(server_round, timeout)
        self.by_round.append(self.parameters)
        print(f"Round {server_round}/{self.fl_config['n_server_rounds']}: done", flush=True)
        return result

    def _end_if_failed(self, site: BaseProcess) -> None:
        # Flower would wait a day for a site that died before it connected.
        site.join()
        if site.exitcode:
            print(f"The site {site.name} failed.", file=sys.stderr, flush=True)
            for other in self.sites:
                other.kill()
            os._exit(1)


def exchanger(frozen: bool) -> ParameterExchanger:
    """Return an exchanger of the head alone, or of the whole model."""
    return FixedLayerExchanger(["fc.weight", "fc.bias"]) if frozen else FullParameterExchanger()


def run_site(folder: Path, address: str, threads: int, frozen: bool) -> None:
    """Serve until the server ends the run."""
    torch.set_num_threads(threads)
    site = (Site if frozen else RecipeSite)(folder, [Accuracy()], task.device())
    flwr.client.start_client(server_address=address, client=site.to_client())


def main(data: str, holdout: str, rounds: str, mode: str) -> None:
    """Run the rounds, with every site in each, and then test at the held-out site."""
    frozen, held_out = {"frozen": True, "recipe": False}[mode], Path(data, holdout)
    folders = sorted(path for path in Path(data).iterdir() if path.is_dir() and path != held_out)
    work = task if frozen else recipe
    model, _ = work.build_model(held_out, frozen, pretrained=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # All the sites work at once, so they divide the cores.
    threads = max(torch.get_num_threads() // len(folders), 1)
    spawn = multiprocessing.get_context("spawn")
    sites: list[BaseProcess] = [
        spawn.Process(target=run_site, args=(folder, address, threads, frozen), name=folder.name)
        for folder in folders
    ]
    config: Config = {
        "frozen": frozen,
        "local_epochs": 1,
        "n_server_rounds": int(rounds),
        # FedDgGa refuses to run without these two.
        "evaluate_after_fit": True,
        "pack_losses_with_val_metrics": True,
    }

    def configure(number: int) -> Config:
        return config | {"current_server_round": number}

    strategy = FedDgGa(
        min_fit_clients=len(sites),
        min_evaluate_clients=len(sites),
        min_available_clients=len(sites),
        on_fit_config_fn=configure,
        on_evaluate_config_fn=configure,
        fit_metrics_aggregation_fn=fit_metrics_aggregation_fn,
        evaluate_metrics_aggregation_fn=evaluate_metrics_aggregation_fn,
        initial_parameters=get_all_model_parameters(model),
    )
    server = Server(sites, config, strategy)
    flwr.server.start_server(
        server_address=address, server=server, config=flwr.server.ServerConfig(int(rounds))
    )
    if not frozen:
        names = list(model.state_dict())
        tensors = (map(torch.tensor, parameters_to_ndarrays(each)) for each in server.by_round)
        recipe.score_rounds(model, (dict(zip(names, t, strict=True)) for t in tensors), held_out)
    exchanger(frozen).pull_parameters(parameters_to_ndarrays(server.parameters), model)
    print(f"Test accuracy: {task.accuracy(model, work.load_data(held_out, 'all')):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
