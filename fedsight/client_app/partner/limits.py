"""The run's settings as a site's own file allows them. A run can tighten a limit, and no more."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsight.config import Settings
from fedsight.errors import InputError, RefusalError
from fedsight.protocol import SiteAssignment
from fedsight.site_file import FILE_NAME, EncoderChoice, PartnerFile


def settings_within(file: PartnerFile, run_config: Mapping[str, Any]) -> Settings:
    """Return the settings by which the site works, or refuse the run."""
    asked = Settings.parse({**run_config, "data": file.data})
    _require_listed(f"--method {asked.method}", asked.method, "methods", file.methods)
    if asked.method == "fedq":
        _require_listed(f"--readout {asked.readout}", asked.readout, "readouts", file.readouts)
    elif file.epsilon is not None:
        raise RefusalError(
            f"its {FILE_NAME} sets epsilon, and only FedQ adds noise. "
            "Use --method fedq --readout prototype."
        )
    elif asked.closed_form and not sends_sums(file) and _trains(file, asked):
        raise RefusalError(
            f"its {FILE_NAME} leaves transport out of readouts, and --base discriminant sends the "
            "same kind of sums. Use --base fedavg, or ask the site to add transport to readouts."
        )

    private = [party for party in (asked, file) if party.epsilon is not None]
    settings = asked.model_copy(
        update={
            "device": file.device,
            "min_class_images": max(asked.min_class_images, file.min_class_images),
            "epsilon": min((party.epsilon or 0 for party in private), default=None),
            "delta": min((party.delta for party in private), default=asked.delta),
            # These are paths on the server.
            **dict.fromkeys(("anchors", "weights", "out")),
        }
    )
    if not _trains(file, asked):  # It sends no summary.
        return settings
    try:
        settings.disclosure.check(settings.readout)
    except InputError as error:
        raise RefusalError(f"the run does not fit the limits in its {FILE_NAME}: {error}") from None
    return settings


def sends_sums(file: PartnerFile) -> bool:
    """Tell whether the class sums and the covariance of the site's features may leave it."""
    return "transport" in file.readouts


def require_role(file: PartnerFile, assignment: SiteAssignment) -> None:
    """Refuse a part in the run that the site's file rules out."""
    if assignment.trains and file.evaluation_only:
        raise RefusalError(
            f"its {FILE_NAME} now says evaluation-only. Undo that, or start a new run."
        )
    if not assignment.trains and file.epsilon is not None:
        raise RefusalError(
            f"its {FILE_NAME} sets epsilon, so it sends no scores. Hold out another site."
        )


def choose_encoder(file: PartnerFile, settings: Settings, turn: int) -> EncoderChoice:
    """Return the site's own encoder or else the run's, unless that would open a folder here."""
    if file.choice:
        return file.choice
    names = settings.encoders if settings.method == "fedq" else (settings.model,)
    name = names[turn % len(names)]
    if Path(name).is_absolute():
        raise RefusalError(
            f"the run's model is the folder {name}, and a site opens only those that it names "
            f"itself. Copy the folder there, and set encoder to the copy in its {FILE_NAME}."
        )
    return EncoderChoice(encoder=name)


def _trains(file: PartnerFile, settings: Settings) -> bool:
    return not file.evaluation_only and file.name != settings.holdout


def _require_listed(flag: str, value: str, key: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise RefusalError(
            f"its {FILE_NAME} does not allow {flag}, only: {', '.join(allowed) or 'nothing'}. "
            f"Change the run, or ask the site to add it to {key}."
        )
