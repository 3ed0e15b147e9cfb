"""A site's copy of a run folder: all that it takes to predict, and no other site's figures."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from fedsight.config.site_file import OWN_MODEL
from fedsight.runs import layout, migrations
from fedsight.runs.cautions import cautions_for_a_site
from fedsight.runs.fedq import anchor_files
from fedsight.runs.formats import ModelInfo, QuotientInfo, RunResult, to_json
from fedsight.runs.reading import find_private, read_quotient_info, read_settings_file

_FOR_EVERYONE = {
    *("fedsight_version", "method", "classes", "holdout", "calibrated", "secure_aggregation"),
    *("accuracy", "accuracy_interval", "balanced_accuracy", "kept_round", "averaged_rounds"),
    *("validation_accuracy", "adapted_accuracy", "adapted_accuracy_interval"),
    *("baseline", "class_shares", "macro_auroc", "findings", "subgroups"),
    *("date", "group_accuracy", "group_accuracy_interval", "operating_point"),
}


def site_copy(folder: Path, result: RunResult, site: str) -> dict[str, bytes]:
    """Return the files by their relative paths."""
    own = result.per_site[site]
    paths = [folder / name for name in (layout.MODEL_INFO, layout.MODEL)]
    paths += [path for name in migrations.FORMER_MODEL_FILES for path in folder.glob(name)]
    files = {path.name: path.read_bytes() for path in paths}
    # The evidence for the choice of a recipe has every site's score.
    files[layout.SETTINGS] = to_json(read_settings_file(folder).model_copy(update={"choice": None}))
    if result.one_shot:  # The site has had these during the run, and keeps them private.
        anchors = anchor_files(folder, read_quotient_info(folder), "A site's copy")
        files |= {f"{layout.ANCHORS}/{path.name}": path.read_bytes() for path in anchors}
        if sums := find_private(folder, layout.SUMS):
            files[layout.SUMS] = sums.read_bytes()
    reduced = RunResult(
        **result.model_dump(include=_FOR_EVERYONE),
        sites=result.sites_in_model,
        copy_for=site,
        bytes_per_site=own.largest_upload_bytes,
        per_site={site: own},
    )
    if forecast := result.forecast:
        by_site = {name: share for name, share in forecast.by_site.items() if name == site}
        reduced.forecast = forecast.model_copy(update={"by_site": by_site})
    reduced.cautions = cautions_for_a_site(result, reduced)
    files[layout.RESULT] = to_json(reduced)
    return files if own.encoder == OWN_MODEL else with_encoder(files, own.encoder)


def with_encoder(files: Mapping[str, bytes], encoder: str) -> dict[str, bytes]:
    """Return a copy that predicts with the encoder as the site has it, by name or in a folder."""
    info: ModelInfo = TypeAdapter(ModelInfo).validate_json(files[layout.MODEL_INFO])
    if isinstance(info, QuotientInfo):
        info.encoders = list(dict.fromkeys([encoder, *info.encoders]))
    else:
        info.encoder = encoder
    return {**files, layout.MODEL_INFO: to_json(info)}
