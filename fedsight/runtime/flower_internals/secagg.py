"""Flower's SecAgg+ as an exact sum of integer vectors, for which it has no public interface.

Flower offers the protocol only as a legacy workflow and its mod. Both run here as they are, and
agree on the seeds, share them and recover them. But they get an empty vector, and our masks:

- Whenever Flower adds or subtracts a `_Mask`, that happens to the real vector, in place and modulo
  2³². Flower would round it at random, and hold a dozen 64-bit copies of it.
- The masks come from ChaCha20. Flower folds each seed into 32 bits for a Mersenne Twister, and a
  curious server could try all of those. Both sides count their masks, and fail if one is missing.
"""

import importlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import (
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
    ndarray_to_bytes,
    ndarrays_to_parameters,
)
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server.workflow import constant
from flwr.server.workflow.secure_aggregation import secaggplus_workflow
from numpy.typing import NDArray

from fedsight.config.protocol import MASKED, take_arrays, to_record, views_of
from fedsight.core.errors import RunError

# Sends each party its records, and returns those of the parties that answered. It hands each of
# those to the function as it comes, so that the masked vectors need not wait in memory.
Exchange = Callable[
    [Mapping[int, RecordDict], Callable[[RecordDict], None]], Mapping[int, RecordDict]
]

# So much of a mask is made at a time, which fits a core's cache.
_WORDS_AT_ONCE = 2**15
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


@dataclass
class _Vector:
    """The real vector, and the seeds of the masks that it has been given."""

    words: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    seeds: set[bytes] = field(default_factory=set)

    def require_masks(self, count: int) -> None:
        if len(self.seeds) < count:
            raise RunError(_WEAK_MASKS)


_vector: ContextVar[_Vector] = ContextVar("vector")


@dataclass(frozen=True)
class _Mask:
    """Goes onto the real vector, and leaves Flower's array as it is."""

    seed: bytes
    __array_ufunc__ = None  # So NumPy leaves `array + mask` to the mask.

    def __radd__(self, flowers: NDArray[Any]) -> NDArray[Any]:
        self._apply(np.add)
        return flowers

    def __rsub__(self, flowers: NDArray[Any]) -> NDArray[Any]:
        self._apply(np.subtract)
        return flowers

    def _apply(self, operation: np.ufunc) -> None:
        key = HKDF(hashes.SHA256(), 32, salt=None, info=b"fedsight mask").derive(self.seed)
        stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
        vector, zeros = _vector.get(), bytes(4 * _WORDS_AT_ONCE)
        for start in range(0, len(vector.words), _WORDS_AT_ONCE):
            part = vector.words[start : start + _WORDS_AT_ONCE]
            operation(part, np.frombuffer(stream.update(zeros), "<u4", len(part)), out=part)
        vector.seeds.add(self.seed)


def _masks(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[_Mask]:
    if (modulus, shapes) != (2**32, [(1,)]):  # Flower's one number is the vector's weight.
        raise RunError(_WEAK_MASKS)
    return [_Mask(seed)]


for _names in (vars(_mod), vars(secaggplus_workflow)):
    if "pseudo_rand_gen" not in _names:
        raise RunError(_WEAK_MASKS)
    _names["pseudo_rand_gen"] = _masks


@contextmanager
def _masking(vector: _Vector) -> Iterator[None]:
    token = _vector.set(vector)
    try:
        yield
    finally:
        _vector.reset(token)


def bits_for(parties: int) -> int:
    """Return how wide each party's signed numbers may be, so that their sum cannot wrap around."""
    return 32 - parties.bit_length()


def secure_sum(
    parties: Collection[int], threshold: int, length: int, exchange: Exchange
) -> tuple[NDArray[np.int32], set[int]] | None:
    """Return the sum of the parties' vectors and whose they are, or None if too few were left."""
    shares: float = 1.0
    needed: float = threshold
    if len(parties) > _MOST_IN_ALL_PAIRS:
        shares, dropouts = _NEIGHBOURS, len(parties) - threshold
        # As a fraction, since Flower refuses a whole number that asks for all the shares.
        needed = max(_NEIGHBOURS - dropouts, _NEIGHBOURS // 2 + 1) / _NEIGHBOURS
    workflow = secaggplus_workflow.SecAggPlusWorkflow(shares, needed, max_weight=1.0)
    total = _Vector(np.zeros(length, np.uint32))
    state, grid = secaggplus_workflow.WorkflowState(), _Grid(exchange, total)
    nothing = FitIns(ndarrays_to_parameters([]), {})
    strategy = SimpleNamespace(
        configure_fit=lambda *_: [(SimpleNamespace(node_id=party), nothing) for party in parties],
        aggregate_fit=lambda *_: (None, None),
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
    with _masking(total):
        if not workflow.unmask_stage(*arguments):
            return None
    total.require_masks(len(counted))
    return total.words.view(np.int32), counted


@dataclass(frozen=True)
class _Grid:
    """What the workflow needs of a grid. It adds the masked vectors to the `total`."""

    exchange: Exchange
    total: _Vector

    def send_and_receive(self, messages: Iterable[Message], timeout: object) -> list[Message]:
        sent = {message.metadata.dst_node_id: message for message in messages}
        stages = {
            party: RecordDict({RECORD_KEY_CONFIGS: message.content[RECORD_KEY_CONFIGS]})
            for party, message in sent.items()
        }
        replies = self.exchange(stages, self._take_vector)
        return [Message(reply, reply_to=sent[party]) for party, reply in replies.items()]

    def _take_vector(self, reply: RecordDict) -> None:
        if (masked := reply.array_records.pop(MASKED, None)) is not None:
            self.total.words += take_arrays(masked)[MASKED]
            weight = [ndarray_to_bytes(np.ones(1, np.int64))]
            reply.update(_empty_result())
            reply[RECORD_KEY_CONFIGS] = ConfigRecord({Key.MASKED_PARAMETERS: weight})


def _empty_result() -> RecordDict:
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([]), num_examples=1, metrics={})
    return cast(RecordDict, _fitres_to_recorddict(result, keep_input=False))


def check_reply(request: RecordDict, reply: RecordDict, length: int) -> None:
    """Raise unless a reply has what its stage needs, such as a masked vector of this length."""
    if (stage := request[RECORD_KEY_CONFIGS][Key.STAGE]) == Stage.COLLECT_MASKED_VECTORS:
        masked = views_of(reply.array_records[MASKED])[MASKED]
        if masked.dtype != np.uint32 or masked.shape != (length,):
            raise ValueError("its masked vector has another length")
        return
    keys = {
        Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
        Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
        Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
    }
    if MASKED in reply or set(reply[RECORD_KEY_CONFIGS]) != keys[str(stage)]:
        raise ValueError("it is not that of this stage of secure aggregation")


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
    request: RecordDict, party: int, state: RecordDict, integers: Callable[[], NDArray[np.int32]]
) -> RecordDict:
    """Return a party's reply. `state` must last to its next stage, and stay with the party.

    The `integers` are asked for in one of the stages, and are masked in place.
    """
    vector = _Vector()

    def contribute(message: Message, _: Context) -> Message:
        vector.words = integers().view(np.uint32)
        return Message(_empty_result(), reply_to=message)

    stage = RecordDict(
        {RECORD_KEY_CONFIGS: ConfigRecord(dict(request.config_records[RECORD_KEY_CONFIGS]))}
    )
    context = Context(0, party, {}, state, {})
    # Flower lets a simulated site build only replies, unless it is given the whole envelope.
    envelope = Metadata(0, "", 0, party, "", "", time.time(), DEFAULT_TTL, MessageType.TRAIN)
    others = cast(list[int], stage[RECORD_KEY_CONFIGS].get(Key.SOURCE_LIST, []))
    with _masking(vector):
        reply = _mod.secaggplus_mod(_make_message(envelope, stage), context, contribute)
    answer = reply.content[RECORD_KEY_CONFIGS]
    if Key.MASKED_PARAMETERS not in answer:
        return RecordDict({RECORD_KEY_CONFIGS: answer})
    vector.require_masks(1 + len(others))  # One of its own, and one for each other party.
    return RecordDict({MASKED: to_record({MASKED: vector.words})})
