"""Adding sites to a finished FedQ run, or removing some, from the summaries that it keeps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsight.artifacts import layout
from fedsight.artifacts.fedq_folder import run_figures, site_figures, store_model
from fedsight.artifacts.formats import RunResult, SiteResult
from fedsight.artifacts.ownership import refuse_inputs_in
from fedsight.artifacts.reading import (
    anchor_files,
    read_quotient_card,
    read_result,
)
from fedsight.artifacts.resuming import read_settings
from fedsight.artifacts.summaries import SiteSummary, read_private_summaries, read_summary
from fedsight.artifacts.writing import claim
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.quotient.server import Findings, federate
from fedsight.report.cautions import about_the_data, with_cautions
from fedsight.report.page import write_report_or_warn
from fedsight.report.run import Run


def update(
    folder: Path, add: Sequence[Path], remove: Sequence[str], out: Path, overwrite: bool
) -> tuple[RunResult, Findings]:
    """Write the run that a federation with other sites would have made. No site scores it."""
    card, earlier = read_quotient_card(folder), read_result(folder)
    settings = read_settings(folder)
    refuse_inputs_in(out, [folder, *add])
    kept = read_private_summaries(folder)
    if kept.keys() != set(earlier.sites):
        raise InputError(
            f"{folder / layout.PRIVATE} lacks the sites' summaries. Update the server's own copy."
        )
    added = [read_summary(path) for path in add]
    summaries = _change_sites(kept, added, remove)

    model, findings = federate(
        {name: s.contribution for name, s in summaries.items()}, card.readout
    )
    for summary in added:
        if reason := findings.refused.get(summary.site):
            raise InputError(f'The summary of "{summary.site}" is refused: {reason}.')

    per_site = {
        name: SiteResult(
            encoder=summary.encoder,
            largest_upload_bytes=len(summary.to_bytes()),
            **site_figures(findings, name),
        )
        for name, summary in summaries.items()
    }
    result = RunResult(
        method="fedq",
        classes=card.classes,
        sites=list(summaries),
        accuracy=None,
        bytes_per_site=max(site.largest_upload_bytes for site in per_site.values()),
        per_site=per_site,
        **run_figures(findings),
    )
    data_cautions = about_the_data(findings.data_warnings(card.classes), settings)
    result = with_cautions(Run(result, settings.resolved()), data_cautions)
    with claim(out, overwrite) as writer:
        writer.begin(settings.model_copy(update={"resume": False}))
        anchors = anchor_files(folder, card)
        # The earlier temperatures and thresholds were fitted to another model.
        store_model(writer, settings, card.classes, anchors, summaries.values(), model)
        writer.finish(result, write_report_or_warn)
    return result, findings


def _change_sites(
    kept: Mapping[str, SiteSummary], added: Sequence[SiteSummary], removed: Sequence[str]
) -> dict[str, SiteSummary]:
    for name in removed:
        if name not in kept:
            raise InputError(
                f'There is no site "{name}" to remove.{did_you_mean(name, kept)} '
                f"The sites are {listed(kept)}."
            )
    summaries = {name: summary for name, summary in kept.items() if name not in removed}
    run_ids = {(s.contribution.classes_id, s.contribution.anchors_id) for s in kept.values()}
    for summary in added:
        if (summary.contribution.classes_id, summary.contribution.anchors_id) not in run_ids:
            raise InputError(
                f'The summary of "{summary.site}" was made for other classes or anchors. '
                "Make it again with `fedsight summarise` and this run folder."
            )
        if summaries.setdefault(summary.site, summary) is not summary:
            raise InputError(
                f'There is a site "{summary.site}" already. To replace it, also --remove it.'
            )
    if not summaries:
        raise InputError("No site would be left. Remove fewer, or delete the run folder.")
    return summaries
