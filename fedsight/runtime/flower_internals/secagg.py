"""Flower's SecAgg+ as an exact sum of integer vectors, for which it has no public interface.

Flower offers the protocol only as a legacy workflow and its mod. Both run here as they are, with
three things around them:

- The numbers are whole and fit the range, so Flower's clipping and random rounding do nothing.
- A masked vector travels as 32-bit arrays, which Flower sends in chunks, not as one 64-bit value.
- The masks come from ChaCha20. Flower folds each seed into 32 bits for a Mersenne Twister, and a
  curious server could try all of those. Both sides count their masks, and fail if one is missing.
"""

import importlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    Metadata,
    RecordDict,
)
from flwr.common import (
    DEFAULT_TTL,
    Code,
    FitIns,
    FitRes,
    Status,
    bytes_to_ndarray,
    ndarray_to_bytes,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server.workflow import constant
from flwr.server.workflow.secure_aggregation import secaggplus_workflow
from numpy.typing import NDArray

from fedsight.core.errors import RunError

# Sends each party its records, and returns those of the parties that answered.
Exchange = Callable[[Mapping[int, RecordDict]], Mapping[int, RecordDict]]

_T = TypeVar("_T")
_MASKED = "masked"
# Sharing keys among all pairs costs the cube of the parties, so many have only some neighbours.
_MOST_IN_ALL_PAIRS, _NEIGHBOURS = 20, 11
_WEAK_MASKS = (
    f"Flower {version('flwr')} does not use fedsight's masks, and its own are too weak to hide a "
    "site's values. Install a release that fedsight supports: pip install 'flwr==1.42.*'"
)
# The package gives this name to the module's function.
_mod = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
# These two have another home in Flower 1.26.1 than in 1.42.
_make_message = importlib.import_module(Message.__module__).make_message
_fitres_to_recorddict = _mod.compat.fitres_to_recorddict
_seeds: ContextVar[set[bytes]] = ContextVar("seeds")


def _masks(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[NDArray[np.int64]]:
    if modulus != 2**32:
        raise RunError("Secure aggregation works only modulo 2³².")
    _seeds.get(set()).add(seed)
    key = HKDF(hashes.SHA256(), 32, salt=None, info=b"fedsight mask").derive(seed)
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    words = (np.frombuffer(stream.update(bytes(4 * int(np.prod(s)))), "<u4") for s in shapes)
    return [part.astype(np.int64).reshape(shape) for part, shape in zip(words, shapes, strict=True)]


for _names in (vars(_mod), vars(secaggplus_workflow)):
    if "pseudo_rand_gen" not in _names:
        raise RunError(_WEAK_MASKS)
    _names["pseudo_rand_gen"] = _masks


def _drawing(masks: int, step: Callable[[], _T]) -> _T:
    """Take one of Flower's steps, whose result stands only if it drew this many of our masks."""
    token = _seeds.set(seeds := set[bytes]())
    try:
        result = step()
    finally:
        _seeds.reset(token)
    if result and len(seeds) < masks:
        raise RunError(_WEAK_MASKS)
    return result


def bits_for(parties: int) -> int:
    """Return how wide each party's signed numbers may be, so that their sum cannot wrap around."""
    return 32 - parties.bit_length()


def secure_sum(
    parties: Collection[int], threshold: int, exchange: Exchange
) -> tuple[NDArray[np.int64], set[int]] | None:
    """Return the sum of the parties' vectors and whose they are, or None if too few were left."""
    span = 2 ** bits_for(len(parties))
    shares: float = 1.0
    if len(parties) > _MOST_IN_ALL_PAIRS:
        shares, dropouts = _NEIGHBOURS, len(parties) - threshold
        threshold = max(_NEIGHBOURS - dropouts, _NEIGHBOURS // 2 + 1)
    workflow = secaggplus_workflow.SecAggPlusWorkflow(
        shares, threshold, max_weight=1.0, clipping_range=span / 2, quantization_range=span
    )
    state, grid, results = secaggplus_workflow.WorkflowState(), _Grid(exchange), []
    nothing = FitIns(ndarrays_to_parameters([]), {})

    def take_result(_: int, fits: list[tuple[object, FitRes]], __: object) -> tuple[None, None]:
        results.append((parameters_to_ndarrays(fits[0][1].parameters)[0], len(fits)))
        return None, None

    strategy = SimpleNamespace(
        configure_fit=lambda *_: [(SimpleNamespace(node_id=party), nothing) for party in parties],
        aggregate_fit=take_result,
    )
    records: dict[str, Any] = {
        constant.MAIN_CONFIGS_RECORD: ConfigRecord({constant.Key.CURRENT_ROUND: 1}),
        constant.MAIN_PARAMS_RECORD: ArrayRecord(),
    }
    manager = SimpleNamespace(num_available=lambda: len(parties))
    context = SimpleNamespace(state=RecordDict(records), strategy=strategy, client_manager=manager)
    arguments: Any = grid, context, state

    if not (workflow.setup_stage(*arguments) and workflow.share_keys_stage(*arguments)):
        return None
    # Flower would go on to ask for the shares of a party that left before it had given any.
    state.sampled_node_ids = set(state.active_node_ids)
    state.nid_to_neighbours = {
        party: state.nid_to_neighbours[party] & state.active_node_ids
        for party in state.active_node_ids
    }
    if not workflow.collect_masked_vectors_stage(*arguments):
        return None
    counted = set(state.active_node_ids)
    if not _drawing(len(counted), lambda: workflow.unmask_stage(*arguments)):
        return None
    ((mean, count),) = results
    return np.rint(mean * count).astype(np.int64), counted


class _Grid:
    """What the workflow needs of a grid."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def send_and_receive(self, messages: Iterable[Message], timeout: object) -> list[Message]:
        sent = {message.metadata.dst_node_id: message for message in messages}
        stages = {
            party: RecordDict({RECORD_KEY_CONFIGS: message.content[RECORD_KEY_CONFIGS]})
            for party, message in sent.items()
        }
        replies = self._exchange(stages)
        return [Message(_for_flower(reply), reply_to=sent[p]) for p, reply in replies.items()]


def _for_flower(reply: RecordDict) -> RecordDict:
    if _MASKED not in reply:
        return reply
    content = _as_fit_result([])
    masked = (array.numpy().astype(np.int64) for array in reply.array_records[_MASKED].values())
    content[RECORD_KEY_CONFIGS] = ConfigRecord(
        {Key.MASKED_PARAMETERS: list(map(ndarray_to_bytes, masked))}
    )
    return content


def _as_fit_result(arrays: list[NDArray[Any]]) -> RecordDict:
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), num_examples=1, metrics={})
    return cast(RecordDict, _fitres_to_recorddict(result, keep_input=False))


def check_reply(request: RecordDict, reply: RecordDict, length: int) -> None:
    """Raise unless a reply has what its stage needs, such as a masked vector of this length."""
    if (stage := request[RECORD_KEY_CONFIGS][Key.STAGE]) == Stage.COLLECT_MASKED_VECTORS:
        shapes = [array.numpy().shape for array in reply.array_records[_MASKED].values()]
        if shapes != [(1,), (length,)]:
            raise ValueError("its masked vector has another length")
        return
    keys = {
        Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
        Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
        Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
    }
    if set(reply[RECORD_KEY_CONFIGS]) != keys[str(stage)]:
        raise ValueError("it is not that of this stage of secure aggregation")


def move_masked_vector(source: RecordDict, target: RecordDict) -> None:
    """Add one reply's masked vector to another's, so that only one need be kept.

    The workflow only adds them all up, modulo 2³² as here, and stretches the zero that is left.
    """
    if _MASKED not in source:
        return
    moved, kept = (reply.array_records[_MASKED].values() for reply in (source, target))
    target[_MASKED] = _as_masked(
        a.numpy().astype(np.uint32) + b.numpy().astype(np.uint32)
        for a, b in zip(moved, kept, strict=True)
    )
    source[_MASKED] = _as_masked(np.zeros(1) for _ in moved)


def _as_masked(parts: Iterable[NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({str(n): Array(part.astype(np.uint32)) for n, part in enumerate(parts)})


def threshold_in(request: RecordDict) -> int | None:
    """Return the fewest parties whose sum can be unmasked, if this is the first stage.

    Where each has only some neighbours, the last stage tells, and this is the number of them all.
    """
    stage = cast(Mapping[str, int], request[RECORD_KEY_CONFIGS])
    is_in_all_pairs = stage.get(Key.SAMPLE_NUMBER, 0) <= _MOST_IN_ALL_PAIRS
    return stage.get(Key.THRESHOLD) if is_in_all_pairs else stage[Key.SAMPLE_NUMBER]


def parties_to_unmask(request: RecordDict, present: Collection[int]) -> set[int] | None:
    """Return the parties whose vectors are in the sum, if this is the last stage.

    Flower names only a party's neighbours, so where there are more, those `present` count too.
    """
    stage = cast(Mapping[str, list[int]], request[RECORD_KEY_CONFIGS])
    if Key.ACTIVE_NODE_ID_LIST not in stage:
        return None
    # Flower would give both shares of a party that is in both lists, and so unmask that one.
    active = set(stage[Key.ACTIVE_NODE_ID_LIST])
    if len(present) > _NEIGHBOURS:
        active.update(present)
    return set() if active.intersection(stage[Key.DEAD_NODE_ID_LIST]) else active


def answer_stage(
    request: RecordDict, party: int, state: RecordDict, vector: Callable[[], NDArray[Any]]
) -> RecordDict:
    """Return a party's reply. `state` must last to its next stage, and stay with the party."""

    def contribute(message: Message, _: Context) -> Message:
        return Message(_as_fit_result([vector().astype(np.float64)]), reply_to=message)

    stage = RecordDict(
        {RECORD_KEY_CONFIGS: ConfigRecord(dict(request.config_records[RECORD_KEY_CONFIGS]))}
    )
    context = Context(0, party, {}, state, {})
    # Flower lets a simulated site build only replies, unless it is given the whole envelope.
    envelope = Metadata(0, "", 0, party, "", "", time.time(), DEFAULT_TTL, MessageType.TRAIN)
    # The vector gets a mask of its own, and one for each other party.
    others = cast(list[int] | None, stage[RECORD_KEY_CONFIGS].get(Key.SOURCE_LIST))
    reply = _drawing(
        0 if others is None else 1 + len(others),
        lambda: _mod.secaggplus_mod(_make_message(envelope, stage), context, contribute),
    )
    answer = reply.content[RECORD_KEY_CONFIGS]
    if Key.MASKED_PARAMETERS not in answer:
        return RecordDict({RECORD_KEY_CONFIGS: answer})
    return RecordDict({_MASKED: _as_masked(map(bytes_to_ndarray, answer[Key.MASKED_PARAMETERS]))})
