"""Where a run stands, in the words that the operator and the sites both read."""

from contextlib import suppress
from pathlib import Path

from flwr.app import Message, MessageType

from fedsight.config import Settings, protocol
from fedsight.deployment import kits
from fedsight.deployment.kits import KitFile

NOT_APPROVED_IN_TIME = "its administrator did not approve the run within --round-timeout."

_STEPS = {
    MessageType.QUERY: "the first check",
    protocol.PREPARE_RUN: "the check of images and encoder",
    protocol.ASK_SUMS: "the sums of features",
    protocol.ADD_MASKED: "secure aggregation",
    MessageType.EVALUATE: "the test",
    protocol.ASK_REVIEW: "the figures for the report",
    protocol.DELIVER_MODEL: "the delivery of the model",
}


class RunStatus(KitFile):
    """What the running run waits for. It writes this for `fedsight status`."""

    FILE_NAME = f"{kits.FLOWER_SCRATCH}/run.toml"
    KIT = "the kit of a running server"

    folder: str
    step: str
    to_connect: tuple[str, ...] = ()
    to_approve: tuple[str, ...] = ()
    to_answer: tuple[str, ...] = ()

    def write(self, kit: Path) -> None:
        """Replace the file. The run matters more, so a failure is ignored."""
        with suppress(OSError, ValueError):
            kits.write_file(kit / self.FILE_NAME, self.to_bytes())


def step_of(message: Message, settings: Settings) -> str:
    """Return the part of a run that a message belongs to, such as "round 3 of 5"."""
    kind = message.metadata.message_type
    if kind != MessageType.TRAIN:
        is_threshold = protocol.RULE in message.content and settings.positive is not None
        return "the threshold" if is_threshold else _STEPS.get(kind, kind)
    if settings.one_shot:
        return "the summary"
    asked = protocol.TrainRequest.unpack(message.content.config_records.get(protocol.CONFIG, {}))
    if asked.head_only:
        return f"head round {asked.server_round}"
    return f"round {asked.server_round} of {settings.rounds}"
