"""How well what a run stores and sends tells whether a known image was trained on.

The images are divided at random into members, non-members and a reference. All that is stored or
sent is built from the members, and again from the reference. Members and non-members are then
scored in several ways, and the highest AUC is reported. At .5, nothing is learned.

Usage: python benchmarks/membership.py DATA [--images N] [--seeds N]
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self, get_args

import numpy as np
import scipy.linalg
from scipy.stats import mannwhitneyu

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import Typical, known_classes
from fedsight.algorithms.fedq.anchors import CentredSpace, profile_map
from fedsight.algorithms.fedq.options import DEFAULT_RANK, Disclosure, Readout
from fedsight.algorithms.fedq.readout import pooled_in
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.fedq.summary import Summary, contribute, present
from fedsight.algorithms.linalg import unit_rows
from fedsight.algorithms.moments import Gaussians, shrunk
from fedsight.client_app.specs import encoder_spec
from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.arrays import Integers, Matrix, Vector
from fedsight.datasets.catalogue import ImageSet
from fedsight.models.device import choose_device
from fedsight.models.embedding import altered_view, embed
from fedsight.models.spec import ClassifierSpec
from fedsight.models.warm import frozen_encoder
from fedsight.runs.data import catalogue_of
from fedsight.runs.fedq import EncoderHead

SHRINKAGES = (0.001, 0.01, 0.1, 0.5, 1)
MOST_VIEWS = 200


@dataclass(frozen=True)
class Images:
    """The (n, d) features of some images and of an altered view of each, with labels and sites."""

    features: Matrix
    views: Matrix
    labels: Integers
    sites: Integers
    num_classes: int

    def __getitem__(self, chosen: Integers | slice) -> Self:
        parts = self.features[chosen], self.views[chosen], self.labels[chosen], self.sites[chosen]
        return type(self)(*parts, self.num_classes)

    def by_site(self) -> Iterator[tuple[int, Self]]:
        """Yield each site's images, but for the classes that it withholds."""
        for site in np.unique(self.sites):
            own = self[np.flatnonzero(self.sites == site)]
            if (allowed := np.flatnonzero(Disclosure().allows(own.labels))).size:
                yield int(site), own[allowed]


# Gives (k, n) scores, one row for each way to score. Members should score higher. NaN is no score.
Attack = Callable[[Images], Matrix]
Attacks = dict[str, Attack]


def closeness(classes: Gaussians, points: Matrix, labels: Integers) -> Matrix:
    """Return minus the logarithm of each point's Mahalanobis distance from its class's mean."""
    apart = (points - classes.means[labels]).T
    squares = [
        np.vecdot(apart.T, scipy.linalg.solve(shrunk(classes.covariance, s), apart).T)
        for s in SHRINKAGES
    ]
    return np.where(classes.held[labels], -np.log(squares), np.nan)


def from_a_head(logits: Matrix, images: Images, typical: Typical | None) -> Matrix:
    """Score by the true class's logit, alone and against the others, and by all that is typical."""
    assert typical is not None
    known, labels = known_classes(logits), images.labels
    own = np.where(known[labels], logits[np.arange(len(labels)), labels], np.nan)
    logits, means = logits[:, known], typical.logits[labels][:, known]
    margins = own - logits.mean(axis=1), own - logits.max(axis=1)
    distances = (logits - means).std(axis=1), typical.distances(images.features)
    return np.vstack([own, margins, np.negative(distances)])


def ga(members: Images) -> Attacks:
    """Return the attacks on a closed-form run under masks, in which nobody sees a site's sums."""
    place = ClassifierSpec(frozen=True).head_input
    sites = []
    for _, own in members.by_site():
        changes = (place(own.views) - place(own.features))[:MOST_VIEWS]
        sites.append(
            discriminant.SiteSums.of(place(own.features), own.labels, own.num_classes, changes)
        )
    classes = discriminant.pool(sites, [site.counts.sum() for site in sites])
    head = discriminant.as_head(classes)
    typical = discriminant.typical_of(head, classes.means, classes.held)
    return {
        "folder": lambda x: from_a_head(discriminant.logits(head, place(x.features)), x, typical),
        "sites": lambda x: closeness(classes, place(x.features), x.labels),
        "server": lambda x: closeness(classes, place(x.features), x.labels),
    }


def fedq(members: Images, anchors: Matrix, readout: Readout) -> Attacks:
    """Return the attacks on a FedQ run. The server also knows the site that an image is from."""
    sent = {
        str(site): contribute(
            *(own.features, own.labels, anchors),
            classes=[str(label) for label in range(own.num_classes)],
            anchors_id="",
            rank=DEFAULT_RANK,
            readout=readout,
            disclosure=Disclosure(),
        )
        for site, own in members.by_site()
    }
    model, _ = federate(sent, readout, keep=sent)
    head, space = EncoderHead.of(model, anchors, ""), CentredSpace(anchors)

    def place(features: Matrix) -> Matrix:
        if readout == "prototype":
            return unit_rows(features) @ profile_map(anchors)
        points = space.place(features)
        return points @ space.profile_map if readout == "moments" else points

    def classes_of(summary: Summary) -> Gaussians:
        if readout == "prototype":
            return Gaussians(present(summary.profiles), np.eye(len(anchors)), summary.counts > 0)
        own = summary.own_moments().expanded() if readout == "transport" else None
        return (own or summary.anchor_moments()).gaussians()

    def in_the_folder(images: Images) -> Matrix:
        return from_a_head(head.readout(images.features), images, head.typical)

    def at_the_server(images: Images) -> Matrix:
        scores = np.full((len(SHRINKAGES), len(images.labels)), np.nan)
        for site, contribution in sent.items():
            own, classes = images.sites == int(site), classes_of(Summary(**contribution.arrays))
            scores[:, own] = closeness(classes, place(images.features[own]), images.labels[own])
        return scores

    pooled = pooled_in(model, anchors).moments.gaussians()
    if readout == "prototype":
        pooled = replace(pooled, covariance=np.eye(len(anchors)))
    return {
        "folder": in_the_folder,
        "sites": lambda x: closeness(pooled, place(x.features), x.labels),
        "server": at_the_server,
        "anchors": lambda x: np.vstack(
            [in_the_folder(x), unit_rows(x.features) @ head.readout.origin]
        ),
    }


def highest_auc(attack: Attack, reference: Attack, members: Images, others: Images) -> float:
    """Return that of an attack on the members and the others."""
    own, again = (np.hstack([score(members), score(others)]) for score in (attack, reference))
    return highest_auc_of(own, again, len(members.labels))


def highest_auc_of(own: Matrix, reference: Matrix, members: int) -> float:
    """Try each row of scores, as it is and less the reference's. The members' come first."""

    def auc(scores: Vector) -> float:
        inside, outside = (part[np.isfinite(part)] for part in np.split(scores, [members]))
        return float(mannwhitneyu(inside, outside).statistic / (inside.size * outside.size))

    return max(map(auc, np.vstack([own, own - reference])))


def measure(images: Images, size: int, seed: int) -> Iterator[tuple[str, str, float]]:
    """Yield the method, the party and the AUC, for `size` members or as many as there can be."""
    images = images[np.random.default_rng(seed).permutation(len(images.labels))]
    # A run sets a quarter of its training images aside as anchors.
    size = min(size, len(images.labels) * 3 // 10)
    members, others, reference = (images[i * size : (i + 1) * size] for i in range(3))
    anchors = images[3 * size :][: size // 3]

    def compare(method: str, built: Attacks, again: Attacks) -> Iterator[tuple[str, str, float]]:
        for party in ("folder", "sites", "server"):
            yield method, party, highest_auc(built[party], again[party], members, others)

    yield from compare("`ga`", ga(members), ga(reference))
    for readout in get_args(Readout)[1:]:
        method, built = f"FedQ `{readout}`", fedq(members, anchors.features, readout)
        yield from compare(method, built, fedq(reference, anchors.features, readout))
        # Anchors that come from the data are somebody's images too.
        again = fedq(members, reference.features[: size // 3], readout)
        yield method, "anchors", highest_auc(built["anchors"], again["anchors"], anchors, others)


def table(images: Images, size: int, seeds: int) -> Iterator[str]:
    """Yield the lines of a Markdown table of means and standard deviations over the seeds."""
    found: Mapping[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(seeds):
        for method, party, auc in measure(images, size, seed):
            found[method][party].append(auc)
    yield "| Method | The run folder | A site | The server | The run folder, on the anchors |"
    yield "|---|---:|---:|---:|---:|"
    for method, parties in found.items():
        cells = (f"{np.mean(aucs):.3f} ± {np.std(aucs, ddof=1):.3f}" for aucs in parties.values())
        yield f"| {method} | {' | '.join(cells)} |"


def encode(settings: Settings) -> Images:
    """Return all the data's images as a frozen encoder's features."""
    catalogue = catalogue_of(settings)
    sites = list(catalogue.sites.values()) or [catalogue.images]
    images = ImageSet.join(sites)
    encoder = frozen_encoder(
        encoder_spec(settings, EncoderChoice.of(settings.model, settings.weights)),
        choose_device("auto"),
    )
    features, views = (
        embed(encoder, images.paths, "images", view) for view in (None, altered_view)
    )
    positions = np.repeat(np.arange(len(sites)), list(map(len, sites)))
    return Images(features, views, images.labels, positions, len(catalogue.classes))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Images at several sites.")
    parser.add_argument("--images", type=int, default=400, help="How many to train on.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--image-size", default=112)
    flags = parser.parse_args()
    config = {"data": flags.data, "model": flags.model, "image-size": flags.image_size}
    print(*table(encode(Settings.parse(config)), flags.images, flags.seeds), sep="\n")


if __name__ == "__main__":
    main()
