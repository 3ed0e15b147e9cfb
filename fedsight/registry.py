"""The federated methods that GA can wrap in a run.

A base is one file in bases/ and one line here. It pairs what a site does, a `LocalRule`, with
what the server does, an `Averaging`. Classes are named and not imported, so that reading
the settings loads neither torch nor Flower.
"""

from dataclasses import dataclass

_BASES = "fedsight.bases"


@dataclass(frozen=True)
class Base:
    """One method.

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
    closed_form
        There is no SGD: the head follows from sums of a frozen encoder's features.
    """

    rule: str = f"{_BASES}.fedavg:LocalRule"
    aggregation: str = f"{_BASES}.fedavg:Averaging"
    needs: str = ""
    needs_feature_map: bool = False
    smallest_batch: int = 1
    harmonises: bool = False
    shares_class_counts: bool = False
    closed_form: bool = False


_CHANGES_IMAGES = "changes the images as it trains, and a frozen encoder sees each only once"

BASES = {
    "fedavg": Base(),
    "fedprox": Base(f"{_BASES}.fedprox:Proximal"),
    "fednova": Base(aggregation=f"{_BASES}.fednova:FedNova"),
    "fedcsa": Base(aggregation=f"{_BASES}.fedcsa:FedCsa", shares_class_counts=True),
    "fedsam": Base(f"{_BASES}.fedsam:SharpnessAware"),
    "scaffold": Base(f"{_BASES}.scaffold:Corrected", f"{_BASES}.scaffold:Scaffold"),
    "harmofl": Base(f"{_BASES}.harmofl:Harmonising", needs=_CHANGES_IMAGES, harmonises=True),
    "amplitude-mix": Base(
        f"{_BASES}.amplitude_mix:AmplitudeMix", needs=_CHANGES_IMAGES, smallest_batch=2
    ),
    "rsc": Base(
        f"{_BASES}.rsc:SelfChallenging",
        needs="mutes parts of the encoder's last feature map, which frozen features do not have",
        needs_feature_map=True,
        smallest_batch=3,
    ),
    "discriminant": Base(aggregation=f"{_BASES}.discriminant:Discriminant", closed_form=True),
}
