"""Faults for a site that has this folder on its PYTHONPATH. It wraps Flower, not fedsight.

The file ROUND.fault in the folder $FAULTS names what befalls the site in that round, once.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path


def hang(answer, taken):
    """Stand still in the middle of training, until the test deletes the file."""
    import torch

    def stuck(layer, *arguments):
        while taken.exists():
            time.sleep(0.1)
        return layer(*arguments)

    for name in ("conv2d", "linear"):  # On cached features, only the head is at work.
        setattr(torch.nn.functional, name, partial(stuck, getattr(torch.nn.functional, name)))
    return answer()


def run_out_of_memory(answer, _):
    import torch

    torch.nn.functional.conv2d = lambda *_, **__: torch.empty(2**55)
    return answer()


def be_killed(*_):
    """What the kernel does when memory runs out."""
    os.kill(os.getpid(), signal.SIGKILL)


def talk_nonsense(answer, _):
    import numpy as np
    from flwr.app import Array

    reply = answer()
    reply.content["arrays"]["head.bias"] = Array(np.full(7, np.nan, np.float32))
    return reply


def install(folder):
    from flwr.clientapp import ClientApp

    call = ClientApp.__call__

    def faulty_call(app, message, context):
        def answer():
            return call(app, message, context)

        if message.metadata.message_type == "train":
            planned = folder / f"{message.content['config'].get('server-round')}.fault"
            if planned.exists():
                taken = planned.rename(planned.with_suffix(".taken"))
                return globals()[taken.read_text()](answer, taken)
        return answer()

    ClientApp.__call__ = faulty_call


if "FAULTS" in os.environ and sys.orig_argv[1:3] == ["-m", "fedsight.client_app.partner.worker"]:
    install(Path(os.environ["FAULTS"]))
