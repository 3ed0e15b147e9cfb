"""A site of nvflare_app.py, in FLARE's Client API. The simulator runs it once for all rounds."""

import sys
from pathlib import Path

import nvflare.client as flare
import torch
from stock_app import recipe, task


def main(sites: str, mode: str, threads: str) -> None:
    """In each round, validate the global model and train it."""
    torch.set_num_threads(int(threads))
    flare.init()
    folder, frozen = Path(sites, flare.get_site_name()), mode == "frozen"
    work = task if frozen else recipe
    model, trained = work.build_model(folder, frozen, pretrained=frozen)
    training, validation = work.load_data(folder, "train"), work.load_data(folder, "validation")
    # FedAvg weights the sites by this. The stock app weights them by their images too.
    weight = {"NUM_STEPS_CURRENT_ROUND": len(training.dataset)}
    while flare.is_running():
        received = flare.receive()
        trained.load_state_dict(received.params)
        metrics = {"accuracy": task.accuracy(model, validation)}
        work.train(model, training, received.current_round + 1)
        flare.send(flare.FLModel(params=trained.state_dict(), metrics=metrics, meta=weight))


if __name__ == "__main__":
    main(*sys.argv[1:])
