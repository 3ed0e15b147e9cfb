"""A classifier with BatchNorm that is small enough to check against the formulas."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedsight.client_app.specs import classifier_spec, local_training
from fedsight.config import Settings
from fedsight.evaluation.task import Task
from fedsight.models.classifier import trainable_part
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.training.examples import Examples

PREPROCESSING = Preprocessing(6, 6, True, "bilinear", (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
TASK = Task(("a", "b", "c"))
RATE, MOMENTUM, DECAY = 0.1, 0.5, 0.01


def recipe(base, **changes):
    return local_training(settings(base, **changes))


def settings(base, **changes):
    """Three steps, each on all the images, so that their order does not matter."""
    sgd = {"learning_rate": RATE, "momentum": MOMENTUM, "weight_decay": DECAY}
    usual = {"local_epochs": 3, "freeze_batchnorm": False, "head": "linear"}
    return Settings(data=".", base=base, **{"tune": "full"} | sgd | usual | changes)


def network(base="fedavg"):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 2, stride=2), nn.BatchNorm2d(6), nn.Tanh()]
    encoder = Encoder(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), PREPROCESSING)
    return trainable_part(encoder, 3, classifier_spec(settings(base))).train()


def batch(size=6, seed=0):
    pixels = torch.rand(size, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return PREPROCESSING.normalise(pixels), torch.arange(size) % 3


def examples(size=6, seed=0):
    inputs, labels = batch(size, seed)
    return Examples.of_features(inputs.numpy(), labels.numpy())


def gradient(model, penalty=lambda model: 0):
    inputs, labels = batch()
    loss = cross_entropy(model(inputs), labels) + penalty(model)
    return torch.autograd.grad(loss, list(model.parameters()))


def descend(model, gradient_of, steps=3):
    """SGD with momentum and weight decay, written out."""
    velocities = [0 for _ in model.parameters()]
    for _ in range(steps):
        for index, (p, g) in enumerate(zip(model.parameters(), gradient_of(model), strict=True)):
            velocities[index] = MOMENTUM * velocities[index] + g + DECAY * p.detach()
            p.data -= RATE * velocities[index]
    return model


def sharpness_aware_gradient(model, radius):
    first = gradient(model)
    norm = torch.cat([g.flatten() for g in first]).norm()
    nearby = copy.deepcopy(model)  # Its BatchNorm statistics are thrown away.
    for p, g in zip(nearby.parameters(), first, strict=True):
        p.data += radius * g / norm
    return gradient(nearby)
