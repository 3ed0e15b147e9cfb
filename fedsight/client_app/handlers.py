"""Which handler answers which message, at a simulated site and at a partner alike."""

import pkgutil

from flwr.app import MessageType, RecordDict

from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.core.errors import InputError
from fedsight.models.cpu_kernels import can_pack
from fedsight.models.device import arithmetic, name_of_arithmetic


def handle(
    site: Site, message_type: str, request: RecordDict, state: RecordDict | None = None
) -> RecordDict:
    """Return the site's signed answer to a message, under the run's method.

    Only secure aggregation needs the node's `state`.
    """
    if protocol.RULE in request and site.task.has_thresholds:
        site = site.in_float32()  # A threshold is set on the very scores of the stored model.
    if message_type == MessageType.QUERY:
        reply = RecordDict({protocol.CONFIG: introduction_of(site).pack()})
    elif site.masks:
        reply = _answer_under_masks(site, message_type, request, state)
    else:
        reply = _answer(site, message_type, request)
    return protocol.signed(reply, site.data.name)


def _answer(site: Site, message_type: str, request: RecordDict) -> RecordDict:
    reply: RecordDict = pkgutil.resolve_name(site.method.handlers[message_type])(site, request)
    return reply


def _answer_under_masks(
    site: Site, message_type: str, request: RecordDict, state: RecordDict | None
) -> RecordDict:
    """Answer as in an open run, and then keep back whatever is to be added up."""
    from fedsight.client_app import masking  # It needs a current Flower.

    if state is None:
        raise InputError("A sweep looks at each site's model. Leave --secure-aggregation out.")
    if message_type == protocol.ADD_MASKED:
        return masking.on_sum(request, state)
    return masking.withhold(site, request, _answer(site, message_type, request), state)


def introduction_of(site: Site) -> protocol.Introduction:
    """Return what a site says of itself before round 1."""
    data, precision = site.data, site.encoder_spec.precision
    packs = not data.encoder.factory and can_pack(site.device, arithmetic(precision, site.device))
    introduction = protocol.Introduction(
        device=site.device.type,
        precision=name_of_arithmetic(precision, site.device),
        kernels="packed" if packs else "plain",
        encoder=data.encoder.label,
        trains=bool(data.train),
        sends_sums=site.sends_sums,
        has_findings=site.task.has_findings or None,
    )
    if not site.is_noised:
        splits = {"train": data.train, "validation": data.validation, "test": data.test}
        counts = {f"{name}_images": len(images) for name, images in splits.items()}
        introduction = introduction.model_copy(update=counts)
    return introduction
