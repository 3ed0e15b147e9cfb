"""The studies that `fedsight benchmark` can make of FedQ, and running them over seeds."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import scipy.fft

from fedsight.arrays import Matrix
from fedsight.artifacts.claiming import refuse_folder_among_images
from fedsight.artifacts.data_watch import DataWatch
from fedsight.artifacts.formats import Versioned
from fedsight.artifacts.resume_key import DATA, ENCODERS, ResumeKey
from fedsight.config import Settings
from fedsight.experiments.fedq.baselines import (
    SIMILARITIES,
    federated_head,
    fedproto,
    local_discriminant,
    local_only,
    pooled_ceiling,
    proximal,
    relational_fedtopo,
    same_encoder_only,
    sheaf_frl,
    topological,
)
from fedsight.experiments.fedq.trial import (
    CLASSIFYING_READOUTS,
    UNTRAINED,
    EmbeddedFederation,
    EmbeddedSite,
    Embedder,
    Fitted,
    Measures,
    contributions,
    fedq,
)
from fedsight.experiments.sweep_folder import load, open_sweep, store
from fedsight.progress import report_progress
from fedsight.quotient.server import fuse
from fedsight.quotient.summary import Summary, present
from fedsight.seeds import derive_generator

StudyRows = Iterator[tuple[str, Measures]]

LEARNING_RATES = (10, 30, 100, 300, 1000)
PULLS = (0.001, 0.01, 0.1)
BLENDS = (0.03, 0.1, 0.3, 1)
SHEAF_DIMENSIONS = (64, 128, 256)
RANKS = (2, 4, 8, 16, 32, 64)
ANCHOR_COUNTS = (64, 128, 256, 512, 1024)
EPSILONS = (8, 2)

logger = logging.getLogger(__name__)


def readouts(trial: EmbeddedFederation) -> StudyRows:
    """Score each read-out, between staying alone and pooling everything."""
    yield "Local-Only", trial.figures(local_only(trial))
    yield "Local discriminant", trial.figures(local_discriminant(trial))
    yield "FedQ none", trial.figures(fedq(trial, "none")[0])
    for readout in CLASSIFYING_READOUTS:
        outcome, findings = fedq(trial, readout)
        lowest_coverage = {"coverage": min(findings.coverage.values())}
        yield f"FedQ {readout}", trial.figures(outcome) | lowest_coverage
    yield "Same encoder only", trial.figures(same_encoder_only(trial))
    yield "Pooled ceiling", trial.figures(pooled_ceiling(trial))


def baselines(trial: EmbeddedFederation) -> StudyRows:
    """Score the paper's baselines, each tuned anew on this trial's validation images."""

    def tuned(method: Callable[..., Fitted], grid: list[dict[str, Any]]) -> Measures:
        return trial.figures(method(trial, **trial.tune(method, grid)))

    head = federated_head
    rates = [{"learning_rate": rate} for rate in LEARNING_RATES]
    substrates = [{"substrate": substrate} for substrate in SIMILARITIES]
    fedavg = trial.tune(head, [rate | substrate for rate in rates for substrate in substrates])
    yield "FedAvg", trial.figures(head(trial, **fedavg))
    for name, penalty in (("FedProx", proximal), ("FedTopo", topological)):
        yield name, tuned(head, [fedavg | {"penalty": penalty, "pull": pull} for pull in PULLS])
    yield "FedAvg, whitened", tuned(head, [rate | {"substrate": "whitened"} for rate in rates])

    yield "FedProto", tuned(fedproto, [*substrates])
    blends = [substrate | {"blend": blend} for substrate in substrates for blend in BLENDS]
    yield "Rel.-FedTopo", tuned(relational_fedtopo, blends)
    stalks = [{"dimension": d, "centred": c} for d in SHEAF_DIMENSIONS for c in (False, True)]
    yield "Sheaf-FRL", tuned(sheaf_frl, stalks)


def validation(trial: EmbeddedFederation) -> StudyRows:
    """Score the read-outs on held-back training images: the ground for choosing among them."""
    held_back = trial.on_validation
    for readout in CLASSIFYING_READOUTS:
        outcome, _ = fedq(held_back, readout)
        yield readout, {"accuracy": held_back.accuracy(outcome), "bytes": outcome.bytes_per_site}


def gate(trial: EmbeddedFederation) -> StudyRows:
    """Score the gated geometry, and each of its two sources."""
    fusion = fuse([Summary(**sent.arrays) for sent in contributions(trial, "prototype").values()])
    sources = {"direct": fusion.direct, "anchors": present(fusion.anchor), "gate": fusion.geometry}
    for name, geometry in sources.items():
        yield name, {"top-5 overlap": trial.overlap([geometry])}


def rank(trial: EmbeddedFederation) -> StudyRows:
    """Score the geometry without anchors, by the number of eigenpairs that a site sends."""
    for count in (*(r for r in RANKS if r < trial.num_classes), trial.num_classes):
        yield f"rank {count}", trial.figures(fedq(trial, "none", rank=count)[0])


def gauge(trial: EmbeddedFederation) -> StudyRows:
    """Score before and after each site's embeddings get a rotation of their own."""

    def scramble(site: EmbeddedSite) -> EmbeddedSite:
        generator = derive_generator(trial.settings.seed, "gauge", site.name)
        width = site.train.shape[1]
        signs, order = generator.choice([-1.0, 1.0], width), generator.permutation(width)

        def turn(points: Matrix) -> Matrix:
            # Orthogonal, and far cheaper than a dense random matrix of this size.
            turned: Matrix = scipy.fft.dct(points * signs, norm="ortho")[:, order]
            return turned

        return replace(
            site, train=turn(site.train), anchors=turn(site.anchors), test=turn(site.test)
        )

    scrambled = trial.with_sites(map(scramble, trial.sites))
    for readout in CLASSIFYING_READOUTS:
        before, after = (t.accuracy(fedq(t, readout)[0]) for t in (trial, scrambled))
        yield f"FedQ {readout}", {"accuracy": before, "scrambled": after}
    before, after = (t.accuracy(same_encoder_only(t)) for t in (trial, scrambled))
    yield "Same encoder only", {"accuracy": before, "scrambled": after}


def anchors(trial: EmbeddedFederation) -> StudyRows:
    """Score by the number of anchors, up to the number that the trial has."""
    available = len(trial.anchor_paths)
    for count in (*(count for count in ANCHOR_COUNTS if count < available), available):
        fewer = trial.with_sites(
            replace(site, anchors=site.anchors[:count]) for site in trial.sites
        )
        accuracies = {str(r): fewer.accuracy(fedq(fewer, r)[0]) for r in CLASSIFYING_READOUTS}
        yield f"{count} anchors", accuracies


def faults(trial: EmbeddedFederation) -> StudyRows:
    """Score the other sites when one goes wrong, and count how often it is named."""
    index = trial.settings.seed % len(trial.sites)
    site = trial.sites[index]
    shuffled = derive_generator(trial.settings.seed, "shuffle").permutation(site.labels)
    untrained = replace(
        site,
        train=trial.embed(UNTRAINED, trial.site_images[index].paths),
        anchors=trial.embed(UNTRAINED, trial.anchor_paths),
    )
    conditions = {
        "no fault": site,
        "shuffled labels": replace(site, labels=shuffled),
        "random encoder": untrained,
    }
    for name, changed in conditions.items():
        faulty = trial.with_sites(changed if other is site else other for other in trial.sites)
        figures: Measures = {}
        for readout in CLASSIFYING_READOUTS:
            outcome, findings = fedq(faulty, readout)
            figures[readout] = faulty.accuracy(outcome, without=site.name)
        named = set(findings.outliers)
        yield (
            name,
            figures | {"named": site.name in named, "others named": len(named - {site.name})},
        )


def privacy(trial: EmbeddedFederation) -> StudyRows:
    """Score `prototype` under differential privacy. The noise differs on every run."""
    for epsilon in (None, *EPSILONS):
        outcome, _ = fedq(trial, "prototype", epsilon=epsilon)
        yield f"ε = {epsilon}" if epsilon else "no noise", trial.figures(outcome)


STUDIES: dict[str, Callable[[EmbeddedFederation], StudyRows]] = {
    study.__name__: study
    for study in (readouts, baselines, validation, gate, rank, gauge, anchors, faults, privacy)
}


class StudyResult(Versioned):
    """One study on one trial: figures by row and column."""

    study: str
    alpha: float
    seed: int
    rows: dict[str, Measures]


def run_sweep(
    trials: Sequence[Settings], studies: Sequence[str], folder: Path
) -> list[StudyResult]:
    """Run each study on each trial unless it is stored, and return all the folder's cells."""
    refuse_folder_among_images(folder, trials[0])
    watch, embed = DataWatch(trials[0]), Embedder(trials[0])
    found = {ENCODERS: [*map(embed.fingerprint, trials[0].encoders)]}
    terms = ResumeKey.of(trials[0], found, varying={"alpha", "seed"})
    with open_sweep(folder, terms) as cells:
        for done, settings in enumerate(trials):
            report_progress("Trials", done, len(trials))
            _run_missing_cells(
                settings, studies, embed, cells, lambda: watch.check(terms.found[DATA])
            )
        report_progress("Trials", len(trials), len(trials))
        return [load(path, StudyResult) for path in cells.glob("*.json")]


def _run_missing_cells(
    settings: Settings,
    studies: Sequence[str],
    embed: Embedder,
    folder: Path,
    check_data: Callable[[], None],
) -> None:
    alpha, seed = settings.alpha, settings.seed
    paths = {study: folder / f"{study}-{alpha}-{seed}.json" for study in studies}
    if missing := [study for study, path in paths.items() if not path.exists()]:
        logger.info("α = %s, seed %d: %s", alpha, seed, ", ".join(missing))
        trial = EmbeddedFederation.plan(settings, embed)
        for study in missing:
            rows = dict(STUDIES[study](trial))
            check_data()
            store(paths[study], StudyResult(study=study, alpha=alpha, seed=seed, rows=rows))
