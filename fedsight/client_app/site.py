"""Who a node is: its images, its encoder and its device."""

import hashlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import torch
from cachetools import LRUCache, cached
from flwr.app import ArrayRecord, Context
from torch import nn

from fedsight.client_app.specs import classifier_spec, encoder_spec
from fedsight.config import Augmentation, Settings, protocol
from fedsight.core.arrays import Matrix
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import Federation, SiteData
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.images.scales import Scales
from fedsight.evaluation.task import Task
from fedsight.models.classifier import set_weights, trainable_part
from fedsight.models.device import arithmetic, choose_device
from fedsight.models.embedding import View, blank_view, embed
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import Features
from fedsight.models.warm import frozen_encoder, trainable_encoder
from fedsight.runs.data import federation_of, for_its_sites, scales_of
from fedsight.runs.demo import asks_for_demo, demo_settings
from fedsight.training.examples import Examples
from fedsight.training.scoring import features_of

_REMEMBERED_FEATURE_BYTES = 2**28


@dataclass(frozen=True)
class Site:
    """All that a handler may use. Nothing in it changes from one message to the next."""

    settings: Settings
    classes: tuple[str, ...]
    data: SiteData
    anchors: tuple[Path, ...]
    device: torch.device
    sends_sums: bool = True
    scales: Scales | None = None

    @property
    def task(self) -> Task:
        """What the model is to tell about the site's images."""
        return self.settings.task_for(self.classes)

    def embed(self, paths: Sequence[Path], role: str, view: View | None = None) -> Features:
        """Return the frozen encoder's features of some images; `role` names them in the log."""
        description = f"{role} at {self.data.name}"
        return _embed_once(self.encoder(frozen=True), tuple(paths), description, view)

    def points(self, images: ImageSet, role: str, model: ArrayRecord | None = None) -> Matrix:
        """Return the (n, d) inputs of the head: in a trained model, or on the frozen encoder."""
        return classifier_spec(self.settings).head_input(self.features(images, role, model))

    def features(self, images: ImageSet, role: str, model: ArrayRecord | None = None) -> Features:
        """Return the encoder's (n, d) features: in a trained model, or as it was published."""
        site = self.in_float32() if images is self.data.test else self  # Or it is encoded twice.
        if model is None or self.settings.frozen:
            return site.embed(images.paths, role)
        return _tuned_features(site, images, model)

    def in_float32(self) -> Self:
        """Return the site as it tests: in the precision in which a stored model predicts."""
        if arithmetic(self.settings.precision, self.device) == torch.float32:
            return self  # It keeps the features that it has.
        return replace(self, settings=self.settings.model_copy(update={"precision": "fp32"}))

    def blank_point(self, model: ArrayRecord) -> Matrix:
        """Return the (1, d) input of the head for a blank page."""
        if self.settings.frozen:  # As a view of any image, so that it is cached.
            image = min(self.data.train.paths + self.data.validation.paths)
            features = self.embed([image], "blank page", blank_view)
        else:
            preprocessing = self.encoder(frozen=False).preprocessing
            page = torch.ones(1, 3, preprocessing.size, preprocessing.size, device=self.device)
            examples = Examples(torch.zeros(1), lambda *_: iter([preprocessing.normalise(page)]))
            features = features_of(self.network(model), examples, 1)
        return classifier_spec(self.settings).head_input(features)

    def examples(
        self, images: ImageSet, role: str, augment: Collection[Augmentation] = ()
    ) -> Examples:
        """Return images as the trained network takes them. Features cannot be augmented."""
        if self.settings.frozen:
            return Examples.of_features(self.embed(images.paths, role), images.labels)
        return Examples.of_images(images, self.encoder(frozen=False).preprocessing, augment)

    def network(self, model: ArrayRecord) -> nn.Module:
        """Return the trained part of the classifier with these weights, until the next call."""
        spec = classifier_spec(self.settings)
        network = trainable_part(self.encoder(spec.frozen), len(self.classes), spec)
        set_weights(network, protocol.from_record(model))
        return network

    def fitting_the_head(self, from_sums: bool) -> Self:
        """Return the site as it is in the rounds before fine-tuning."""
        return replace(self, settings=self.settings.for_fitting_the_head(from_sums))

    def encoder(self, frozen: bool) -> Encoder:
        """Return the encoder. Unless it is frozen, the caller must first set all its weights."""
        spec = encoder_spec(self.settings, self.data.encoder, self.scales)
        if frozen:
            return frozen_encoder(spec, self.device)
        return trainable_encoder(spec, self.device, classifier_spec(self.settings).lora_rank)


def simulated_site(context: Context) -> Site | None:
    """Return the site that a simulated node plays, or None if there are more nodes than sites."""
    config = context.run_config
    settings = demo_settings(config) if asks_for_demo(config) else Settings.parse(config)
    scales = _scales_once(settings)
    settings, federation = _plan_once(settings)
    index = int(context.node_config["partition-id"])
    if index >= len(federation.sites):
        return None
    return Site(
        settings,
        federation.classes,
        federation.sites[index],
        federation.anchors,
        choose_device(settings.device),
        scales=scales,
    )


# A simulation's worker plays many sites for many rounds, so it keeps what is slow to make.
@lru_cache(maxsize=1)
def _plan_once(given: Settings) -> tuple[Settings, Federation]:
    settings = for_its_sites(given)
    return settings, federation_of(settings)


@lru_cache(maxsize=1)
def _scales_once(given: Settings) -> Scales | None:
    settings, federation = _plan_once(given)
    return scales_of(federation.sources, settings)


def _room_for_features() -> LRUCache[Hashable, Features]:
    return LRUCache(_REMEMBERED_FEATURE_BYTES, getsizeof=lambda features: features.nbytes + 1000)


def _identify(site: Site, images: ImageSet, model: ArrayRecord) -> Hashable:
    digest = hashlib.sha256()
    for array in model.values():
        digest.update(array.data)
    encoder, contents = site.encoder(frozen=False), identify_images(images.paths)
    return encoder, site.settings, contents, digest.digest()


# The test, the sums and the review each ask for the features of the finished model.
@cached(_room_for_features(), key=_identify)
def _tuned_features(site: Site, images: ImageSet, model: ArrayRecord) -> Features:
    examples = site.examples(images, "images")
    return features_of(site.network(model), examples, site.settings.batch_size)


@cached(_room_for_features())
def _embed_once(
    encoder: Encoder, paths: tuple[Path, ...], description: str, view: View | None
) -> Features:
    return embed(encoder, paths, description, view)
