"""Who a node is: its images, its encoder and its device."""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import torch
from cachetools import LRUCache, cached
from flwr.app import ArrayRecord, Context
from torch import nn

from fedsight.algorithms.colours import ColourMatch
from fedsight.algorithms.discriminant import HEAD
from fedsight.algorithms.fedq.options import Disclosure, Readout
from fedsight.client_app.specs import SiteRecipe, encoder_spec, site_recipe
from fedsight.config import Augmentation, Settings, protocol
from fedsight.config.registry import METHODS, Method
from fedsight.core.arrays import Features, Matrix
from fedsight.core.seeds import derive_seed
from fedsight.datasets.anchors import as_small_files
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.federation import SiteData
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.images.scales import Scales
from fedsight.evaluation.task import Task
from fedsight.models.classifier import set_weights, trainable_part
from fedsight.models.device import arithmetic, choose_device
from fedsight.models.embedding import View, blank_view, embed, matched_view, measure_colours
from fedsight.models.encoder import Encoder
from fedsight.models.spec import EncoderSpec
from fedsight.models.warm import frozen_encoder, trainable_encoder
from fedsight.runs.data import federation_of, for_its_sites, scales_of
from fedsight.runs.demo import asks_for_demo, demo_settings
from fedsight.runs.resuming import with_stored_split
from fedsight.training.examples import Examples
from fedsight.training.scoring import features_of

_REMEMBERED_FEATURE_BYTES = 2**28


@dataclass(frozen=True)
class Site:
    """All that a handler may use. Nothing in it changes from one message to the next.

    Attributes
    ----------
    masks
        The run is under secure aggregation.
    sends_sums
        The site's limits allow it to send the sums of its features.
    head_recipes
        Those of the rounds before fine-tuning, by whether they fit the head from the sums.
    readout, disclosure, anchors
        These are FedQ's.
    """

    data: SiteData
    task: Task
    method: Method
    encoder_spec: EncoderSpec
    device: torch.device
    seed: int
    masks: bool
    sends_sums: bool
    recipe: SiteRecipe
    head_recipes: Mapping[bool, SiteRecipe]
    readout: Readout
    disclosure: Disclosure
    anchors: tuple[Path, ...]

    @classmethod
    def of(
        cls,
        settings: Settings,
        classes: Sequence[str],
        data: SiteData,
        anchors: tuple[Path, ...] = (),
        scales: Scales | None = None,
        sends_sums: bool = True,
    ) -> Self:
        """Return the site that has this data, in a run with these settings."""
        return cls(
            data=data,
            task=settings.task_for(classes, data.has_findings),
            method=METHODS[settings.method],
            encoder_spec=encoder_spec(settings, data.encoder, scales),
            device=choose_device(settings.device),
            seed=settings.seed,
            masks=settings.secure_aggregation,
            sends_sums=sends_sums,
            recipe=site_recipe(settings),
            head_recipes={
                from_sums: site_recipe(settings.for_fitting_the_head(from_sums))
                for from_sums in (False, True)
            },
            readout=settings.readout,
            disclosure=settings.disclosure,
            anchors=anchors,
        )

    def under(self, recipe: protocol.RecipeInUse | None) -> Self:
        """Give a trial its own draws. With the run's, two masked sums would share their terms."""
        if recipe and recipe.is_trial:
            return replace(self, seed=derive_seed(self.seed, "trial", recipe.candidate))
        return self

    @property
    def is_noised(self) -> bool:
        """Whether the site trains under differential privacy, and so sends no counts or scores."""
        return self.disclosure.epsilon is not None and bool(self.data.train)

    def embed(self, paths: Sequence[Path], role: str, view: View | None = None) -> Features:
        """Return the frozen encoder's features of some images; `role` names them in the log."""
        description = f"{role} at {self.data.name}"
        return _embed_once(self.encoder(frozen=True), tuple(paths), description, view)

    def points(self, images: ImageSet, role: str, model: ArrayRecord | None = None) -> Matrix:
        """Return the (n, d) inputs of the head: in a trained model, or on the frozen encoder."""
        return self.recipe.classifier.head_input(self.features(images, role, model))

    def features(self, images: ImageSet, role: str, model: ArrayRecord | None = None) -> Features:
        """Return the encoder's (n, d) features: in a trained model, or as it was published."""
        site = self.in_float32() if images is self.data.test else self  # Or it is encoded twice.
        if model is None or self.recipe.classifier.frozen:
            return site.embed(images.paths, role)
        return _tuned_features(site, images, model)

    def altered_points(self, images: ImageSet, model: ArrayRecord) -> Matrix:
        """Return `points` in a tuned model, of each image as training might have changed it."""
        features = _tuned_features(self, images, model, tuple(self.recipe.augment))
        return self.recipe.classifier.head_input(features)

    def colours(self, images: ImageSet) -> Matrix:
        """Return the (2, 3) colours of some images, as the encoder frames them."""
        return measure_colours(self.encoder(frozen=True).preprocessing, images.paths)

    def matched_points(self, images: ImageSet, model: ArrayRecord, match: ColourMatch) -> Matrix:
        """Return `points` of images that have been given this match of colours."""
        preprocessing = replace(self.encoder(frozen=True).preprocessing, colour_match=match)
        if self.recipe.classifier.frozen:
            features = self.embed(images.paths, "recoloured images", matched_view(preprocessing))
        else:
            examples = Examples.of_images(images, preprocessing)
            features = features_of(self.network(model), examples, self.recipe.batch_size)
        return self.recipe.classifier.head_input(features)

    def in_float32(self) -> Self:
        """Return the site as it tests: in the precision in which a stored model predicts."""
        if arithmetic(self.encoder_spec.precision, self.device) == torch.float32:
            return self  # It keeps the features that it has.
        return replace(self, encoder_spec=replace(self.encoder_spec, precision="fp32"))

    def blank_point(self, model: ArrayRecord) -> Matrix:
        """Return the (1, d) input of the head for a blank page."""
        if self.recipe.classifier.frozen:  # As a view of any image, so that it is cached.
            image = min(self.data.train.paths + self.data.validation.paths)
            features = self.embed([image], "blank page", blank_view)
        else:
            preprocessing = self.encoder(frozen=False).preprocessing
            page = torch.ones(1, 3, preprocessing.size, preprocessing.size, device=self.device)
            examples = Examples(torch.zeros(1), lambda *_: iter([preprocessing.normalise(page)]))
            features = features_of(self.network(model), examples, 1)
        return self.recipe.classifier.head_input(features)

    def examples(
        self, images: ImageSet, role: str, augment: Collection[Augmentation] = ()
    ) -> Examples:
        """Return images as the trained network takes them. Features cannot be augmented."""
        if self.recipe.classifier.frozen:
            return Examples.of_features(self.embed(images.paths, role), images.labels)
        return Examples.of_images(images, self.encoder(frozen=False).preprocessing, augment)

    def network(self, model: ArrayRecord) -> nn.Module:
        """Return the trained part of the classifier with these weights, until the next call."""
        spec = self.recipe.classifier
        network = trainable_part(self.encoder(spec.frozen), self.task.outputs, spec)
        set_weights(network, protocol.from_record(model))
        return network

    def encoder(self, frozen: bool) -> Encoder:
        """Return the encoder. Unless it is frozen, the caller must first set all its weights."""
        if frozen:
            return frozen_encoder(self.encoder_spec, self.device)
        return trainable_encoder(self.encoder_spec, self.device, self.recipe.classifier.lora_rank)


def simulated_site(context: Context, recipe: protocol.RecipeInUse | None = None) -> Site | None:
    """Return the site that a simulated node plays, or None if there are more nodes than sites."""
    config = with_stored_split(context.run_config)
    settings = demo_settings(config) if asks_for_demo(config) else Settings.parse(config)
    if recipe:
        settings = settings.as_candidate(recipe.candidate, recipe.is_trial)
    sites = _simulated_sites(settings)
    index = int(context.node_config["partition-id"])
    return sites[index].under(recipe) if index < len(sites) else None


# A simulation's worker plays many sites for many rounds, so it keeps what is slow to make.
@lru_cache(maxsize=1)
def _simulated_sites(given: Settings) -> list[Site]:
    settings = for_its_sites(given)
    plan = federation_of(settings)
    scales = scales_of(plan.sources, settings)
    anchors = as_small_files(plan.anchors, settings.frames)
    return [Site.of(settings, plan.classes, data, anchors, scales) for data in plan.sites]


def _room_for_features() -> LRUCache[Hashable, Features]:
    return LRUCache(_REMEMBERED_FEATURE_BYTES, getsizeof=lambda features: features.nbytes + 1000)


def _identify(
    site: Site, images: ImageSet, model: ArrayRecord, augment: tuple[Augmentation, ...] = ()
) -> Hashable:
    digest = hashlib.sha256()
    for name, array in model.items():
        if name not in HEAD:
            digest.update(array.data)
    encoder, contents = site.encoder(frozen=False), identify_images(images.paths)
    return (
        encoder,
        site.encoder_spec,
        site.recipe.classifier,
        site.recipe.batch_size,
        contents,
        augment and (augment, site.data.name),
        digest.digest(),
    )


# The test, the sums and the review each ask for the features of the finished model.
@cached(_room_for_features(), key=_identify)
def _tuned_features(
    site: Site, images: ImageSet, model: ArrayRecord, augment: tuple[Augmentation, ...] = ()
) -> Features:
    network, examples = site.network(model), site.examples(images, "images", augment)
    torch.manual_seed(derive_seed(0, "views", site.data.name))
    return features_of(network, examples, site.recipe.batch_size)


@cached(_room_for_features())
def _embed_once(
    encoder: Encoder, paths: tuple[Path, ...], description: str, view: View | None
) -> Features:
    return embed(encoder, paths, description, view)
