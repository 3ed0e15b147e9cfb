"""A site's copy of a run folder: all that it takes to predict, and no other site's figures."""

from pathlib import Path

from fedsight.artifacts import layout
from fedsight.artifacts.formats import RunResult
from fedsight.artifacts.reading import anchor_files, read_quotient_card

_FOR_EVERYONE = {
    *("fedsight_version", "method", "classes", "sites", "holdout", "calibrated"),
    *("accuracy", "accuracy_interval", "balanced_accuracy", "kept_round", "averaged_rounds"),
}


def site_copy(folder: Path, result: RunResult, site: str) -> dict[str, bytes]:
    """Return the files by their relative paths."""
    own = result.per_site[site]
    paths = [folder / name for name in (layout.SETTINGS, layout.MODEL_CARD, layout.MODEL)]
    paths += folder.glob(layout.ENCODER)
    rewritten = {
        layout.RESULT: RunResult(
            **result.model_dump(include=_FOR_EVERYONE),
            copy_for=site,
            bytes_per_site=own.largest_upload_bytes,
            per_site={site: own},
        ).model_dump_json(indent=2)
    }
    if result.method == "fedq":
        card = read_quotient_card(folder)
        paths += anchor_files(folder, card)
        card.encoders.sort(key=lambda name: name != own.encoder)  # `predict` takes the first.
        rewritten[layout.MODEL_CARD] = card.model_dump_json(indent=2)
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return files | {name: f"{text}\n".encode() for name, text in rewritten.items()}
