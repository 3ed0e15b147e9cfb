"""Enforcing the limits in a site's own file. A run can tighten a limit, but never loosen it."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedsight.algorithms.fedq.privacy import gaussian_delta, gaussian_sigma
from fedsight.algorithms.fedq.summary import Contribution
from fedsight.config import Settings
from fedsight.config.groups import MODEL_FILE_SUFFIX
from fedsight.config.protocol import RecipeInUse, SiteAssignment, SummaryRequest
from fedsight.config.site_file import FILE_NAME, EncoderChoice, PartnerFile
from fedsight.core.errors import InputError, RefusalError
from fedsight.core.names import identity, spelled_as
from fedsight.deployment.kits import write_file
from fedsight.runs.summaries import SUFFIX, SiteSummary, read_summary

PRIVATE_SUMMARIES = "private-summaries"

# Beyond this, a run's noise is too weak to hide a small class.
_LARGEST_HIDING_EPSILON = 10
_ROUNDING, _DELTA_ROUNDING = 1e-9, 1e-6
# Not a path, an address, or one of timm's spellings for either, such as local-dir:FOLDER.
_PUBLISHED_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def settings_within(
    file: PartnerFile, run_config: Mapping[str, Any], recipe: RecipeInUse | None = None
) -> Settings:
    """Return the settings by which the site works, or refuse the run."""
    models = {key: _without_paths(run_config.get(key, ""), key) for key in ("model", "encoders")}
    asked = Settings.parse({**run_config, **models, "data": file.data}).at_sites(real=True)
    if recipe:
        asked = asked.as_candidate(recipe.candidate, recipe.is_trial)
    is_training = trains(file, asked.holdout)
    _require_listed(f"--method {asked.method}", asked.method, "methods", file.methods)
    for title in asked.subgroups or ():
        if (allowed := file.subgroup_columns) is not None:
            _require_listed(
                f"--subgroups {title}", spelled_as(title, allowed), "subgroup-columns", allowed
            )
    if is_training:
        _require_masks(file, asked)
    if asked.one_shot:
        _require_listed(f"--readout {asked.readout}", asked.readout, "readouts", file.readouts)
    elif file.epsilon is not None:
        raise RefusalError(
            f"its {FILE_NAME} sets epsilon, and only FedQ adds noise. "
            "Use --method fedq --readout prototype."
        )
    elif asked.closed_form and not sends_sums(file) and is_training:
        raise RefusalError(
            f"its {FILE_NAME} leaves transport out of readouts, and --base discriminant sends the "
            "same kind of sums. Use --base fedavg, or ask the site to add transport to readouts."
        )

    private = [party for party in (asked, file) if party.epsilon is not None]
    settings = asked.model_copy(
        update={
            "device": file.device,
            "min_class_images": _least_class_size(
                file, asked.min_class_images, asked.epsilon if is_training else None
            ),
            "epsilon": min((party.epsilon or 0 for party in private), default=None),
            "delta": min((party.delta for party in private), default=asked.delta),
            # These are paths on the server.
            **{name: None for name, value in asked if isinstance(value, Path) and name != "data"},
        }
    )
    if not is_training:  # It sends no summary.
        return settings
    try:
        settings.disclosure.check(settings.readout)
    except InputError as error:
        raise RefusalError(f"the run does not fit the limits in its {FILE_NAME}: {error}") from None
    return settings


def _require_masks(file: PartnerFile, asked: Settings) -> None:
    least_sites = file.secure_aggregation
    if least_sites is False or (least_sites is None and asked.one_shot):
        return
    if not asked.secure_aggregation:
        flag = asked.obstacle_to_masks or "--no-secure-aggregation"
        raise RefusalError(
            f"it sends no update or summary without masks, which {flag} rules out. Leave that "
            f"out, or ask the site to set secure-aggregation = false in its {FILE_NAME}."
        )
    if asked.quorum and least_sites and asked.quorum < least_sites:
        raise RefusalError(
            f"its {FILE_NAME} sets secure-aggregation to {least_sites} sites, and --quorum would "
            f"go on with {asked.quorum}. Raise --quorum to {least_sites}, or leave it out."
        )


def _least_class_size(file: PartnerFile, asked: int, epsilon: float | None) -> int:
    """Return the stricter limit. Withholding would break the guarantee of noise, so that has 1."""
    if file.epsilon is not None:
        return 1
    if epsilon is None:
        return max(asked, file.min_class_images)
    is_demanded = "min_class_images" in file.model_fields_set
    if file.min_class_images > 1 and (is_demanded or epsilon > _LARGEST_HIDING_EPSILON):
        lower = "" if is_demanded else f"Lower it to {_LARGEST_HIDING_EPSILON}, or leave it out. "
        raise RefusalError(
            f"it withholds small classes, which would break the guarantee of --epsilon. {lower}"
            f"The site can also set min-class-images = 1 in its {FILE_NAME}."
        )
    return 1


def _without_paths(value: object, key: str) -> str:
    """Move a model's path to where no file can be, before the settings look for it here."""
    names = [n.strip() for n in str(value).split(",")] if key == "encoders" else [str(value)]
    return ",".join(
        f"{os.devnull}/{Path(name).name}" if is_on_the_server(name) else name for name in names
    )


def is_on_the_server(model: str) -> bool:
    """Tell whether a run names its model by a folder or a file."""
    return model.startswith((".", "~", "/")) or model.endswith(MODEL_FILE_SUFFIX)


def sends_sums(file: PartnerFile) -> bool:
    """Tell whether the class sums and the covariance of the site's features may leave it."""
    return "transport" in file.readouts


def require_role(file: PartnerFile, holdout: str | None, assignment: SiteAssignment) -> None:
    """Refuse a part in the run that the site's file rules out, or that it was not checked for."""
    if assignment.trains and _is_held_out(file, holdout):
        raise RefusalError("it is asked to train in a run that holds it out. Start a new run.")
    if assignment.trains and file.evaluation_only:
        raise RefusalError(
            f"its {FILE_NAME} now says evaluation-only. Undo that, or start a new run."
        )
    if not assignment.trains and file.epsilon is not None:
        raise RefusalError(
            f"its {FILE_NAME} sets epsilon, so it sends no scores. Hold out another site."
        )


def require_the_runs_readout(readout: str, request: SummaryRequest) -> None:
    """Refuse a summary other than the one that the limits were checked for."""
    if request.readout != readout:
        raise RefusalError(
            f"it is asked for a summary for --readout {request.readout}, in a run of "
            f"--readout {readout}. Start a new run."
        )


def models_of(settings: Settings) -> Sequence[str]:
    """Return the models that a run names, which its sites take in turn."""
    return settings.encoders if settings.one_shot else (settings.model,)


def choose_encoder(file: PartnerFile, names: Sequence[str], index: int) -> EncoderChoice:
    """Return the site's own encoder or else the run's, if that is published and allowed."""
    if file.choice:
        return file.choice
    name = names[index % len(names)]
    if name.endswith(MODEL_FILE_SUFFIX):
        raise RefusalError(
            f"the run's model is described in the server's file {Path(name).name}, and a site "
            f"builds only what it names itself. Add that file's lines to its {FILE_NAME}."
        )
    if Path(name).is_absolute():
        raise RefusalError(
            f"the run's model is the server's folder {Path(name).name}, and a site opens only "
            "those that it names itself. Copy the folder there, and set encoder to the copy in "
            f"its {FILE_NAME}."
        )
    if not _PUBLISHED_NAME.fullmatch(name):
        raise RefusalError(
            f'"{name}" is not the name of a published model. Name one as timm/NAME, '
            "torchvision/NAME or a Hugging Face id."
        )
    _require_listed(f"the model {name}", name, "models", file.models)
    return EncoderChoice(encoder=name)


def trains(file: PartnerFile, holdout: str | None) -> bool:
    """Tell whether the site's images are for training in this run, and not only for its test."""
    return not file.evaluation_only and not _is_held_out(file, holdout)


def _is_held_out(file: PartnerFile, holdout: str | None) -> bool:
    return identity(file.name) == identity(holdout or "")


def _require_listed(flag: str, value: str, key: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise RefusalError(
            f"its {FILE_NAME} does not allow {flag}, only: {', '.join(allowed) or 'nothing'}. "
            f"Change the run, or ask the site to add it to {key}."
        )


@dataclass(frozen=True)
class PrivateSummary:
    """The site's copy of a differentially private summary, which may not exist yet.

    Its file is named EPSILON_HASH, so the names in the folder add up to the ε spent. The noise
    that each file records gives the δ.
    """

    path: Path
    epsilon: float
    delta: float

    @classmethod
    def of(cls, home: Path, epsilon: float, delta: float, *inputs: object) -> Self:
        """Locate the summary of these inputs, which are all that decides it but the noise."""
        digest = hashlib.sha256(repr((delta, *inputs)).encode()).hexdigest()[:32]
        return cls(home / PRIVATE_SUMMARIES / f"{epsilon!r}_{digest}{SUFFIX}", epsilon, delta)

    def require_within_budget(self, file: PartnerFile) -> None:
        """Refuse a new summary that would overspend. One that was sent before costs nothing."""
        if file.epsilon is None or self.path.exists():
            return
        budget, earlier = file.budget, list(self.path.parent.glob(f"[0-9]*_*{SUFFIX}"))
        spent = sum(float(path.name.partition("_")[0]) for path in earlier)
        if spent + self.epsilon > budget + _ROUNDING:
            hint = (
                f"Set --epsilon to {budget - spent:g} or less, or ask"
                if spent < budget - _ROUNDING
                else "Ask"
            )
            raise RefusalError(
                f"it has spent ε = {spent:g} of its budget of {budget:g}, and this run needs "
                f"{self.epsilon:g}. {hint} the site to raise its epsilon-budget."
            )
        sigmas = [read_summary(path).contribution.noise_scale for path in earlier]
        delta = gaussian_delta(budget, [*sigmas, gaussian_sigma(self.epsilon, self.delta)])
        if delta > file.delta * (1 + _DELTA_ROUNDING):
            raise RefusalError(
                f"with this run, all its summaries together would have δ = {delta:.2g} at its "
                f"budget of ε = {budget:g}, and it allows δ = {file.delta:g}. Ask the site to "
                "raise its epsilon-budget or its delta."
            )

    def load_or_create(self, summarise: Callable[[], Contribution]) -> Contribution:
        """Return the summary that was sent before, since new noise on the same sums would leak."""
        if not self.path.exists():
            write_file(self.path, SiteSummary("", "", summarise()).to_bytes())
        return read_summary(self.path).contribution
