"""The model card: a page of plain text that goes wherever the model goes.

It may reach people who have no other file of the run, so it names no image, patient or path.
"""

import textwrap
from collections.abc import Iterator
from pathlib import PurePosixPath

from fedsight.core.errors import listed
from fedsight.evaluation.figures import RATES, Detection, Interval
from fedsight.runs.formats import (
    DATA_CAUTION,
    FORMAT_VERSION,
    ModelInfo,
    QuotientInfo,
    RunResult,
)
from fedsight.runs.sharing import LOCAL

_WIDTH, _MOST_NAMES = 100, 50


def model_card(
    result: RunResult,
    info: ModelInfo,
    encoder: str | None = None,
    fingerprint: str | None = None,
    site: str | None = None,
) -> str:
    """Describe a run's model, or only its part for one encoder or for one site's own head."""
    encoders = info.encoders if isinstance(info, QuotientInfo) else [info.encoder]
    facts = {
        "Classes": listed(info.classes, _MOST_NAMES),
        "Encoder": listed(map(_without_path, [encoder] if encoder else encoders)) or "unnamed",
        "Tuned": _tuned(info),
        "Method": ("equal weights" if result.has_equal_weights else result.method)
        + (", adapted to one site" if result.made_by == "adapt" else ""),
        "Trained at": listed(result.sites_in_model, _MOST_NAMES) or "not recorded",
        "Date": result.date or "not recorded",
        "Made with": f"fedsight {result.fedsight_version}",
        **dict(_own_test(result, site) if site else _test(result, fingerprint)),
        "Threshold": _threshold(result, info, fingerprint),
        "Confidences": _confidences(result, info, fingerprint),
    }
    lines = [f"Model card (format {FORMAT_VERSION})", ""]
    lines += [_wrapped(f"{title}: {text}") for title, text in facts.items()]
    cautions = [_wrapped(f"- {text}") for text in public_cautions(result)]
    return "\n".join([*lines, "", "Cautions:", *(cautions or ["- None."]), ""])


def public_cautions(result: RunResult) -> list[str]:
    """Return the run's cautions. In format 1, those about the data may name patients."""
    cautions = result.cautions or []
    if result.format_version > 1:
        return [caution.text for caution in cautions]
    texts = [caution.text for caution in cautions if caution.kind != DATA_CAUTION]
    if withheld := len(cautions) - len(texts):
        texts.append(f"The run's report has warnings about the data ({withheld}).")
    return texts


def _tuned(info: ModelInfo) -> str:
    if isinstance(info, QuotientInfo) or info.classifier.frozen:
        return "only a head, on the frozen encoder"
    return "LoRA's adapters and a head" if info.classifier.lora_rank else "the whole model"


def _test(result: RunResult, fingerprint: str | None) -> Iterator[tuple[str, str]]:
    if not result.sites:  # Only the model's own two files are at hand.
        yield "Tested on", "not recorded here. The run's report has its figures"
        return
    if result.accuracy is None:
        yield "Tested on", "nothing, so its accuracy is unknown"
        return
    place = "images set aside at the sites that trained it"
    if result.holdout:
        place = f"{result.holdout}, a site that took no part"
    elif result.adaptation:
        place = "the site that it was adapted to, by cross-validation"
    if fingerprint and result.per_encoder:
        alone = result.per_encoder.get(fingerprint)
        yield "Tested on", place if alone else "nothing with this encoder"
        if alone:
            yield (
                "Accuracy",
                _figure(alone.accuracy.value, (alone.accuracy.low, alone.accuracy.high)),
            )
            yield from _rates(alone.operating_point or Detection(), "")
        return
    yield "Tested on", place + (", over all of the run's encoders" if result.one_shot else "")
    yield "Accuracy", _figure(result.accuracy, result.accuracy_interval)
    if baseline := result.baseline:
        yield f"Always answering {baseline.answer}", _figure(baseline.accuracy)
    if result.balanced_accuracy is not None:
        yield "Balanced accuracy", _figure(result.balanced_accuracy)
    if result.group_accuracy is not None:
        yield "Accuracy by group", _figure(result.group_accuracy, result.group_accuracy_interval)
    if point := result.operating_point:
        yield from _rates(point, f" for {point.positive}")
        yield from _rates(point.by_group or Detection(), " by group")


def _own_test(result: RunResult, site: str) -> Iterator[tuple[str, str]]:
    yield "Own model of", f"{site}. The cautions below are those of the shared model"
    own = result.per_site.get(site)
    if own and own.own_accuracy is not None:
        yield "Tested on", f"{own.kept_back_images} images that the site kept back"
        yield "Accuracy", _figure(own.own_accuracy)


def _rates(rates: Detection, suffix: str) -> Iterator[tuple[str, str]]:
    for name, title in RATES.items():
        if (value := getattr(rates, name)) is not None:
            yield title + suffix, _figure(value, getattr(rates, f"{name}_interval"))


def _confidences(result: RunResult, info: ModelInfo, fingerprint: str | None) -> str:
    calibrated, shares = result.calibrated, result.class_shares or {}
    if fingerprint:
        known = info.rule_for(fingerprint).calibration
        calibrated = known is not None
        shares = dict(zip(info.classes, known.shares if known else (), strict=False))
    if not calibrated:
        return "not calibrated, so they are not chances of being right"
    assumed = listed((f"{name} {share:.1%}" for name, share in shares.items()), _MOST_NAMES)
    where = f" for these shares of the classes: {assumed}" if shares else ""
    return f"calibrated{where}. That does not make them right at a new site"


def _threshold(result: RunResult, info: ModelInfo, fingerprint: str | None) -> str:
    if not (point := result.operating_point):
        if own := info.rule_for(fingerprint or "").threshold:
            return f'the answer is "{info.positive}" from a confidence of {own.confidence:.3g}'
        return "none, so the answer is the class with the highest score"
    if fingerprint is None:
        return point.rule(point.threshold) + " Each other encoder has its own." * bool(
            result.per_encoder
        )
    found = info.rule_for(fingerprint).threshold
    return point.rule(found.confidence if found else None)


def _figure(value: float, interval: Interval | None = None) -> str:
    return f"{value:.3f}" + (
        " (95% interval {:.3f} to {:.3f})".format(*interval) if interval else ""
    )


def _without_path(encoder: str) -> str:
    return PurePosixPath(encoder).name if encoder.startswith(("/", LOCAL)) else encoder


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
