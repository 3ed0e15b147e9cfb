"""FedQ at a site, and what its model is good for. Importing this loads neither torch nor Ray."""

from collections.abc import Sequence

import numpy as np
from flwr.app import Message
from numpy.typing import ArrayLike

from fedsight.algorithms.fedq.analysis import (
    cluster_classes,
    compare_encoders,
    nearest_classes,
    transfer_labels,
)
from fedsight.algorithms.fedq.options import DEFAULT_DELTA, DEFAULT_MIN_CLASS_IMAGES, Disclosure
from fedsight.algorithms.fedq.readout import QuotientClassifier
from fedsight.algorithms.fedq.summary import contribute
from fedsight.config import protocol

__all__ = [
    "QuotientClassifier",
    "cluster_classes",
    "compare_encoders",
    "nearest_classes",
    "summary_reply",
    "transfer_labels",
]


def summary_reply(
    message: Message,
    embeddings: ArrayLike,
    labels: ArrayLike,
    anchor_embeddings: ArrayLike | None = None,
    *,
    classes: Sequence[str],
    anchors_id: str = "",
    site: str | None = None,
    epsilon: float | None = None,
    delta: float = DEFAULT_DELTA,
    min_class_images: int = DEFAULT_MIN_CLASS_IMAGES,
) -> Message:
    """Answer the train message of `QuotientOneShot`.

    Parameters
    ----------
    message
        The message, which names the read-out and the rank.
    embeddings, labels : (n, d) and (n,)
        The site's images under its frozen encoder, and their positions in `classes`.
    anchor_embeddings : (m, d)
        The shared anchors under the same encoder. The read-out `none` needs none.
    classes
        The federation's class list.
    anchors_id
        Any text that identifies the anchors and their order, such as a hash of their files. The
        server refuses a site whose text, or class list, differs from the others'.
    site
        The site's name. Without one, its node id stands for it.
    epsilon, delta
        Send only class sums, with noise that makes them (ε, δ)-differentially private.
    min_class_images
        Withhold the classes that have fewer images. With `epsilon`, the noise hides them instead.
    """
    request = protocol.SummaryRequest.unpack(message.content[protocol.CONFIG])
    contribution = contribute(
        np.asarray(embeddings),
        np.asarray(labels),
        None if anchor_embeddings is None else np.asarray(anchor_embeddings),
        classes=[str(name) for name in classes],
        anchors_id=anchors_id,
        rank=request.rank,
        readout=request.readout,
        disclosure=Disclosure(epsilon, delta, min_class_images),
    )
    content = protocol.pack_contribution(contribution)
    return Message(content if site is None else protocol.signed(content, site), reply_to=message)
