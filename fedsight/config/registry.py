"""The choices of `--method` and `--base`. CONTRIBUTING.md shows how to add one.

Code is named here as module:name and not imported, so that reading the settings loads neither
torch nor Flower.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_BASES, _SERVER, _SITE = "fedsight.training.bases", "fedsight.server_app", "fedsight.client_app"

_TRAINING_HANDLERS = {
    "train": f"{_SITE}.ga:on_train",
    "evaluate": f"{_SITE}.scoring:on_evaluate",
    "query.sums": f"{_SITE}.ga:on_sums",
    "evaluate.forecast": f"{_SITE}.review:on_forecast",
    "evaluate.review": f"{_SITE}.review:on_review",
}


@dataclass(frozen=True)
class Method:
    """A way to run a federation. With the defaults, it trains in rounds under the base alone.

    Attributes
    ----------
    title
        What a report calls it. Settings in braces, such as {base}, are filled in.
    strategy
        A function (base, recipe) that wraps the base in another Flower strategy.
    uses_ga
        The strategy is GA, so the sites measure their gaps and GA's settings apply.
    server
        A function (site_source, settings, writer) that conducts the run and returns its result.
    handlers
        For each type of message, the function (site, request) that answers it at a site.
    one_shot
        Each site keeps its own frozen encoder and sends one summary. There are no rounds and no
        validation split, and FedQ's settings apply in place of those of training.
    """

    title: str
    strategy: str | None = None
    uses_ga: bool = False
    server: str = f"{_SERVER}.ga:run_ga"
    handlers: Mapping[str, str] = field(default_factory=_TRAINING_HANDLERS.copy)
    one_shot: bool = False

    def title_with(self, settings: Mapping[str, Any]) -> str:
        """Return the title for a run's settings. In a single round, GA moves no weight."""
        is_idle = self.uses_ga and settings.get("rounds") == 1
        title = "Equal weights over {base}" if is_idle else self.title
        return title.format_map(defaultdict(str, settings))


METHODS = {
    "ga": Method(
        "Generalization Adjustment over {base}", f"{_SERVER}.rounds:with_ga", uses_ga=True
    ),
    "plain": Method("Plain {base}"),
    "fedq": Method(
        "FedQ, read-out {readout}",
        server=f"{_SERVER}.fedq:run_fedq",
        handlers={"train": f"{_SITE}.fedq:on_train", "evaluate": f"{_SITE}.fedq:on_evaluate"},
        one_shot=True,
    ),
}


def method_named(name: object) -> Method:
    """Return a stored run's method. One that is not registered here keeps at least its name."""
    return METHODS.get(str(name)) or Method("{method}")


@dataclass(frozen=True)
class Base:
    """A way to train and aggregate: a `LocalRule` for the sites, and an `Averaging` for the server.

    Attributes
    ----------
    rule, aggregation
        The site's class and the server's, as module:name.
    needs
        Why a frozen encoder will not do, if it will not.
    needs_feature_map
        The encoder must be convolutional.
    smallest_batch
        With fewer images in a batch, the rule would do nothing.
    harmonises
        The model begins with HarmoFL's stage, which prediction needs too.
    shares_class_counts
        The site tells the server how many images it has of each class.
    needs_one_class
        It goes by an image's class, so it cannot serve several findings.
    needs_sgd
        The server reads gradients from how far a site's model moved, so LoRA cannot use Adam.
    closed_form
        There is no SGD: the head follows from sums of a frozen encoder's features.
    refits_head
        Each site takes a fixed number of AdamW's steps in a round. The last round is kept, and its
        head is fitted again in closed form.
    """

    rule: str = f"{_BASES}.fedavg:LocalRule"
    aggregation: str = f"{_BASES}.fedavg:Averaging"
    needs: str = ""
    needs_feature_map: bool = False
    smallest_batch: int = 1
    harmonises: bool = False
    shares_class_counts: bool = False
    needs_one_class: bool = False
    needs_sgd: bool = False
    closed_form: bool = False
    refits_head: bool = False

    @property
    def needs_single_updates(self) -> bool:
        """Whether the server needs more than a weighted sum, as a base of its own may."""
        return self.aggregation != Base.aggregation


_CHANGES_IMAGES = "changes the images as it trains, and a frozen encoder sees each only once"

BASES = {
    "fedavg": Base(),
    "fedprox": Base(f"{_BASES}.fedprox:Proximal"),
    "fednova": Base(aggregation=f"{_BASES}.fednova:FedNova", needs_sgd=True),
    "fedcsa": Base(
        aggregation=f"{_BASES}.fedcsa:FedCsa", shares_class_counts=True, needs_one_class=True
    ),
    "fedsam": Base(f"{_BASES}.fedsam:SharpnessAware"),
    "scaffold": Base(f"{_BASES}.scaffold:Corrected", f"{_BASES}.scaffold:Scaffold", needs_sgd=True),
    "harmofl": Base(f"{_BASES}.harmofl:Harmonising", needs=_CHANGES_IMAGES, harmonises=True),
    "amplitude-mix": Base(
        f"{_BASES}.amplitude_mix:AmplitudeMix", needs=_CHANGES_IMAGES, smallest_batch=2
    ),
    "rsc": Base(
        f"{_BASES}.rsc:SelfChallenging",
        needs="mutes parts of the encoder's last feature map, which frozen features do not have",
        needs_feature_map=True,
        needs_one_class=True,
        smallest_batch=3,
    ),
    "discriminant": Base(closed_form=True),
    "refit": Base(needs=_CHANGES_IMAGES, refits_head=True),
}
