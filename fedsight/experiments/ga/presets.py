"""The protocol of GA's paper, and of the code that came with it, for each of its data sets."""

from fedsight.config import RunConfig

_PROTOCOL: RunConfig = {
    "rounds": 40,
    "local-epochs": 5,
    "batch-size": 16,
    "learning-rate": 0.001,
    "learning-rate-drop": 0.8,
    "momentum": 0.9,
    "weight-decay": 5e-4,
    "step-size": 0.05,
    "step-decay": True,
    "step-damping": False,
    "gap-images": "training",
    "image-size": 224,
    "whole-image": True,
    "augment": "crop,flip,jitter,greyscale",
    "head": "linear",
    "head-rounds": 0,
    "freeze-batchnorm": False,
    "precision": "fp32",
    "validation-fraction": 0.1,
    "select-by": "accuracy",
    "average-rounds": 1,
}
_MODELS = {
    "pacs": "resnet18",
    "office-home": "resnet18",
    "terra-incognita": "resnet50",
    "domainnet": "alexnet",
}

PRESETS = {
    name: _PROTOCOL | {"model": f"torchvision/{model}.IMAGENET1K_V1"}
    for name, model in _MODELS.items()
}
