"""Telling a site's administrator what a run is, and waiting for their decision on it."""

import hashlib
import logging
import secrets
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from flwr.app import Context

from fedsight.client_app.partner.limits import is_on_the_server, models_of, sends_sums, trains
from fedsight.config import Settings
from fedsight.config.defaults import REFIT_ROUNDS, TRIAL_ROUNDS, model_to_tune
from fedsight.config.protocol import NOT_APPROVED_IN_TIME
from fedsight.config.registry import METHODS
from fedsight.config.site_file import FILE_NAME, PartnerFile, read_partner_file
from fedsight.core.errors import InputError, RefusalError, listed
from fedsight.core.terminal import printable
from fedsight.deployment import kits
from fedsight.deployment.kits import KitFile
from fedsight.evaluation.subgroups import FEWEST_TO_NAME

_SECONDS_BETWEEN_LOOKS = 0.5
_TUNED = {
    "auto": "a linear head",
    "head": "a linear head",
    "lora": "adapters and a head",
    "full": "the whole model",
}
_SUMMARIES = {
    "none": "its number of images in each class, and how alike the classes are",
    "prototype": "its number of images in each class, and each class's likeness to public images",
    "moments": "its number of images in each class, and the sums and covariance of their likeness "
    "to public images",
    "transport": "its number of images in each class, and the sums and covariance of its features",
}

logger = logging.getLogger(__name__)


class ApprovalPendingError(Exception):
    """The administrator has only just been asked. The server is told so, and asks again."""


class ApprovalTimeoutError(Exception):
    """The administrator did not decide within the message's time limit."""


class Approval(KitFile):
    """The latest run that asked for approval.

    The site makes up `code`, so that a decision cannot fall on a run that came after the one shown.
    A damaged file approves nothing.
    """

    FILE_NAME = "approval.toml"
    KIT = "the kit of a site that sets approve-runs"

    run: str
    run_id: str
    run_hash: str
    description: tuple[str, ...]
    code: str
    decision: Literal["waiting", "approved", "declined"] = "waiting"

    def question(self, home: Path) -> str:
        """Return what the administrator is asked."""
        command = f"{_command(home)} {self.code}"
        return "\n".join(
            [
                f"Run {self.run} waits for your approval.",
                *(f"  {line}" for line in self.description),
                f"To take part, run: {command}",
                f"To refuse, run: {command} --decline",
            ]
        )


def require_approval(
    home: Path, run: str, description: tuple[str, ...], context: Context, deadline: float
) -> None:
    """Return once the administrator has approved this run, with its config and description."""
    asked = repr((context.run_id, sorted(context.run_config.items()), description))
    run_hash = hashlib.sha256(asked.encode()).hexdigest()
    while (approval := Approval.find(home)) and approval.run_hash == run_hash:
        if approval.decision == "approved":
            return
        if approval.decision == "declined":
            raise RefusalError(
                "its administrator has declined this run. Ask them why. To go on without the "
                "site, have them stop `fedsight join`, and submit the run with --quorum."
            )
        if time.time() >= deadline:
            raise ApprovalTimeoutError(NOT_APPROVED_IN_TIME)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    code = secrets.token_hex(3)
    approval = Approval(
        run=run, run_id=str(context.run_id), run_hash=run_hash, description=description, code=code
    )
    approval.write(home)
    logger.info("%s", approval.question(home))
    raise ApprovalPendingError


def decide(home: Path, code: str | None, decline: bool) -> str:
    """Record the decision on the run with this code, or only show the run. Return what to say."""
    file, approval = read_partner_file(home / FILE_NAME), Approval.find(home)
    if not file.approve_runs:
        raise InputError(
            f"This site takes part in runs without asking. To be asked, add approve-runs = true "
            f"to {home / FILE_NAME}."
        )
    if approval and kits.end_marker(home, approval.run_id).exists():
        approval = None
    if code is None and not decline:
        is_waiting = approval and approval.decision == "waiting"
        return approval.question(home) if approval and is_waiting else "No run waits for approval."
    if approval is None or code != approval.code:
        problem = (
            f'No running run has the code "{code}"' if code else "--decline needs the run's code"
        )
        raise InputError(f"{problem}. To see the run that waits: {_command(home)}")
    decision = "declined" if decline else "approved"
    try:
        approval.model_copy(update={"decision": decision}).write(home)
    except OSError as error:
        raise InputError(
            f"Cannot write to {home}: {error.strerror}. Run this as the user who owns the kit."
        ) from None
    return f"Run {approval.run} is {decision}."


def _command(home: Path) -> str:
    return f"fedsight approve {shlex.quote(str(home))}"


def describe_run(file: PartnerFile, settings: Settings) -> str:
    """Return a sentence with the run's method and model, and this site's part."""
    names = models_of(settings)
    model = listed("a model of the operator's" if is_on_the_server(n) else n for n in names)
    if settings.tune == "auto" and (tuned := model_to_tune(settings.model)) != settings.model:
        model += f", and {tuned} if the run tries tuning"
    if choice := file.choice:
        model = f"this site's {choice.encoder or choice.factory}"
    method = METHODS[settings.method].title_with(settings.resolved())
    role = "trains" if trains(file, settings.holdout) else "only tests"
    return printable(f"Method: {settings.method} ({method}). Model: {model}. This site {role}.")


def what_is_sent(file: PartnerFile, settings: Settings) -> Iterator[str]:
    """Yield the most that the site sends in a run, as lines for its administrator."""
    yield "This site would send no image and no file name, but:"
    yield "- its name, its version of fedsight, its kind of device and its encoder's name;"
    is_training = trains(file, settings.holdout)
    if settings.epsilon is not None and is_training:
        yield f"- sums for each class, noised for ε = {settings.epsilon:g}, δ = {settings.delta:g}."
        return
    small = f" (none with fewer than {settings.min_class_images} images)"
    classes = f"its classes{small * (settings.min_class_images > 1)}"
    yield f"- {classes}, its numbers of images, and one hash of all its images;"
    if is_training:
        yield "- if it has images of 16 bits, the rough range of their values;"
    if is_training and settings.one_shot:
        yield f"- {_SUMMARIES[settings.readout]};"
    elif is_training:
        if not (settings.closed_form and settings.secure_aggregation):
            rounds = f"{settings.rounds} round{'s' * (settings.rounds > 1)}"
            yield f"- the weights of {_TUNED[settings.tune]}, trained on its images, in {rounds};"
        if settings.tune == "auto":
            model = "that model" if is_on_the_server(settings.model) else settings.model
            yield (
                f"- the weights of {printable(model_to_tune(model))}, trained on its images, in up "
                f"to two trials of {TRIAL_ROUNDS} rounds, and in {REFIT_ROUNDS} more if the run "
                "chooses to tune;"
            )
        if sends_sums(file):
            yield "- its count and sum of features for each class, and a covariance of low rank;"
            yield "- its images' colours, taken together, in six rounded numbers;"
    yield "- losses and counts of right and wrong answers, for the models that the server sends."
    if settings.subgroups:
        least = settings.min_class_images
        yield (
            f"- for its columns {printable(', '.join(settings.subgroups))}: each value that "
            f"{max(least, FEWEST_TO_NAME)} patients or more share, or three round numbers near the "
            f"quartiles, and those counts for each subgroup with {least} or more test patients."
        )
    if not is_training:
        yield "Its counts by class are not masked, and cover even its small classes of the run."
        return
    yield settings.what_the_server_sees()
    if settings.secure_aggregation and settings.select_by == "balanced-accuracy":
        yield "Its validation counts by class are not masked, since they choose the round."
