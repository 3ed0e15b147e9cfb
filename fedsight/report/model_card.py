"""The model card: a page of plain text that goes wherever the model goes."""

import textwrap
from pathlib import PurePosixPath

from fedsight.report.rendering import fill
from fedsight.runs.formats import FORMAT_VERSION, ModelInfo, RunResult
from fedsight.runs.migrations import public_cautions
from fedsight.runs.sharing import LOCAL

_WIDTH = 100


def model_card(
    result: RunResult,
    info: ModelInfo,
    encoder: str | None = None,
    fingerprint: str | None = None,
    site: str | None = None,
) -> str:
    """Describe a run's model, or only its part for one encoder or for one site's own head."""
    encoders = [encoder] if encoder else info.encoders
    rule = info.rule_for(fingerprint or "")
    calibrated, shares = result.calibrated, result.class_shares or {}
    if fingerprint:
        calibrated = rule.is_calibrated
        shares = dict(zip(info.classes, rule.shares or (), strict=False))
    text = fill(
        "model-card.txt.md",
        result,
        format_version=FORMAT_VERSION,
        info=info,
        encoders=map(_without_path, encoders),
        fingerprint=fingerprint,
        site=site,
        threshold=rule.threshold.confidence if rule.threshold else None,
        calibrated=calibrated,
        shares=[f"{name} {share:.1%}" for name, share in shares.items()],
        cautions=public_cautions(result),
    )
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"{wrapper.fill(line)}\n" for line in text.split("\n"))


def _without_path(encoder: str) -> str:
    return PurePosixPath(encoder).name if encoder.startswith(("/", LOCAL)) else encoder
