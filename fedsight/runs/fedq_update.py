"""Adding sites to a finished FedQ run, or removing some, from the summaries that it keeps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from fedsight.algorithms.fedq.server import federate
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.names import spelled_as
from fedsight.core.wording import counted, quoted
from fedsight.evaluation.rule import Rule
from fedsight.runs import migrations
from fedsight.runs.fedq import (
    anchor_files,
    finding_cautions,
    private_files,
    require_known_sites,
    run_figures,
    saved_model,
    site_figures,
)
from fedsight.runs.formats import Caution, RunResult, SiteResult
from fedsight.runs.ownership import refuse_inputs_in
from fedsight.runs.reading import (
    read_own_heads,
    read_quotient_info,
    read_result,
    where_private,
)
from fedsight.runs.resuming import read_settings
from fedsight.runs.summaries import SiteSummary, read_private_summaries, read_summary
from fedsight.runs.writing import RunContents, claim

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
    info, earlier = read_quotient_info(folder), read_result(folder)
    if not (add or remove or keep or migrations.shares_its_anchors(folder)):
        raise InputError("Nothing would change. Give --add, --remove or --keep-sites.")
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

    sums, findings = federate(
        {name: s.contribution for name, s in summaries.items()}, info.readout, keep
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
        classes=info.classes,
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
    result.cautions = [Caution(kind="membership", text=text) for text in changes]
    result.cautions += finding_cautions(findings, info.classes)

    anchors = anchor_files(folder, info, "An update")
    in_use = [summary.encoder for summary in summaries.values()]
    choices = (EncoderChoice(encoder=n) for n in (*in_use, *settings.encoders) if n != OWN_MODEL)
    folders = [name for name in settings.encoders if Path(name).is_absolute()]
    # The earlier calibrations and thresholds were fitted to another model.
    info = info.with_rule("", Rule()).model_copy(update={"encoders": [*in_use, *folders]})
    model = saved_model(info, sums, anchors, (c for c in choices if c.label in in_use))
    private = private_files(anchors, sums, summaries.values())
    with claim(out, overwrite) as writer:
        writer.begin(settings)
        return writer.finish(RunContents(result, model, own_heads=own_heads, private=private))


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
