"""A site: train on its folder, and validate the global model."""

from importlib import import_module
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train for one round."""
    task, folder, model, trained = _prepare(message, context)
    loader = task.load_data(folder, "train")
    number = message.content.config_records["config"]["server-round"]
    metrics = _report(loader, loss=task.train(model, loader, number))
    reply = RecordDict({"arrays": ArrayRecord(trained.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the validation images."""
    task, folder, model, _ = _prepare(message, context)
    loader = task.load_data(folder, "validation")
    metrics = _report(loader, accuracy=task.accuracy(model, loader))
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _report(loader: Any, **scores: float) -> MetricRecord:
    return MetricRecord({**scores, "num-examples": len(loader.dataset)})


def _prepare(message: Message, context: Context) -> tuple[Any, Path, nn.Module, nn.Module]:
    config = context.run_config
    task = import_module(f".{config['task']}", __package__)
    sites = sorted(p for p in Path(str(config["data"])).iterdir() if p.name != config["holdout"])
    folder, frozen = sites[int(context.node_config["partition-id"])], bool(config["frozen"])
    model, trained = task.build_model(folder, frozen, pretrained=frozen, bf16=bool(config["bf16"]))
    trained.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return task, folder, model, trained
