"""FedAvg, and then a test at the held-out site."""

from importlib import import_module
from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds, with every site in each."""
    config = context.run_config
    task = import_module(f".{config['task']}", __package__)
    data, rounds = Path(str(config["data"])), int(config["rounds"])
    holdout, sites = data / str(config["holdout"]), len(list(data.iterdir())) - 1
    frozen, bf16 = bool(config["frozen"]), bool(config["bf16"])
    model, trained = task.build_model(holdout, frozen, pretrained=True, bf16=bf16)
    by_round = []

    def announce(number: int, arrays: ArrayRecord) -> None:
        by_round.append(arrays)
        print(f"Round {number}/{rounds}: done", flush=True)

    strategy = FedAvg(min_train_nodes=sites, min_evaluate_nodes=sites, min_available_nodes=sites)
    result = strategy.start(grid, ArrayRecord(trained.state_dict()), rounds, evaluate_fn=announce)
    if config["task"] == "recipe":
        task.score_rounds(model, (arrays.to_torch_state_dict() for arrays in by_round[1:]), holdout)
    trained.load_state_dict(result.arrays.to_torch_state_dict())
    print(f"Test accuracy: {task.accuracy(model, task.load_data(holdout, 'all')):.3f}", flush=True)
