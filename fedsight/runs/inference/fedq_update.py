"""Adding sites to a finished FedQ run, or removing some, from the summaries that it keeps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from fedsight.algorithms.fedq.server import federate
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.names import spelled_as
from fedsight.core.wording import counted, quoted
from fedsight.models.spec import EncoderSpec
from fedsight.report.page import write_report_or_warn
from fedsight.runs.cautions import with_cautions
from fedsight.runs.fedq_folder import (
    anchor_files,
    finding_cautions,
    require_known_sites,
    run_figures,
    site_figures,
    store_model,
)
from fedsight.runs.finished import Run
from fedsight.runs.formats import Caution, RunResult, SiteResult
from fedsight.runs.inference.fedq_heads import make_heads
from fedsight.runs.ownership import refuse_inputs_in
from fedsight.runs.reading import (
    read_own_heads,
    read_quotient_card,
    read_result,
    where_private,
)
from fedsight.runs.resuming import read_settings
from fedsight.runs.summaries import SiteSummary, read_private_summaries, read_summary
from fedsight.runs.writing import claim

_ADAPT = "A site gets one for this model from “fedsight adapt”."


def update(
    folder: Path,
    add: Sequence[Path],
    remove: Sequence[str],
    keep: Sequence[str],
    out: Path,
    overwrite: bool,
) -> RunResult:
    """Write the run that a federation with other sites would have made. No site scores it."""
    card, earlier = read_quotient_card(folder), read_result(folder)
    settings = read_settings(folder)
    refuse_inputs_in(out, [folder, *add])
    kept = read_private_summaries(folder)
    if kept.keys() != set(earlier.sites):
        raise InputError(
            f"{folder} lacks the sites' summaries, which are in the private folder of the server's "
            f"own copy. {where_private(folder)}"
        )
    added = [read_summary(path) for path in add]
    remove = [spelled_as(name, kept) for name in remove]
    summaries = _change_sites(kept, added, remove)

    keep = [spelled_as(name, summaries) for name in keep]
    require_known_sites(keep, summaries, "keep")
    kept_before = {spelled_as(name, kept) for name in settings.keep_sites or ()}
    keep = sorted({*keep, *kept_before.difference(remove)})
    settings = settings.model_copy(update={"resume": False, "keep_sites": tuple(keep) or None})

    model, findings = federate(
        {name: s.contribution for name, s in summaries.items()}, card.readout, keep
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
    changes = list(_changes_of_membership(earlier, result, remove))
    own_heads = read_own_heads(folder)
    if own_heads and (remove or set(earlier.sites_in_model) - set(result.sites_in_model)):
        own_heads = {}  # They hold what was learnt from a site that is gone.
        changes.append(f"The sites' own models are dropped, since a site has gone. {_ADAPT}")
    elif own_heads:
        changes.append(f"The sites' own models are from before this update. {_ADAPT}")
    cautions = [Caution(kind="membership", text=text) for text in changes]
    cautions += finding_cautions(findings, card.classes)
    result = with_cautions(Run(result, settings.resolved()), cautions)
    anchors = anchor_files(folder, card, "An update")
    names = [*(summary.encoder for summary in summaries.values()), *settings.encoders]
    in_use = {summary.encoder for summary in summaries.values()}
    choices = (EncoderChoice(encoder=name) for name in names if name != OWN_MODEL)
    used = (choice for choice in choices if choice.label in in_use)
    specs = (EncoderSpec(choice, card.image_size, card.whole_image, card.scales) for choice in used)
    heads = make_heads(model, anchors, specs, card.scales)
    with claim(out, overwrite) as writer:
        writer.begin(settings)
        # The earlier calibrations and thresholds were fitted to another model.
        store_model(writer, settings, card.classes, anchors, summaries.values(), model, heads)
        if own_heads:
            writer.record_own_heads(own_heads)
        writer.finish(result, write_report_or_warn)
    return result


def _changes_of_membership(
    before: RunResult, after: RunResult, removed: Collection[str]
) -> Iterator[str]:
    """Report each site that entered or left the model, whether or not that was asked for."""
    stayed = [name for name in before.sites if name not in removed]
    was_in, is_in = set(before.sites_in_model), set(after.sites_in_model)
    if removed:  # The new run keeps nothing of them, not even their names.
        yield f"Removed as asked: {counted(len(set(removed)), 'site')}."
    for text, sites in (
        ("Added", [name for name in after.sites_in_model if name not in stayed]),
        ("Not added, but left out", [n for n in after.sites if n not in {*stayed, *is_in}]),
        ("Left out before, and now in the model", [n for n in stayed if n in is_in - was_in]),
        ("In the model before, and now left out", [n for n in stayed if n in was_in - is_in]),
    ):
        if sites:
            yield f"{text}: {listed(map(quoted, sites), most=len(sites))}."


def _change_sites(
    kept: Mapping[str, SiteSummary], added: Sequence[SiteSummary], removed: Sequence[str]
) -> dict[str, SiteSummary]:
    require_known_sites(removed, kept, "remove")
    summaries = {name: summary for name, summary in kept.items() if name not in removed}
    run_ids = {(s.contribution.classes_id, s.contribution.anchors_id) for s in kept.values()}
    for summary in added:
        if (summary.contribution.classes_id, summary.contribution.anchors_id) not in run_ids:
            raise InputError(
                f'The summary of "{summary.site}" was made for other classes or anchors. '
                "Make it again with `fedsight summarise` and this run folder."
            )
        if summaries.setdefault(spelled_as(summary.site, summaries), summary) is not summary:
            raise InputError(
                f'There is a site "{summary.site}" already. To replace it, also --remove it.'
            )
    if not summaries:
        raise InputError("No site would be left. Remove fewer, or delete the run folder.")
    return summaries
