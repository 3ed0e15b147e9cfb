"""Giving each site its copy of a finished run."""

import logging
from pathlib import Path

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedsight import briefing, protocol
from fedsight.artifacts.formats import RunResult
from fedsight.artifacts.site_copy import site_copy
from fedsight.config import Settings
from fedsight.errors import RunError, listed
from fedsight.server_app.line import fault_in
from fedsight.server_app.partners.line import PartnerLine

logger = logging.getLogger(__name__)


def deliver(line: PartnerLine, folder: Path, result: RunResult, settings: Settings) -> None:
    """Send the model to the sites that took part. One that is away costs the run nothing."""
    members = line.members()
    sites = [name for name in result.per_site if name in members]
    # The run has only just seen who is away, unless it had finished before.
    nodes = line.wait_for(sites, 0 if line.briefs else settings.site_wait)
    messages = {
        name: Message(
            RecordDict(
                {
                    briefing.FILES: briefing.pack_files(site_copy(folder, result, name)),
                    protocol.CONFIG: ConfigRecord({briefing.RUN_NAME: folder.name}),
                }
            ),
            node,
            f"{MessageType.QUERY}.{briefing.DELIVER}",
        )
        for name, node in nodes.items()
    }
    replies, served = line.exchange(messages, settings.round_timeout), []
    for name in sites:
        who = f'Site "{name}"'
        away = None if name in nodes else RunError(f"{who} is not connected.")
        if fault := away or fault_in(replies.get(name), who, settings.round_timeout):
            mend = "It lacks the model until this command is run again with --resume."
            logger.warning("Warning: %s %s", fault, mend)
        else:
            served.append(name)
    if served:
        logger.info("These sites have the model: %s.", listed(served))
