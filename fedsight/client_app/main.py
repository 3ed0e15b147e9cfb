"""Passing each message to the site's handler, and its answer or failure back."""

import logging

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsight.client_app.partner import answering
from fedsight.config import protocol
from fedsight.core import progress
from fedsight.core.errors import FedsightError, InputError, first_line
from fedsight.models.memory import memory_guard

app = ClientApp()


@app.query()
@app.query(protocol.PREPARE)
@app.query(protocol.DELIVER)
@app.query(protocol.SUMS)
@app.train()
@app.train(protocol.MASKED)
@app.evaluate()
@app.evaluate(protocol.FORECAST)
@app.evaluate(protocol.REVIEW)
def answer(message: Message, context: Context) -> Message:
    """Reply to any of the server's messages."""
    progress.log_to_flower()
    if answering.SITE_FILE_KEY in context.node_config:
        return answering.answer(message, context)
    return answer_in_simulation(message, context)


def answer_in_simulation(message: Message, context: Context) -> Message:
    """Reply as the simulated site that a node plays, with an error if it fails."""
    try:
        with memory_guard():
            return Message(_simulate(message, context), reply_to=message)
    except FedsightError as error:
        code = protocol.BAD_INPUT if isinstance(error, InputError) else protocol.SITE_FAILED
        return Message(Error(code, str(error)), reply_to=message)
    except BrokenPipeError:
        raise  # In the command's own process, the reader of its output has gone.
    except Exception as error:
        logging.getLogger(progress.FLOWER_LOGGER).exception("A site failed.")
        reason = f"{type(error).__name__}: {first_line(error)}."
        return Message(Error(protocol.SITE_FAILED, reason), reply_to=message)


def _simulate(message: Message, context: Context) -> RecordDict:
    # Flower also loads this app where no message is handled; only a site should wait for torch.
    from fedsight.client_app.handlers import handle
    from fedsight.client_app.site import simulated_site

    if protocol.HEADER in message.content or "partition-id" not in context.node_config:
        raise InputError(
            "this node does not know which site it is. Start a partner site with `fedsight join`, "
            "and a simulation on a connection such as local-sim."
        )
    site = simulated_site(context, protocol.RecipeInUse.of(message.content))
    if site is None:
        return RecordDict()
    return handle(site, message.metadata.message_type, message.content, context.state)
