"""Partner sites: checking before round 1 that they fit together, and delivering the model."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsight.config import Settings, protocol
from fedsight.config.protocol import Profile, Readiness, RecipeInUse, Record, SiteAssignment
from fedsight.core.errors import InputError, RunError, did_you_mean, listed
from fedsight.core.names import identity, spelled_as, usual_spellings
from fedsight.core.tables import format_table
from fedsight.datasets.anchors import choose_anchors, without_tags
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.images.scales import shared
from fedsight.datasets.spellings import kept_apart, look_alikes
from fedsight.evaluation.subgroups import Division
from fedsight.runs import migrations
from fedsight.runs.data import anchor_options, draws_of, source_of
from fedsight.runs.formats import RunResult
from fedsight.runs.migrations import upgrade_registration
from fedsight.runs.reading import read_result, stored_settings_in
from fedsight.runs.site_copy import site_copy
from fedsight.server_app.participants import Participants, SiteRegistrations
from fedsight.server_app.site_grid import FaultPolicy, SiteGrid
from fedsight.server_app.transport import Faults, PartnerTransport

# A short --round-timeout must leave time to start PyTorch, and then to download a model and open
# every image, which no round does.
_STAGES = {
    MessageType.QUERY: ("the first check", 120),
    protocol.PREPARE_RUN: ("the check of images and encoder", 1800),
}

_Answer = TypeVar("_Answer", bound=Record)
# Each site's part in the run and its answer, which a checkpoint keeps for a resumed run.
_Registered = tuple[dict[str, SiteAssignment], dict[str, Readiness]]

logger = logging.getLogger(__name__)


class Partners:
    """The `SiteSource` of a run at the sites of a server kit, which `settings.data` names."""

    # Each site compares its own images with the hash in its assignment.
    data_id = "at the partner sites"

    def __init__(self, grid: Grid, settings: Settings) -> None:
        self._transport = PartnerTransport(grid, settings.data, settings.out, settings.rounds)
        self._policy = FaultPolicy(
            settings.quorum, settings.round_timeout, settings.site_wait, strict=True
        )
        self._settings = settings
        self._holdout = settings.holdout
        self._weights = (settings.weights,) if settings.weights else ()
        self._absent: list[str] = []

    def gather(self, earlier: SiteRegistrations) -> Participants:
        """Check the sites. A resumed run keeps a place for those that are away."""
        anchors = self._anchors()
        files = anchors or self._weights
        assignments, sites = self._check_again(earlier, files) if earlier else self._register(files)
        self._transport.assignments = assignments
        self._require_enough(sites)
        site_grid = SiteGrid(self._transport, sites, self._policy)
        site_grid.missed = {name: ["the whole run"] for name in self._absent if name not in sites}
        logger.info("%d training images.", sum(site.train_images or 0 for site in sites.values()))
        logger.info("%s", self._settings.what_the_server_sees(len(site_grid.training_sites)))
        common = next(iter(assignments.values()))
        proposals = [site.subgroups for site in sites.values() if site.subgroups]
        return Participants(
            site_grid,
            tuple(common.classes),
            anchors,
            holdout=" and ".join(name for name, site in sites.items() if not site.trains) or None,
            skipped_images=sum(site.skipped_images for site in sites.values()),
            test_copies=sum(site.test_copies for site in sites.values()),
            registrations=_registrations(assignments, sites),
            scales=common.scales if self._settings.scale_by == "source" else None,
            subgroups={
                title: Division.agreed([own[title] for own in proposals if title in own])
                for title in self._settings.subgroups or ()
            },
        )

    def switch(self, sites: Participants, recipe: RecipeInUse) -> Participants:
        """Have the sites prepare again, so that each checks the candidate against its limits."""
        settings = self._settings.as_candidate(recipe.candidate, recipe.is_trial)
        self._transport.recipe, self._transport.rounds = recipe, settings.rounds
        encoder = {"fingerprint": _fingerprint(settings)}
        earlier = {
            name: site | {"assignment": site["assignment"] | encoder}
            for name, site in sites.registrations.items()
        }
        assignments, ready = self._check_again(earlier, self._weights)
        site_grid = SiteGrid(self._transport, ready, self._policy).after(sites.site_grid)
        return replace(sites, site_grid=site_grid, registrations=_registrations(assignments, ready))

    def deliver(self, folder: Path, result: RunResult) -> None:
        """Send the model to the sites that took part. One that is away does not fail the run."""
        sites = [name for name in result.per_site if name in self._transport.members()]
        # The run has only just seen who is away, unless it had finished before.
        seconds = 0 if self._transport.assignments else self._policy.site_wait
        nodes, faults = self._find(sites, seconds)
        messages = {
            name: Message(_copy_for(name, folder, result), node, protocol.DELIVER_MODEL)
            for name, node in nodes.items()
        }
        delivered, failures = self._transport.ask(
            messages, "the delivery of the model", self._policy.round_timeout, lambda *_: None
        )
        for fault in (faults | failures).values():
            hint = "It lacks the model until this command is run again with --resume."
            logger.warning("Warning: %s %s", fault, hint)
        if delivered:
            logger.info("These sites have the model: %s.", listed(delivered))

    def _register(self, files: Collection[Path]) -> _Registered:
        """Ask each site what it has, assign its part, and have it prepare with these files."""
        profiles = self._ask_for_profiles()
        self._require_held_out([self._holdout] if self._holdout else [], among=profiles)
        assignments = self._assign(profiles, files)
        ready = self._prepare(assignments, files)
        self._require_held_out(
            [name for name in assignments if not assignments[name].trains], among=ready
        )
        scales = shared((own[0], own[1], own[2]) for site in ready.values() if (own := site.scale))
        agreed = {"scale_ends": [*chain(*scales)] or None}
        return {
            name: assignments[name].model_copy(update=agreed | {"data_id": site.data_id})
            for name, site in ready.items()
        }, ready

    def _check_again(self, earlier: SiteRegistrations, files: Collection[Path]) -> _Registered:
        """Have the sites of a resumed run prepare again, since their limits may have changed."""
        stored = {name: upgrade_registration(site) for name, site in earlier.items()}
        assignments = {name: SiteAssignment.unpack(s["assignment"]) for name, s in stored.items()}
        before = {name: Readiness.unpack(s["readiness"]) for name, s in stored.items()}
        ready = self._prepare(assignments, files)
        for name, now in ready.items():
            if now.counts != before[name].counts:
                raise InputError(
                    f'Site "{name}" uses other images than when the run began, as its limits have '
                    "changed. Restore its site.toml, or start a new run."
                )
        return assignments, before | ready

    def _require_held_out(self, held_out: Collection[str], among: Collection[str]) -> None:
        if held_out and not any(name in among for name in held_out):
            raise RunError(
                f"The run cannot begin without its held-out site, {listed(held_out)}. "
                "Bring it back, or hold out another."
            )

    def _anchors(self) -> tuple[Path, ...]:
        if not (options := anchor_options(self._settings)):
            return ()
        anchors, _ = choose_anchors(options, draws_of(self._settings), ImageSet(), ImageSet())
        for reason in find_unreadable(anchors, options.frames).values():
            raise InputError(f"{reason} --skip-unreadable leaves such files out.")
        copies = Path(tempfile.mkdtemp(prefix="fedsight-anchors-"))
        weakref.finalize(self, shutil.rmtree, copies, ignore_errors=True)
        return without_tags(anchors, copies, options.frames)

    def _ask_for_profiles(self) -> dict[str, Profile]:
        members = self._transport.members()
        self._holdout = self._holdout and spelled_as(self._holdout, members)
        if self._holdout and self._holdout not in members:
            raise InputError(
                f'There is no site "{self._holdout}" to hold out.'
                f"{did_you_mean(self._holdout, members)} The sites are {listed(members)}."
            )
        profiles, faults = self._ask(
            self._wait_for(members), RecordDict(), MessageType.QUERY, Profile
        )
        logger.info("%s", describe_sites(profiles, self._trainers(profiles)))
        self._tolerate(faults)
        return profiles

    def _trainers(self, profiles: Mapping[str, Profile]) -> list[str]:
        return [s for s, own in profiles.items() if not own.evaluation_only and s != self._holdout]

    def _assign(
        self, profiles: Mapping[str, Profile], files: Collection[Path]
    ) -> dict[str, SiteAssignment]:
        trainers = self._trainers(profiles)
        _require_two_trainers(trainers)
        held = {name: own.classes for name, own in profiles.items() if own.classes is not None}
        if self._settings.classes is None:  # Else a misspelt change leaves an unlisted class.
            named = (name for own in profiles.values() for name in own.changed_classes)
            known = {*named, *chain(*held.values())}
            source_of(self._settings).require_changed_classes(known, "any site's list")
        given, has_findings = self._settings.classes, _have_findings(profiles)
        classes = agree_on_classes(
            given or (_all_findings(held) if has_findings else None), held, trainers
        )
        self._settings.task_for(classes, has_findings)  # It refuses what does not fit the task.
        common = {
            "classes": classes,
            "keeps_test": len(trainers) == len(profiles),
            "files_id": identify_images(files) if files else None,
            "fingerprint": _fingerprint(self._settings),
        }
        # In a simulation's order, so that the sites take the same encoders.
        indices = {name: index for index, name in enumerate(trainers)}
        return {
            name: SiteAssignment.model_validate(
                common
                | {"trains": name in indices, "encoder_index": indices.get(name, 0)}
                | self._earlier_split(name, trains=name in indices)
            )
            for name in dict.fromkeys([*trainers, *profiles])
        }

    def _earlier_split(self, site: str, trains: bool) -> dict[str, object]:
        """Return the part of an assignment that keeps the test of `--split-from`."""
        if (run := self._settings.split_from) is None:
            return {}
        earlier = read_result(run).per_site.get(site)
        if not trains and not (earlier and earlier.test_images):
            raise InputError(
                f'The run of --split-from tested no image of "{site}". Give --holdout as it had it.'
            )
        if earlier is None:
            return {"keeps_test": False}
        # A site that kept no test then draws none now.
        own = {} if earlier.test_images else {"keeps_test": False}
        run_id = (stored := stored_settings_in(run)) and stored.run_id
        return own | {"split_from": run_id or migrations.stand_in_for_run_id(run)}

    def _prepare(
        self, assignments: dict[str, SiteAssignment], files: Collection[Path]
    ) -> dict[str, Readiness]:
        nodes, self._transport.assignments = self._wait_for(assignments), assignments
        logger.info("Each site checks its images and loads its encoder.")
        named = {f"{n:06}{path.suffix.lower()}": path.read_bytes() for n, path in enumerate(files)}
        content = RecordDict({protocol.FILES: protocol.pack_files(named)})
        ready, faults = self._ask(nodes, content, protocol.PREPARE_RUN, Readiness)
        self._tolerate(faults)
        return {name: ready[name] for name in assignments if name in ready}

    def _wait_for(self, sites: Collection[str]) -> dict[str, int]:
        hint = " Its administrator starts it with `fedsight join`."
        nodes, faults = self._find(sites, self._policy.site_wait, hint)
        self._tolerate(faults)
        return nodes

    def _find(
        self, sites: Collection[str], seconds: float, hint: str = ""
    ) -> tuple[dict[str, int], Faults]:
        """Wait for these sites to connect. Return their nodes, and why the others have none."""
        members = self._transport.members().keys() & sites
        nodes = self._transport.wait(lambda present: sorted(members - set(present)), seconds)
        faults: Faults = {}
        for name in sorted(set(sites) - nodes.keys()):
            cause = f"is not connected.{hint}" if name in members else "has been revoked."
            faults[name] = RunError(f'Site "{name}" {cause}')
        return {name: nodes[name] for name in sites if name in nodes}, faults

    def _ask(
        self, nodes: Mapping[str, int], content: RecordDict, kind: str, answer: type[_Answer]
    ) -> tuple[dict[str, _Answer], Faults]:
        stage, least_seconds = _STAGES[kind]
        return self._transport.ask(
            {name: Message(content, node, kind) for name, node in nodes.items()},
            stage,
            max(self._policy.round_timeout, least_seconds),
            lambda _, reply: answer.unpack(reply.content[protocol.CONFIG]),
        )

    def _tolerate(self, faults: Faults) -> None:
        """Stop on any mismatch. Only a quorum lets the run do without a site that is away."""
        together = " ".join(map(str, faults.values()))
        if any(isinstance(fault, InputError) for fault in faults.values()):
            raise InputError(together)
        if faults and self._policy.quorum is None:
            raise RunError(f"{together} With --quorum, a run can do without a site.")
        for name, fault in faults.items():
            logger.warning("Warning: %s", fault)
            self._absent.append(name)

    def _require_enough(self, sites: Mapping[str, Readiness]) -> None:
        trainers = [name for name, site in sites.items() if site.trains]
        _require_two_trainers(trainers)
        if self._settings.one_shot:
            if not any(site.test_images for site in sites.values()):
                logger.warning("Warning: no site sends scores, so the run will have no accuracy.")
            return
        for split in ("validation", "test"):
            if not any(getattr(site, f"{split}_images") for site in sites.values()):
                raise InputError(
                    f"The sites have too few images or groups for a {split} split. "
                    f"Add some, raise --{split}-fraction, or have them lower min-class-images."
                )


def _fingerprint(settings: Settings) -> str | None:
    if settings.one_shot:
        return None
    from fedsight.server_app.first_model import pretrained_encoder  # Needs torch.

    return pretrained_encoder(settings).fingerprint


def _registrations(
    assignments: Mapping[str, SiteAssignment], sites: Mapping[str, Readiness]
) -> SiteRegistrations:
    return {
        name: {"assignment": assignments[name].model_dump(), "readiness": site.model_dump()}
        for name, site in sites.items()
    }


def _copy_for(site: str, folder: Path, result: RunResult) -> RecordDict:
    files = protocol.pack_files(site_copy(folder, result, site))
    return RecordDict({protocol.FILES: files})


def _require_two_trainers(trainers: Collection[str]) -> None:
    if len(trainers) < 2:
        raise RunError(
            f"A federation needs two sites that train, and has {listed(trainers) or 'none'}. "
            "Start more sites, or hold fewer out."
        )


def agree_on_classes(
    given: Sequence[str] | None, held: Mapping[str, Sequence[str]], trainers: Sequence[str]
) -> tuple[str, ...]:
    """Return the given list, or else the one that all the training sites have.

    `held` has the classes of each site that names them. Their union is never taken unasked, since
    a misspelt folder would then pass for a class of its own.
    """
    classes = tuple(given) if given else _common_list({s: held[s] for s in trainers if s in held})
    if problems := list(_unlisted(classes, held)):
        raise InputError(" ".join([*problems, "Rename the class there, or list it in --classes."]))
    return classes


def _have_findings(profiles: Mapping[str, Profile]) -> bool:
    """Tell whether the sites' images have several findings, which must be so at all or at none."""
    if len(kinds := {site.has_findings: name for name, site in profiles.items()}) > 1:
        raise InputError(
            f'Site "{kinds[True]}" labels findings, and site "{kinds[False]}" gives each image one '
            "class. Set label-columns or label-separator in the site.toml of both, or of neither."
        )
    return True in kinds


def _all_findings(held: Mapping[str, Sequence[str]]) -> list[str]:
    """Return every finding that any site labels, since each is to learn the others'."""
    findings = sorted(set(usual_spellings(chain(*held.values())).values()), key=identity)
    if not findings:
        raise InputError(
            "No site has a finding that enough of its images have, and as many lack. "
            "Add images, or have the sites lower min-class-images."
        )
    for doubt in kept_apart(look_alikes(findings), "finding"):
        logger.warning("Warning: %s", doubt)
    return findings


def _common_list(held: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    spellings = usual_spellings(name for names in held.values() for name in names)
    union = tuple(sorted(set(spellings.values()), key=identity))
    if len(union) < 2:
        raise InputError(
            "The training sites name fewer than two classes, and one with differential privacy "
            "names none. Give the class list as --classes."
        )
    for site, names in held.items():
        own = [spellings[name] for name in names]
        for lacking in (name for name in union if name not in own):
            holder = next(s for s in held if identity(lacking) in map(identity, held[s]))
            others = [name for name in own if name not in map(spellings.get, held[holder])]
            raise InputError(
                f'Site "{holder}" has the class "{lacking}", and site "{site}" has only '
                f"{listed(own) or 'classes that it withholds'}.{did_you_mean(lacking, others)} "
                "A site does not name a class of which it has too few images. "
                f'Rename a class or, if they may differ, add --classes "{",".join(union)}".'
            )
    return union


def _unlisted(classes: Sequence[str], held: Mapping[str, Sequence[str]]) -> Iterator[str]:
    known = set(map(identity, classes))
    for site, names in held.items():
        for name in names:
            if identity(name) not in known:
                yield (
                    f'Site "{site}" has the class "{name}", which the federation does not list.'
                    f"{did_you_mean(name, classes)}"
                )


def describe_sites(profiles: Mapping[str, Profile], trainers: Container[str]) -> str:
    """Return a table of the sites that answered the first query."""
    rows = [("site", "role", "device", "fedsight", "classes")] + [
        (
            name,
            "trains" if name in trainers else "evaluates",
            site.device,
            site.version,
            "withheld" if site.classes is None else f"{len(site.classes)}: {listed(site.classes)}",
        )
        for name, site in profiles.items()
    ]
    return "\n".join(format_table(rows))
