"""Generalization Adjustment at a site, which only has to report two losses.

The server's part is in strategies/ga_round.py. Importing this loads neither torch nor Ray.
"""

from typing import Any, SupportsFloat, TypeVar

from flwr.app import Message

from fedsight.config import protocol
from fedsight.strategies.legacy_generalization_adjustment import SITE_NAME_METRIC
from fedsight.strategies.replies import metrics_of

__all__ = ["with_losses"]

Reply = TypeVar("Reply", Message, dict[str, Any])


def with_losses(
    reply: Reply, before: SupportsFloat, after: SupportsFloat, *, site: str | None = None
) -> Reply:
    """Add GA's two losses to a train reply, which saves it two evaluate messages a round.

    Parameters
    ----------
    reply
        The train reply or, on the legacy API, the metrics that `fit` returns. It is changed in
        place, and returned.
    before, after
        The loss of the model as it came and as it leaves, on the same images and in eval mode.
        Scalars of NumPy, PyTorch, TensorFlow and JAX will do.
    site
        The site's name. Without one its node id stands for it, which a restart may change.

    Examples
    --------
    >>> with_losses({"accuracy": 0.9}, before=0.7, after=0.4)
    {'accuracy': 0.9, 'loss-before': 0.7, 'loss-after': 0.4}
    """
    losses = {protocol.LOSS_BEFORE: float(before), protocol.LOSS_AFTER: float(after)}
    if isinstance(reply, Message):
        metrics_of(reply).update(losses)
        if site is not None:
            reply.content = protocol.signed(reply.content, site)
    else:
        reply.update(losses)
        if site is not None:
            reply[SITE_NAME_METRIC] = site
    return reply
