"""A partner site's part in a run: describing itself, preparing, and then training and scoring."""

import logging
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from flwr.app import MessageType, RecordDict

from fedsight.client_app import masking
from fedsight.client_app.handlers import handle, introduction_of
from fedsight.client_app.partner import earlier_sums, storage
from fedsight.client_app.partner.limits import (
    PrivateSummary,
    choose_encoder,
    models_of,
    require_role,
    require_the_runs_readout,
    sends_sums,
)
from fedsight.client_app.partner.storage import OwnFindings
from fedsight.client_app.partner.subgroups import on_subgroups
from fedsight.client_app.site import Site
from fedsight.config import Settings, protocol
from fedsight.config.protocol import Profile, Readiness, SiteAssignment
from fedsight.config.site_file import FILE_NAME, PartnerFile
from fedsight.core.arrays import Arrays
from fedsight.core.errors import RefusalError
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.checking import count_test_copies, data_warnings, require_readable
from fedsight.datasets.federation import Federation, SiteData
from fedsight.datasets.own_images import (
    classes_to_name,
    list_own_images,
    read_own_images,
    split_own_images,
)
from fedsight.evaluation.site_scores import SiteScores, record_name
from fedsight.models.device import choose_device
from fedsight.runs.cautions import about_the_data
from fedsight.runs.data import draws_of, scales_of, source_of, split_options, subgroups_of
from fedsight.runs.fedq import EncoderHead
from fedsight.runs.split_list import TestLogits, list_images
from fedsight.runs.writing import own_heads_to_bytes

logger = logging.getLogger(__name__)


def work(
    file: PartnerFile,
    home: Path,
    kind: str,
    request: RecordDict,
    settings: Settings,
    state: RecordDict,
) -> RecordDict:
    """Return the records of the reply."""
    if kind == MessageType.QUERY:
        return RecordDict({protocol.CONFIG: _profile(file, settings).pack()})

    assignment = SiteAssignment.unpack(request[protocol.ASSIGNMENT])
    require_role(file, settings.holdout, assignment)
    if kind == protocol.ADD_MASKED:  # This needs neither the images nor the encoder.
        reply = masking.on_sum(request, state, file.secure_aggregation or None)
        earlier_sums.require_the_same_sum(home, request, state)
        return reply
    if settings.one_shot and kind == MessageType.TRAIN:
        asked = protocol.SummaryRequest.unpack(request[protocol.CONFIG])
        require_the_runs_readout(settings.readout, asked)
    is_preparing = kind == protocol.PREPARE_RUN
    if is_preparing and assignment.files_id:
        files = protocol.unpack_files(request.array_records[protocol.FILES])
        storage.store_received(home, assignment.files_id, files)
    source = source_of(settings)
    if assignment.trains and not _keeps_test(settings, assignment):  # It needs no such columns.
        source = replace(source, subgroups=())
    catalogue = read_own_images(file, assignment.classes, source, settings.disclosure)
    data_id = draws_of(settings).identify(catalogue)
    # Other images would be split in another way, and mix validation images into training.
    if assignment.data_id not in (None, data_id):
        raise RefusalError(
            "it has other images, classes or splits than when the run began. "
            "Restore them there, or start a new run."
        )
    site, withheld = _build_site(file, home, settings, assignment, catalogue)
    site = site.under(protocol.RecipeInUse.of(request))
    catalogue = replace(catalogue, notes=(*catalogue.notes, *filter(None, [withheld])))
    # Only full tuning replaces all the encoder's weights in each round.
    if is_preparing or settings.tune != "full":
        _require_the_runs_encoder(site, assignment)

    private = None
    if settings.epsilon is not None and assignment.trains:
        encoder_id = site.encoder(frozen=True).fingerprint
        inputs = (data_id, assignment.classes, assignment.files_id, encoder_id, *assignment.scales)
        private = PrivateSummary.of(home, settings.epsilon, settings.delta, *inputs)
        private.require_within_budget(file)
    if is_preparing:
        readiness = _prepare(site, settings, catalogue, data_id, is_private=private is not None)
        return RecordDict({protocol.CONFIG: readiness.pack()})
    if private and kind == MessageType.TRAIN:
        summary = private.load_or_create(
            lambda: protocol.unpack_contribution(handle(site, kind, request))
        )
        return protocol.pack_contribution(summary)
    reply = handle(site, kind, request, state)
    if settings.secure_aggregation:
        earlier_sums.note_origin(site, assignment.fingerprint, request, state)
    if protocol.SUBGROUPS in request:
        return on_subgroups(site, subgroups_of(settings, catalogue), request, reply, state)
    if kind == protocol.ASK_REVIEW:
        model = protocol.from_record(request.array_records[protocol.ARRAYS])
        _keep_own_findings(home, site, catalogue, model, reply)
    elif kind == MessageType.EVALUATE:
        _keep_split_list(home, site, catalogue, request, reply)
        if site.anchors:
            _keep_fedq_heads(home, site, catalogue, request, reply)
    return protocol.without_own(reply)


def _keep_split_list(
    home: Path, site: Site, catalogue: Catalogue, request: RecordDict, reply: RecordDict
) -> None:
    """Keep the split with each model's test logits, as the site cannot tell which will be kept."""
    images = list_images([site.data], site.task.classes, catalogue.group_names)
    for name in request.keys() & {protocol.ARRAYS, protocol.LAST, protocol.OTHER}:
        test = None
        if site.data.test and (record := reply.array_records.get(record_name(name))):
            test = TestLogits(
                list(map(str, site.data.test.paths)),
                protocol.read_test_logits(reply, name),
                SiteScores.from_arrays(protocol.from_record(record)).classifier,
                site.data.encoder.label,
            )
        model = protocol.from_record(request.array_records[name])
        split = storage.OwnSplit(images, [test] if test else [], site.encoder_spec)
        storage.store_split(home, model, split, masking.own_figures(site, request, reply))


def _keep_fedq_heads(
    home: Path, site: Site, catalogue: Catalogue, request: RecordDict, reply: RecordDict
) -> None:
    model = protocol.from_record(request.array_records[protocol.ARRAYS])
    anchors = site.in_float32().embed(site.anchors, "anchors")
    head = EncoderHead.of(model, anchors, site.encoder(frozen=True).fingerprint)
    storage.store_shared_head(home, model, head.tensors())
    if protocol.OWN_HEAD in reply:  # FedQ has no review.
        _keep_own_findings(home, site, catalogue, model, reply)


def _keep_own_findings(
    home: Path, site: Site, catalogue: Catalogue, key: Arrays, reply: RecordDict
) -> None:
    """Keep the site's own head and its warnings for its copy of the run."""
    head = reply.array_records.get(protocol.OWN_HEAD)
    findings = OwnFindings(
        head=own_heads_to_bytes({site.data.name: protocol.from_record(head)}) if head else None,
        cautions=about_the_data(data_warnings(_as_federation(site, catalogue))),
    )
    findings.store(home, key)


def _profile(file: PartnerFile, settings: Settings) -> Profile:
    listing, disclosure = list_own_images(file, settings.frames), settings.disclosure
    classes = classes_to_name(source_of(settings).relabel(listing), disclosure)
    changed = set(map(identity, settings.changed_classes))
    return Profile(
        version=version("fedsight"),
        device=choose_device(settings.device).type,
        evaluation_only=file.evaluation_only,
        has_findings=listing.has_findings,
        classes=classes if settings.epsilon is None else None,
        changed_classes=[n for n in classes_to_name(listing, disclosure) if identity(n) in changed],
    )


def _keeps_test(settings: Settings, assignment: SiteAssignment) -> bool:
    # A private site sends no score, and one image more would change which others are set aside.
    return assignment.keeps_test and settings.epsilon is None


def _build_site(
    file: PartnerFile,
    home: Path,
    settings: Settings,
    assignment: SiteAssignment,
    catalogue: Catalogue,
) -> tuple[Site, str | None]:
    """Return the site, and the note for its administrator on the classes that it withholds."""
    # The run's own setting names a folder on the server.
    earlier = assignment.split_from
    own = settings.model_copy(update={"split_from": earlier and storage.copy_of_run(home, earlier)})
    share, withheld = split_own_images(
        catalogue,
        file.name,
        split_options(own),
        assignment.trains,
        _keeps_test(settings, assignment),
    )
    if assignment.trains and not share.train:
        raise RefusalError(
            "it has no training images that it may use, as it withholds any class with fewer "
            f"than {settings.min_class_images}. Hold it out, or add images there."
        )
    received = storage.received_files(home, assignment.files_id) if assignment.files_id else ()
    encoder = choose_encoder(file, models_of(settings), assignment.encoder_index)
    if received and not settings.one_shot:
        encoder, received = encoder.model_copy(update={"weights": received[0]}), ()
    data = SiteData(**vars(share), encoder=encoder)
    site = Site.of(settings, catalogue.classes, data, received, assignment.scales, sends_sums(file))
    return site, withheld


def _require_the_runs_encoder(site: Site, assignment: SiteAssignment) -> None:
    if assignment.fingerprint not in (site.encoder(frozen=True).fingerprint, None):
        raise RefusalError(
            "its encoder is not the server's: the weights or the "
            f"preprocessing differ. Copy the server's there, and set encoder to that folder in "
            f"its {FILE_NAME}. If the server has a model file, copy its other lines too."
        )


def _as_federation(site: Site, catalogue: Catalogue) -> Federation:
    return Federation(
        site.task.classes, (site.data,), (), site.anchors, catalogue.skipped, catalogue.notes
    )


def _prepare(
    site: Site, settings: Settings, catalogue: Catalogue, data_id: str, is_private: bool
) -> Readiness:
    """Open every image now, so that none fails after the last round."""
    federation = _as_federation(site, catalogue)
    for line in catalogue.columns:
        logger.info("%s", line)
    for warning in data_warnings(federation):
        logger.warning("Warning: %s", warning)
    require_readable(federation, settings.frames)
    introduction = introduction_of(site).model_dump()
    if is_private:
        return Readiness(**introduction)
    proposals = site.data.test and subgroups_of(settings, catalogue).proposals([site.data])
    return Readiness(
        **introduction,
        subgroups=proposals or None,
        data_id=data_id,
        skipped_images=len(catalogue.skipped),
        test_copies=count_test_copies(federation),
        scale=next(map(list, scales_of(federation.sources, settings) or ()), None),
    )
