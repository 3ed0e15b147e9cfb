"""Made-up embeddings: one hidden geometry of classes, seen through different encoders."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import ortho_group

from fedsight.algorithms.fedq.options import Disclosure
from fedsight.algorithms.fedq.readout import QuotientClassifier
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.fedq.summary import contribute, summarise
from fedsight.algorithms.linalg import off_diagonal


@dataclass
class EmbeddedSite:
    train: np.ndarray
    labels: np.ndarray
    anchors: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray
    num_classes: int

    def summary(self, rank=32, readout="prototype"):
        return summarise(self.train, self.labels, self.anchors, self.num_classes, rank, readout)

    def contribution(self, readout, anchors_id="", **limits):
        return contribute(
            *(self.train, self.labels, self.anchors),
            classes=[str(label) for label in range(self.num_classes)],
            anchors_id=anchors_id,
            rank=32,
            readout=readout,
            disclosure=Disclosure(**{"min_class_images": 1} | limits),
        )

    def accuracy(self, model):
        predicted = QuotientClassifier(model, self.anchors)(self.test).argmax(axis=1)
        return float(np.mean(predicted == self.test_labels))

    def rotated(self, generator):
        rotation = ortho_group.rvs(self.train.shape[1], random_state=generator)
        train, anchors, test = (x @ rotation for x in (self.train, self.anchors, self.test))
        return EmbeddedSite(train, self.labels, anchors, test, self.test_labels, self.num_classes)


def make_sites(seed, num_sites=6, num_classes=12, classes_held=8, noise=0.4):
    """Return the sites by name, and the hidden class centres."""
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(num_classes, 5)) @ generator.normal(size=(5, 16))

    def sample(labels):
        return centres[labels] + noise * 2 * generator.normal(size=(len(labels), 16))

    anchors = sample(generator.integers(num_classes, size=40))
    test_labels = np.arange(10 * num_classes) % num_classes
    test = sample(test_labels)
    sites = {}
    for index in range(num_sites):
        held = generator.choice(num_classes, classes_held, replace=False)
        labels = np.repeat(held, generator.integers(1, 12, classes_held))
        encoder = ortho_group.rvs(20 + 4 * index, random_state=generator)[:16]
        sites[f"site-{index}"] = EmbeddedSite(
            sample(labels) @ encoder,
            labels,
            anchors @ encoder,
            test @ encoder,
            test_labels,
            num_classes,
        )
    return sites, centres


def federate_sites(sites, readout):
    return federate({name: site.contribution(readout) for name, site in sites.items()}, readout)


def dense(pair_values):
    """Return the entries above the diagonal."""
    return off_diagonal(pair_values.block(slice(None), slice(None)))
