"""Representation self-challenging (Huang et al., 2020)."""

from typing import cast

import torch
from torch import Tensor

from fedsight.models.encoder import Encoder, FeatureMapView, pool_frames
from fedsight.training.bases.fedavg import LocalRule
from fedsight.training.loop import LocalRound


class SelfChallenging(LocalRule):
    """Mute what the model relies on most, so that it must learn the rest."""

    needs_whole_batch = True

    def __init__(self, local_round: LocalRound) -> None:
        super().__init__(local_round)
        self._view = FeatureMapView(cast(Encoder, self.network.get_submodule("encoder")))
        self._head = self.network.get_submodule("head")

    def logits(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Challenge the third of the frames whose confidence would drop most."""
        maps, count = self._view.maps(inputs.flatten(end_dim=-4)), len(labels)
        labels = labels.repeat_interleave(len(maps) // count, dim=0)
        probe = maps.detach().requires_grad_()
        before = self._head(self._view.features(probe, steady=True))
        (gradient,) = torch.autograd.grad(_of_true_class(before, labels).sum(), probe)
        with torch.no_grad():
            muted = most_relied_on(probe, gradient, by_position=bool(torch.rand(()) < 0.5))
            after = self._head(self._view.features(probe * ~muted, steady=True))
            drop = _of_true_class(before.softmax(dim=1) - after.softmax(dim=1), labels)
            challenged = _top_third(drop).view(-1, 1, 1, 1)
        features = self._view.features(maps * ~(muted & challenged)).unflatten(0, (count, -1))
        logits: Tensor = self._head(pool_frames(features))
        return logits


def most_relied_on(maps: Tensor, gradient: Tensor, by_position: bool) -> Tensor:
    """Mark a third of the positions, or of the channels, of (n, c, h, w) feature maps."""
    by_channel = gradient.mean(dim=(2, 3), keepdim=True)
    if not by_position:
        return _top_third(by_channel.flatten(1)).view_as(by_channel)
    # Average pooling gives every position one gradient, so positions are told apart by their
    # activations along it.
    reliance = (maps * by_channel).sum(dim=1, keepdim=True)
    return _top_third(reliance.flatten(1)).view_as(reliance)


def _top_third(scores: Tensor) -> Tensor:
    top = scores.topk(round(scores.shape[-1] / 3)).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, top, True)


def _of_true_class(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.gather(1, labels[:, None])[:, 0]
