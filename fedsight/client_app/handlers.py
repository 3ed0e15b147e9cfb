"""Which handler answers which message, at a simulated site and at a partner alike."""

import pkgutil

from flwr.app import MessageType, RecordDict

from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.config.registry import METHODS
from fedsight.core.errors import InputError
from fedsight.models.cpu_kernels import can_pack
from fedsight.models.device import arithmetic, name_of_arithmetic


def handle(
    site: Site, message_type: str, request: RecordDict, state: RecordDict | None = None
) -> RecordDict:
    """Return the site's signed answer to a message, under the run's method.

    Only secure aggregation needs the node's `state`.
    """
    if protocol.RULE in request:
        site = site.in_float32()
    if message_type == MessageType.QUERY:
        content = RecordDict({protocol.CONFIG: introduction_of(site).pack()})
    elif site.settings.secure_aggregation:
        from fedsight.client_app import masking  # It needs a current Flower.

        if state is None:
            raise InputError("A sweep looks at each site's model. Leave --secure-aggregation out.")
        if message_type == protocol.ADD_MASKED:
            content = masking.on_sum(request, state)
        else:
            content = masking.withhold(request, _answer(site, message_type, request), state)
    else:
        content = _answer(site, message_type, request)
    return protocol.signed(content, site.data.name)


def _answer(site: Site, message_type: str, request: RecordDict) -> RecordDict:
    handler = pkgutil.resolve_name(METHODS[site.settings.method].handlers[message_type])
    reply: RecordDict = handler(site, request)
    return reply


def introduction_of(site: Site) -> protocol.Introduction:
    """Return what a site says of itself before round 1."""
    data, precision = site.data, site.settings.precision
    packs = not data.encoder.factory and can_pack(site.device, arithmetic(precision, site.device))
    introduction = protocol.Introduction(
        device=site.device.type,
        precision=name_of_arithmetic(precision, site.device),
        kernels="packed" if packs else "plain",
        encoder=data.encoder.label,
        trains=bool(data.train),
        sends_sums=site.sends_sums,
    )
    if site.settings.epsilon is None or not data.train:
        splits = {"train": data.train, "validation": data.validation, "test": data.test}
        counts = {f"{name}_images": len(images) for name, images in splits.items()}
        introduction = introduction.model_copy(update=counts)
    return introduction
