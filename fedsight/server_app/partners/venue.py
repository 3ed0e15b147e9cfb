"""The check before round 1: who is there, with what, and whether it all fits."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedsight import briefing, protocol
from fedsight.briefing import Brief, Profile, Readiness
from fedsight.config import Settings
from fedsight.datasets.anchors import anchors_in_folder
from fedsight.datasets.decoding import identify_images
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.inspection import find_unreadable
from fedsight.datasets.names import composed
from fedsight.errors import FedsightError, InputError, RunError, did_you_mean, listed
from fedsight.protocol import Record
from fedsight.server_app.cohort import Cohort, Enlistments
from fedsight.server_app.line import fault_in
from fedsight.server_app.partners.classes import agree_on_classes
from fedsight.server_app.partners.line import PartnerLine
from fedsight.server_app.partners.listing import describe_sites
from fedsight.server_app.roster import Roster

# A short --round-timeout must leave time to start PyTorch, and then to download a model and open
# every image, which no round does.
_LEAST_SECONDS: dict[type[Record], int] = {Profile: 120, Readiness: 1800}

_Answer = TypeVar("_Answer", bound=Record)

logger = logging.getLogger(__name__)


class Enlistment(BaseModel):
    """What a site was told, and what it answered."""

    brief: Brief
    readiness: Readiness


class Partners:
    """The `Venue` of a run at the sites of a server kit, which `settings.data` names."""

    # Each site compares its own images with the hash in its brief.
    data_id = "at the partner sites"

    def __init__(self, grid: Grid, settings: Settings) -> None:
        self.line = PartnerLine(grid, settings.data)
        self._settings = settings
        self._holdout = settings.holdout and composed(settings.holdout)
        self._absent: list[str] = []

    def gather(self, earlier: Enlistments) -> Cohort:
        """Check the sites. A resumed run keeps a place for those that are away."""
        anchors = self._anchors()
        parcel = anchors or tuple(filter(None, [self._settings.weights]))
        enlisted = {name: Enlistment.model_validate(kept) for name, kept in earlier.items()}
        if enlisted:
            self._check_again(enlisted, parcel)
        else:
            enlisted = self._enlist(parcel)
        self.line.briefs = {name: site.brief for name, site in enlisted.items()}

        sites = {name: site.readiness for name, site in enlisted.items()}
        self._require_enough(sites)
        roster = Roster(self.line, sites, self._settings, strict=True)
        roster.missed = {name: ["the whole run"] for name in self._absent if name not in sites}
        logger.info("%d training images.", sum(site.train_images or 0 for site in sites.values()))
        return Cohort(
            roster,
            tuple(next(iter(enlisted.values())).brief.classes),
            anchors,
            holdout=" and ".join(name for name, site in sites.items() if not site.trains) or None,
            skipped_images=sum(site.skipped_images for site in sites.values()),
            test_copies=sum(site.test_copies for site in sites.values()),
            enlistments={name: site.model_dump() for name, site in enlisted.items()},
        )

    def _enlist(self, parcel: Collection[Path]) -> dict[str, Enlistment]:
        profiles = self._call_roll()
        self._require_held_out([self._holdout] if self._holdout else [], among=profiles)
        briefs = self._brief(profiles, parcel)
        ready = self._prepare(briefs, parcel)
        self._require_held_out([name for name in briefs if not briefs[name].trains], among=ready)
        return {
            name: Enlistment(
                brief=briefs[name].model_copy(update={"data_id": site.data_id}), readiness=site
            )
            for name, site in ready.items()
        }

    def _check_again(self, enlisted: Mapping[str, Enlistment], parcel: Collection[Path]) -> None:
        briefs = {name: site.brief for name, site in enlisted.items()}
        for name, now in self._prepare(briefs, parcel).items():
            if now.counts != enlisted[name].readiness.counts:
                raise InputError(
                    f'Site "{name}" uses other images than when the run began, as its limits have '
                    "changed. Restore its site.toml, or start a new run."
                )

    def _require_held_out(self, held_out: Collection[str], among: Collection[str]) -> None:
        if held_out and not any(name in among for name in held_out):
            raise RunError(
                f"The run cannot begin without its held-out site, {listed(held_out)}. "
                "Bring it back, or hold out another."
            )

    def _anchors(self) -> tuple[Path, ...]:
        if self._settings.anchors is None:
            return ()
        anchors, _ = anchors_in_folder(self._settings.anchors, ImageSet(), self._settings)
        for reason in find_unreadable(anchors).values():
            raise InputError(f"{reason} --skip-unreadable leaves such files out.")
        return anchors

    def _call_roll(self) -> dict[str, Profile]:
        members = self.line.members()
        if self._holdout and self._holdout not in members:
            raise InputError(
                f'There is no site "{self._holdout}" to hold out.'
                f"{did_you_mean(self._holdout, members)} The sites are {listed(members)}."
            )
        nodes = self._wait_for(members)
        profiles, faults = self._ask(nodes, RecordDict(), MessageType.QUERY, Profile)
        logger.info("%s", describe_sites(profiles, self._trainers(profiles)))
        self._tolerate(faults)
        return profiles

    def _trainers(self, profiles: Mapping[str, Profile]) -> list[str]:
        return [s for s, own in profiles.items() if not own.evaluation_only and s != self._holdout]

    def _brief(self, profiles: Mapping[str, Profile], parcel: Collection[Path]) -> dict[str, Brief]:
        trainers = self._trainers(profiles)
        _require_two(trainers)
        held = {name: own.classes for name, own in profiles.items() if own.classes is not None}
        common = {
            "classes": agree_on_classes(self._settings.classes, held, trainers),
            "keeps_test": len(trainers) == len(profiles),
            "parcel_id": identify_images(parcel) if parcel else None,
            "fingerprint": self._fingerprint(),
        }
        # In a simulation's order, so that the sites take the same encoders.
        turns = {name: turn for turn, name in enumerate(trainers)}
        return {
            name: Brief.model_validate(
                common | {"trains": name in turns, "turn": turns.get(name, 0)}
            )
            for name in dict.fromkeys([*trainers, *profiles])
        }

    def _fingerprint(self) -> str | None:
        if self._settings.method == "fedq":
            return None
        from fedsight.server_app.supervised import pretrained_encoder  # Needs torch.

        return pretrained_encoder(self._settings).fingerprint

    def _prepare(self, briefs: dict[str, Brief], parcel: Collection[Path]) -> dict[str, Readiness]:
        nodes, self.line.briefs = self._wait_for(briefs), briefs
        logger.info("Each site checks its images and loads its encoder.")
        files = {f"{n:06}{path.suffix.lower()}": path.read_bytes() for n, path in enumerate(parcel)}
        content = RecordDict({briefing.FILES: briefing.pack_files(files)})
        kind = f"{MessageType.QUERY}.{briefing.PREPARE}"
        ready, faults = self._ask(nodes, content, kind, Readiness)
        self._tolerate(faults)
        return ready

    def _wait_for(self, sites: Collection[str]) -> dict[str, int]:
        members = self.line.members()
        nodes = self.line.wait_for([s for s in sites if s in members], self._settings.site_wait)
        away = "is not connected. Its administrator starts it with `fedsight join`"
        self._tolerate(
            {
                name: RunError(f'Site "{name}" {away if name in members else "has been revoked"}.')
                for name in sites
                if name not in nodes
            }
        )
        return nodes

    def _ask(
        self, nodes: Mapping[str, int], content: RecordDict, kind: str, answer: type[_Answer]
    ) -> tuple[dict[str, _Answer], dict[str, FedsightError]]:
        timeout = max(self._settings.round_timeout, _LEAST_SECONDS[answer])
        messages = {name: Message(content, node, kind) for name, node in nodes.items()}
        replies = self.line.exchange(messages, timeout)
        answers, faults = {}, {}
        for name in nodes:
            if fault := fault_in(replies.get(name), f'Site "{name}"', timeout):
                faults[name] = fault
                continue
            try:
                answers[name] = answer.unpack(replies[name].content[protocol.CONFIG])
            except (KeyError, ValueError):
                faults[name] = RunError(f'Site "{name}" sent a reply that makes no sense.')
        return answers, faults

    def _tolerate(self, faults: Mapping[str, FedsightError]) -> None:
        """Stop on any mismatch. Only a quorum lets the run do without a site that is away."""
        together = " ".join(map(str, faults.values()))
        if any(isinstance(fault, InputError) for fault in faults.values()):
            raise InputError(together)
        if faults and self._settings.quorum is None:
            raise RunError(f"{together} With --quorum, a run can do without a site.")
        for name, fault in faults.items():
            logger.warning("Warning: %s", fault)
            self._absent.append(name)

    def _require_enough(self, sites: Mapping[str, Readiness]) -> None:
        trainers = [name for name, site in sites.items() if site.trains]
        _require_two(trainers)
        if self._settings.method == "fedq":
            if not any(site.test_images for site in sites.values()):
                logger.warning("Warning: no site sends scores, so the run will have no accuracy.")
            return
        for split in ("validation", "test"):
            if not any(getattr(site, f"{split}_images") for site in sites.values()):
                raise InputError(
                    f"The sites have too few images or groups for a {split} split. "
                    f"Add some, or raise --{split}-fraction."
                )


def _require_two(trainers: Collection[str]) -> None:
    if len(trainers) < 2:
        raise RunError(
            f"A federation needs two sites that train, and has {listed(trainers) or 'none'}. "
            "Start more sites, or hold fewer out."
        )
