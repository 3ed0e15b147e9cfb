"""A site's record of its masked sums, so that the server cannot subtract one total from another.

If the same values went into two totals with other sites, images or weights, the difference would be
a single site's part. The record outlasts a run, since the next one may have the same split.
"""

import hashlib
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict
from pydantic import ValidationError

from fedsight.client_app.site import Site
from fedsight.config import protocol
from fedsight.config.protocol import SumRequest
from fedsight.core.errors import InputError, RefusalError, listed
from fedsight.core.terminal import printable
from fedsight.datasets.images.decoding import content_digest
from fedsight.deployment.kits import write_file
from fedsight.runs.formats import Versioned
from fedsight.runtime.flower_internals import secagg

MASKED_SUMS = "masked-sums"

_ORIGIN, _IMAGES = "origin", "images"
# A smaller change of a weight is lost in the rounding of an update.
_DIGITS = 6


class EarlierSum(Versioned):
    """The sites in a total, each with the `images_id` that it had and its share."""

    sites: dict[str, tuple[str, float]]


def note_origin(
    site: Site, fingerprint: str | None, request: RecordDict, state: RecordDict
) -> None:
    """Note what decides the values that a request makes. Their bits may differ between machines."""
    digest = hashlib.sha256(b"".join(sorted(map(content_digest, site.data.train.paths))))
    images = digest.hexdigest()[:32]
    digest.update(repr(fingerprint).encode())
    asked = protocol.TrainRequest.unpack(request.config_records.get(protocol.CONFIG, {}))
    if not asked.send_sums:  # Those are the same whatever model comes.
        if asked.server_round:
            digest.update(repr((site.seed, asked.server_round)).encode())
        for _, record in sorted(request.array_records.items()):
            for array in record.values():
                digest.update(array.data)
    state[_ORIGIN] = ConfigRecord({_ORIGIN: digest.hexdigest()[:32], _IMAGES: images})


def require_the_same_sum(home: Path, request: RecordDict, state: RecordDict) -> None:
    """Refuse a stage of a sum unless it is new or exactly as before, and record its last stage."""
    asked = SumRequest.unpack(request[protocol.CONFIG])
    counted = secagg.parties_to_unmask(request, asked.present)
    indices = [party - 1 for party in counted or range(1, len(asked.sites) + 1)]
    total = sum(asked.weights[index] for index in indices)
    now = EarlierSum(
        sites={
            asked.sites[i]: (asked.images[i], round(asked.weights[i] / total, _DIGITS))
            for i in indices
        }
    )
    # The terms of the means include the counts by class, which are the same in every encoder.
    origin = state[_ORIGIN][_IMAGES if asked.of == "means" else _ORIGIN]
    path = home / MASKED_SUMS / f"{origin!s}-{asked.of}.json"
    if not path.exists():
        if counted:
            write_file(path, now.model_dump_json().encode())
    elif (earlier := _read(path)).sites != now.sites:
        raise RefusalError(
            f"it has already added these same values to a sum {_difference(earlier, now)}, and "
            "the difference between the two totals would give a site away. Repeat that sum as it "
            "was, or start a new run with another --seed, which draws other training images unless "
            "the data or --split-from fixes them. Its administrator can also allow the sum, by "
            f"deleting {MASKED_SUMS}/ in its kit."
        )


def _read(path: Path) -> EarlierSum:
    try:
        return EarlierSum.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it, or delete it to allow the sum.") from None


def _difference(earlier: EarlierSum, now: EarlierSum) -> str:
    if earlier.sites.keys() != now.sites.keys():
        return f"over other sites ({printable(listed(earlier.sites))})"
    changed = [name for name, site in now.sites.items() if site[0] != earlier.sites[name][0]]
    return f"with other images at {printable(listed(changed))}" if changed else "with other weights"
