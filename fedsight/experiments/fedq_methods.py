"""The methods that the studies compare. Each takes a trial, and returns what it fitted."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform
from scipy.special import softmax

from fedsight.algorithms.fedq.anchors import CentredSpace
from fedsight.algorithms.fedq.options import Disclosure, Readout
from fedsight.algorithms.fedq.own_head import FOLDS, OwnHead, choose_own_head
from fedsight.algorithms.fedq.readout import (
    LinearReadout,
    QuotientClassifier,
    Scorer,
    own_discriminant,
    pooled_in,
)
from fedsight.algorithms.fedq.server import GEOMETRY, Findings, federate
from fedsight.algorithms.fedq.summary import Contribution, class_means, contribute
from fedsight.algorithms.linalg import cosines, pack_symmetric, unit_rows
from fedsight.algorithms.moments import Moments, class_sums
from fedsight.config import protocol
from fedsight.core.arrays import Arrays, Integers, Matrix
from fedsight.core.seeds import derive_generator
from fedsight.datasets.partition import assign_folds
from fedsight.experiments.fedq_trial import EmbeddedFederation, EmbeddedSite, Fitted
from fedsight.models.encoder import Encoder

# How a baseline turns an embedding into similarities with the anchors.
Substrate = Literal["raw", "centred", "whitened"]
# Maps a site's embeddings to coordinates that all the sites share.
ToShared = Callable[[Matrix], Matrix]
# Given the global (C, m) head, returns the gradient of a penalty on a local one.
Penalty = Callable[[Matrix], Callable[[Matrix], Matrix]]

CLASSIFYING_READOUTS: tuple[Readout, ...] = ("prototype", "moments", "transport")
# Whitening is FedQ's own idea, so a baseline that borrows it has a row of its own.
PAPER_SUBSTRATES: tuple[Substrate, ...] = ("raw", "centred")

ROUNDS = 20
SHEAF_ROUNDS = 10
BATCH_SIZE = 64


def fedq(
    trial: EmbeddedFederation,
    readout: Readout,
    rank: int | None = None,
    epsilon: float | None = None,
) -> tuple[Fitted, Findings]:
    """Run both sides of FedQ."""
    sent = contributions(trial, readout, rank, epsilon)
    model, findings = federate(sent, readout, keep=trial.settings.keep_sites or ())
    # Sites with the same embeddings of the anchors get the same classifier, so it is built once.
    anchors = {site.anchors.tobytes(): site.anchors for site in trial.sites if readout != "none"}
    built = {key: QuotientClassifier(model, own) for key, own in anchors.items()}
    classifiers = [built[site.anchors.tobytes()] for site in trial.sites if built]
    size = max(protocol.count_bytes(protocol.pack_contribution(each)) for each in sent.values())
    return Fitted(classifiers, [model[GEOMETRY]], size), findings


def own_heads(trial: EmbeddedFederation, readout: Readout) -> tuple[list[OwnHead], Findings]:
    """Run FedQ, and let each site choose its head as it would in a run."""
    sent = contributions(trial, readout)
    model, findings = federate(sent, readout, keep=trial.settings.keep_sites or ())
    heads = [
        choose_own_head(
            pooled_in(model, site.anchors),
            site.train,
            site.labels,
            assign_folds(images, FOLDS, trial.settings.seed),
            in_model=site.name not in findings.outliers,
        )
        for site, images in zip(trial.sites, trial.site_images, strict=True)
    ]
    return heads, findings


def contributions(
    trial: EmbeddedFederation,
    readout: Readout,
    rank: int | None = None,
    epsilon: float | None = None,
) -> dict[str, Contribution]:
    """Return what each site sends."""
    return {
        site.name: contribute(
            site.train,
            site.labels,
            site.anchors,
            classes=[str(label) for label in range(trial.num_classes)],
            anchors_id="",
            rank=rank or trial.settings.rank,
            readout=readout,
            disclosure=Disclosure(epsilon, min_class_images=1),  # The plan has withheld them.
        )
        for site in trial.sites
    }


# The bounds: staying alone, and pooling the images.


def local_only(trial: EmbeddedFederation) -> Fitted:
    """Each site uses its own class means."""
    means = [class_means(site.train, site.labels, trial.num_classes) for site in trial.sites]
    classifiers = [LinearReadout.of_prototypes(own) for own in means]
    return Fitted(classifiers, [cosines(own) for own in means], rounds=0)


def local_discriminant(trial: EmbeddedFederation) -> Fitted:
    """Each site fits the discriminant of `moments` and `transport` by itself."""
    fitted = [
        own_discriminant(s.train, s.labels, s.anchors, trial.num_classes) for s in trial.sites
    ]
    return Fitted(fitted, rounds=0)


def same_encoder_only(trial: EmbeddedFederation) -> Fitted:
    """Sites add up exact moments, but only with the sites that have their encoder."""
    groups: dict[Encoder, list[EmbeddedSite]] = {}
    for site in trial.sites:
        groups.setdefault(site.encoder, []).append(site)
    images = {
        encoder: (np.vstack([s.train for s in group]), np.concatenate([s.labels for s in group]))
        for encoder, group in groups.items()
    }
    width = max(site.train.shape[1] for site in trial.sites)
    sent = Moments.of(np.zeros((0, width)), np.zeros(0, np.int64), trial.num_classes)
    size = _message_bytes(
        {"counts": sent.counts, "sums": sent.sums, "squares": pack_symmetric(sent.squares)}
    )
    return Fitted(_discriminants(trial, images), bytes_per_site=size)


def pooled_ceiling(trial: EmbeddedFederation) -> Fitted:
    """Each encoder sees every training image."""
    return Fitted(_discriminants(trial, trial.pooled), rounds=0)


def _discriminants(
    trial: EmbeddedFederation, images: Mapping[Encoder, tuple[Matrix, Integers]]
) -> list[Scorer]:
    anchors = {site.encoder: site.anchors for site in trial.sites}
    fitted = {e: own_discriminant(*images[e], anchors[e], trial.num_classes) for e in anchors}
    return [fitted[site.encoder] for site in trial.sites]


# The paper's baselines.


def federated_head(
    trial: EmbeddedFederation,
    substrate: Substrate,
    learning_rate: float,
    penalty: Penalty | None = None,
    pull: float = 0,
) -> Fitted:
    """Average one local epoch a round. `pull` is the penalty's weight times the learning rate."""
    maps = [_anchor_coordinates(site.anchors, substrate) for site in trial.sites]
    inputs = [to_anchors(site.train) for to_anchors, site in zip(maps, trial.sites, strict=True)]
    sizes = [len(points) for points in inputs]
    generator = derive_generator(trial.settings.seed, "linear head")

    def local_epoch(head: Matrix, points: Matrix, labels: Integers) -> Matrix:
        head = head.copy()
        for batch in np.array_split(
            generator.permutation(len(labels)), -(-len(labels) // BATCH_SIZE)
        ):
            errors = softmax(points[batch] @ head.T, axis=1)
            errors[np.arange(len(batch)), labels[batch]] -= 1
            if penalty_gradient:
                head -= pull * penalty_gradient(head)
            head -= learning_rate / len(batch) * errors.T @ points[batch]
        return head

    head = np.zeros((trial.num_classes, inputs[0].shape[1]), np.float32)
    for _ in range(ROUNDS):
        penalty_gradient = penalty(head) if penalty else None
        trained = [local_epoch(head, x, s.labels) for x, s in zip(inputs, trial.sites, strict=True)]
        head = np.average(trained, axis=0, weights=sizes).astype(np.float32)

    def classify(to_anchors: ToShared, embeddings: Matrix) -> Matrix:
        return to_anchors(embeddings) @ head.T

    classifiers = [partial(classify, to_anchors) for to_anchors in maps]
    return Fitted(classifiers, [cosines(head)], ROUNDS * _message_bytes({"head": head}), ROUNDS)


def proximal(global_head: Matrix) -> Callable[[Matrix], Matrix]:
    """FedProx: ½‖W − global‖²."""
    return lambda head: head - global_head


def topological(global_head: Matrix) -> Callable[[Matrix], Matrix]:
    """½ Σ (‖w_a − w_b‖ − its global value)², over the global classes' minimum spanning tree.

    The lengths of those edges are the classes' persistence diagram in dimension 0.
    """
    tree = minimum_spanning_tree(squareform(pdist(global_head))).tocoo()
    identity = np.eye(len(global_head), dtype=global_head.dtype)
    incidence = identity[tree.row] - identity[tree.col]

    def gradient(head: Matrix) -> Matrix:
        edges = incidence @ head
        pulls: Matrix = incidence.T @ (edges - tree.data[:, None] * unit_rows(edges))
        return pulls

    return gradient


def fedproto(trial: EmbeddedFederation, substrate: Substrate) -> Fitted:
    """Average the class means by count. With frozen encoders, a second round would add nothing."""
    return _nearest_mean(trial, [_anchor_coordinates(s.anchors, substrate) for s in trial.sites])


def relational_fedtopo(trial: EmbeddedFederation, substrate: Substrate, blend: float) -> Fitted:
    """Add to FedProto's score how well an image's scores match the class's row of relations."""
    maps = [_anchor_coordinates(site.anchors, substrate) for site in trial.sites]
    sums = _class_sums(trial, maps)
    counts = [np.bincount(site.labels, minlength=trial.num_classes) for site in trial.sites]
    # A relation is as reliable as its rarer class is common.
    reliability = np.array([np.minimum.outer(n, n) for n in counts])
    prototypes = np.sum(sums, axis=0)
    weighted = np.sum(reliability * np.array([cosines(own) for own in sums]), axis=0)
    support = reliability.sum(axis=0)
    relations = np.where(support > 0, weighted / support.clip(min=1), cosines(prototypes))

    def pattern(rows: Matrix) -> Matrix:
        return unit_rows(rows - rows.mean(axis=1, keepdims=True))

    def classify(to_shared: ToShared, embeddings: Matrix) -> Matrix:
        similarities = pattern(to_shared(embeddings) @ unit_rows(prototypes).T)
        scores: Matrix = similarities + blend * similarities @ pattern(relations).T
        return np.where(prototypes.any(axis=1), scores, -np.inf)

    size = _message_bytes({"means": prototypes, "counts": counts[0], "relations": relations})
    return Fitted([partial(classify, to_shared) for to_shared in maps], [relations], size)


def sheaf_frl(trial: EmbeddedFederation, dimension: int, centred: bool) -> Fitted:
    """Rotate each site's view of the anchors onto the sites' mean view, ten times over."""
    # Sites that share an encoder would find the same map, so each is fitted once.
    anchors = {site.encoder: site.anchors for site in trial.sites}
    place: dict[Encoder, ToShared] = {
        encoder: CentredSpace(own).place if centred else unit_rows
        for encoder, own in anchors.items()
    }
    dimension = min(dimension, *(min(own.shape) for own in anchors.values()))
    axes = {
        encoder: scipy.linalg.svd(place[encoder](own), full_matrices=False)[2][:dimension].T
        for encoder, own in anchors.items()
    }
    views = {encoder: place[encoder](own) @ axes[encoder] for encoder, own in anchors.items()}

    mean_view = next(iter(views.values()))
    for _ in range(SHEAF_ROUNDS):
        rotations = {
            encoder: scipy.linalg.orthogonal_procrustes(view, mean_view)[0]
            for encoder, view in views.items()
        }
        mean_view = np.mean([views[s.encoder] @ rotations[s.encoder] for s in trial.sites], axis=0)

    def to_shared(encoder: Encoder, embeddings: Matrix) -> Matrix:
        return unit_rows(place[encoder](embeddings) @ (axes[encoder] @ rotations[encoder]))

    fitted = _nearest_mean(trial, [partial(to_shared, site.encoder) for site in trial.sites])
    size = fitted.bytes_per_site + SHEAF_ROUNDS * _message_bytes({"anchors": mean_view})
    return Fitted(fitted.classifiers, fitted.geometries, size, SHEAF_ROUNDS)


def _anchor_coordinates(anchors: Matrix, substrate: Substrate) -> ToShared:
    """Return the map from embeddings to their similarities with the anchors, at length 1."""
    space = CentredSpace(anchors)

    def similarities(embeddings: Matrix) -> Matrix:
        if substrate == "raw":
            return embeddings @ unit_rows(anchors).T
        to_anchors = space.anchors.T if substrate == "centred" else space.profile_map
        return space.place(embeddings) @ to_anchors

    return lambda embeddings: unit_rows(similarities(embeddings)).astype(np.float32)


def _class_sums(trial: EmbeddedFederation, maps: Sequence[ToShared]) -> list[Matrix]:
    return [
        class_sums(to_shared(site.train), site.labels, trial.num_classes)
        for to_shared, site in zip(maps, trial.sites, strict=True)
    ]


def _nearest_mean(trial: EmbeddedFederation, maps: Sequence[ToShared]) -> Fitted:
    prototypes = np.sum(_class_sums(trial, maps), axis=0)

    def classify(to_shared: ToShared, embeddings: Matrix) -> Matrix:
        return LinearReadout.of_prototypes(prototypes)(to_shared(embeddings))

    classifiers = [partial(classify, to_shared) for to_shared in maps]
    return Fitted(classifiers, [cosines(prototypes)], _message_bytes({"sums": prototypes}))


def _message_bytes(arrays: Arrays) -> int:
    """Return the size of a Flower message with these arrays as float32."""
    record = protocol.to_record({name: a.astype(np.float32) for name, a in arrays.items()})
    return record.count_bytes()
