"""Which handler answers which message, at a simulated site and at a partner alike."""

import pkgutil
from dataclasses import replace

from flwr.app import MessageType, RecordDict

from fedsight import protocol
from fedsight.client_app.site import Site
from fedsight.models.device import name_of_arithmetic
from fedsight.registry import METHODS


def handle(site: Site, message_type: str, request: RecordDict) -> RecordDict:
    """Return the site's signed answer to a message, under the run's method."""
    if protocol.THRESHOLD in request:  # A stored model predicts in fp32, so it is set there too.
        site = replace(site, settings=site.settings.model_copy(update={"precision": "fp32"}))
    if message_type == MessageType.QUERY:
        content = RecordDict({protocol.CONFIG: introduction_of(site).pack()})
    else:
        handler = METHODS[site.settings.method].handlers[message_type]
        content = pkgutil.resolve_name(handler)(site, request)
    return protocol.signed(content, site.data.name)


def introduction_of(site: Site) -> protocol.Introduction:
    """Return what a site says of itself before round 1."""
    data = site.data
    introduction = protocol.Introduction(
        device=site.device.type,
        precision=name_of_arithmetic(site.settings.precision, site.device),
        encoder=data.encoder.label,
        trains=bool(data.train),
        sends_sums=site.sends_sums,
    )
    if site.settings.epsilon is None or not data.train:
        splits = {"train": data.train, "validation": data.validation, "test": data.test}
        counts = {f"{name}_images": len(images) for name, images in splits.items()}
        introduction = introduction.model_copy(update=counts)
    return introduction
