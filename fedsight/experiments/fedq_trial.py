"""A trial: one simulated federation as embeddings, and how a method is tuned and scored on it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import timm
import torch

from fedsight.algorithms.fedq.analysis import neighbour_overlap
from fedsight.algorithms.fedq.readout import Scorer
from fedsight.algorithms.fedq.summary import class_means
from fedsight.algorithms.linalg import cosines, off_diagonal, standardise
from fedsight.client_app.specs import encoder_spec
from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.arrays import Integers, Matrix
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.scales import Scales
from fedsight.models.device import choose_device
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.warm import frozen_encoder
from fedsight.runs.data import draws_of, federation_of, scales_of

# Figures by column name.
Measures = dict[str, float]

_VALIDATION_FRACTION = 0.2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbeddedSite:
    """A site's training images, the anchors and the images that it scores, under its encoder."""

    name: str
    encoder: Encoder
    train: Matrix
    labels: Integers
    anchors: Matrix
    test: Matrix
    test_labels: Integers


@dataclass(frozen=True)
class Fitted:
    """What a method made: a classifier for each site, and perhaps a geometry of the classes."""

    classifiers: Sequence[Scorer]
    geometries: Sequence[Matrix] = ()
    bytes_per_site: int = 0
    rounds: int = 1


@dataclass(frozen=True)
class EmbeddedFederation:
    """The sites of one seed, with their images for the studies that embed them in another way."""

    settings: Settings
    num_classes: int
    sites: Sequence[EmbeddedSite]
    site_images: Sequence[ImageSet]
    anchor_paths: Sequence[Path]
    has_own_tests: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Embed the federation that `fedsight run` would simulate with these settings."""
        federation = federation_of(settings)
        scales = scales_of(federation.sources, settings)
        sites, members = [], [site for site in federation.sites if site.train]
        # Sites share encoders and anchors, and often the test images.
        load_once, embed_once = cache(encoder_of), cache(embed)
        for site in members:
            encoder = load_once(settings, site.encoder, scales)
            train, test, anchors = (
                embed_once(encoder, tuple(paths))
                for paths in (site.train.paths, site.test.paths, federation.anchors)
            )
            sites.append(
                EmbeddedSite(
                    site.name, encoder, train, site.train.labels, anchors, test, site.test.labels
                )
            )
        images = [site.train for site in members]
        own_tests = len({tuple(site.test.paths) for site in members}) > 1
        return cls(settings, len(federation.classes), sites, images, federation.anchors, own_tests)

    def untrained_encoder(self) -> Encoder:
        """Return a ResNet-18 with random weights."""
        torch.manual_seed(0)
        network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
        half, usual = (0.5,) * 3, self.sites[0].encoder
        view = Preprocessing(64, 64, True, "bilinear", half, half, usual.preprocessing.scales)
        return Encoder(network, view).place_on(usual.device)

    @cached_property
    def on_validation(self) -> Self:
        """The trial in which each site scores a fifth of its training images, and no test image."""
        sites, kept = [], []
        for site, images in zip(self.sites, self.site_images, strict=True):
            held = draws_of(self.settings).sample(
                images, _VALIDATION_FRACTION, "validation", site.name
            )
            rest = replace(site, train=site.train[~held], labels=site.labels[~held])
            sites.append(replace(rest, test=site.train[held], test_labels=site.labels[held]))
            kept.append(images.where(~held))
        return replace(self, sites=sites, site_images=kept)

    @cached_property
    def pooled(self) -> dict[Encoder, tuple[Matrix, Integers]]:
        """All the training images under each encoder, as no federation could have them."""
        images = ImageSet.join(self.site_images)
        encoders = dict.fromkeys(site.encoder for site in self.sites)
        return {encoder: (embed(encoder, images.paths), images.labels) for encoder in encoders}

    @cached_property
    def oracle(self) -> Matrix:
        """The mean over encoders of the standardised Gram matrix of all the training images."""
        grams = [cosines(class_means(x, y, self.num_classes)) for x, y in self.pooled.values()]
        oracle = np.zeros((self.num_classes, self.num_classes))
        entries = np.mean([standardise(off_diagonal(gram)) for gram in grams], axis=0)
        oracle[np.triu_indices(self.num_classes, k=1)] = entries
        return oracle + oracle.T

    def accuracy(self, fitted: Fitted, without: str | None = None) -> float:
        """Return the share of right answers over all the sites' test images, or all but one's."""
        right = [
            classify(site.test).argmax(axis=1) == site.test_labels
            for site, classify in zip(self.sites, fitted.classifiers, strict=True)
            if site.name != without
        ]
        return float(np.concatenate(right).mean())

    def overlap(self, geometries: Sequence[Matrix]) -> float:
        """Return the mean top-5 overlap with the oracle."""
        return float(np.mean([neighbour_overlap(each, self.oracle) for each in geometries]))

    def figures(self, fitted: Fitted) -> Measures:
        """Return all that can be measured of a fitted method."""
        figures = {"accuracy": self.accuracy(fitted)} if fitted.classifiers else {}
        if fitted.geometries:
            figures["top-5 overlap"] = self.overlap(fitted.geometries)
        return figures | {"bytes": fitted.bytes_per_site, "rounds": fitted.rounds}

    def tune(self, method: Callable[..., Fitted], grid: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Return the method's best options, by accuracy on the sites' validation images."""
        validation = self.on_validation
        best = max(grid, key=lambda options: validation.accuracy(method(validation, **options)))
        chosen = (f"{name} {getattr(value, '__name__', value)}" for name, value in best.items())
        logger.info("  %s: %s", method.__name__, ", ".join(chosen))
        return best


def encoder_of(settings: Settings, choice: EncoderChoice, scales: Scales | None) -> Encoder:
    """Return an encoder as a site of the run would have it."""
    return frozen_encoder(encoder_spec(settings, choice, scales), choose_device(settings.device))


def fingerprints(settings: Settings, federation: Federation) -> list[str]:
    """Return hashes of the run's encoders, and then of those that sites chose for themselves."""
    named = [EncoderChoice(encoder=name) for name in settings.encoders]
    own = [site.encoder for site in federation.sites if site.encoder not in named]
    scales = scales_of(federation.sources, settings)
    return [encoder_of(settings, choice, scales).fingerprint for choice in (*named, *own)]
