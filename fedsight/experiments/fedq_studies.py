"""The studies of `fedsight benchmark --method fedq`. Each yields the rows of one table."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import scipy.fft

from fedsight.algorithms.fedq.readout import Scorer
from fedsight.algorithms.fedq.server import fuse
from fedsight.algorithms.fedq.summary import Summary, present
from fedsight.core.arrays import Matrix
from fedsight.core.seeds import derive_generator
from fedsight.experiments.fedq_methods import (
    CLASSIFYING_READOUTS,
    PAPER_SUBSTRATES,
    contributions,
    federated_head,
    fedproto,
    fedq,
    local_discriminant,
    local_only,
    own_heads,
    pooled_ceiling,
    proximal,
    relational_fedtopo,
    same_encoder_only,
    sheaf_frl,
    topological,
)
from fedsight.experiments.fedq_trial import EmbeddedFederation, EmbeddedSite, Fitted, Measures
from fedsight.experiments.report import Estimate, Rows, Table, with_p_values
from fedsight.models.embedding import embed
from fedsight.runs.formats import Versioned

StudyRows = Iterator[tuple[str, Measures]]

LEARNING_RATES = (10, 30, 100, 300, 1000)
PULLS = (0.001, 0.01, 0.1)
BLENDS = (0.03, 0.1, 0.3, 1)
SHEAF_DIMENSIONS = (64, 128, 256)
RANKS = (2, 4, 8, 16, 32, 64)
ANCHOR_COUNTS = (64, 128, 256, 512, 1024)
EPSILONS = (8, 2)

_COMPARISON = "comparison"
_ABOUT_THE_DIFFERENCES = (
    "The read-out's accuracy minus the row's, with its 95% interval over seeds. A difference whose "
    "interval holds zero, or that has none, is not shown to be a gain or a loss. p is from a "
    "paired, two-sided Wilcoxon test, with Holm's correction within each column."
)


def readouts(trial: EmbeddedFederation) -> StudyRows:
    """Score each read-out, between staying alone and pooling everything."""
    yield "Local-Only", trial.figures(local_only(trial))
    yield "Local discriminant", trial.figures(local_discriminant(trial))
    yield "FedQ none", trial.figures(fedq(trial, "none")[0])
    for readout in CLASSIFYING_READOUTS:
        fitted, findings = fedq(trial, readout)
        lowest_coverage = {"coverage": min(findings.coverage.values())}
        yield f"FedQ {readout}", trial.figures(fitted) | lowest_coverage
    yield "Same encoder only", trial.figures(same_encoder_only(trial))
    yield "Pooled ceiling", trial.figures(pooled_ceiling(trial))


def baselines(trial: EmbeddedFederation) -> StudyRows:
    """Score the paper's baselines, each tuned anew on this trial's validation images."""

    def tuned(method: Callable[..., Fitted], grid: list[dict[str, Any]]) -> Measures:
        return trial.figures(method(trial, **trial.tune(method, grid)))

    head = federated_head
    rates = [{"learning_rate": rate} for rate in LEARNING_RATES]
    substrates = [{"substrate": substrate} for substrate in PAPER_SUBSTRATES]
    fedavg = trial.tune(head, [rate | substrate for rate in rates for substrate in substrates])
    yield "FedAvg", trial.figures(head(trial, **fedavg))
    for name, penalty in (("FedProx", proximal), ("FedTopo", topological)):
        yield name, tuned(head, [fedavg | {"penalty": penalty, "pull": pull} for pull in PULLS])
    yield "FedAvg, whitened", tuned(head, [rate | {"substrate": "whitened"} for rate in rates])

    yield "FedProto", tuned(fedproto, [*substrates])
    blends = [substrate | {"blend": blend} for substrate in substrates for blend in BLENDS]
    yield "Rel.-FedTopo", tuned(relational_fedtopo, blends)
    spaces = [{"dimension": d, "centred": c} for d in SHEAF_DIMENSIONS for c in (False, True)]
    yield "Sheaf-FRL", tuned(sheaf_frl, spaces)


def validation(trial: EmbeddedFederation) -> StudyRows:
    """Score the read-outs on held-back training images, to choose among them."""
    held_back = trial.on_validation
    for readout in CLASSIFYING_READOUTS:
        fitted, _ = fedq(held_back, readout)
        figures = {"accuracy": held_back.accuracy(fitted), "bytes": fitted.bytes_per_site}
        if trial.has_own_tests:
            own = [head.candidates[head.choice] for head in own_heads(held_back, readout)[0]]
            figures["with own heads"] = held_back.accuracy(Fitted(own))
        yield readout, figures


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

        def rotate(points: Matrix) -> Matrix:
            # Orthogonal, and far cheaper than a dense random matrix of this size.
            rotated: Matrix = scipy.fft.dct(points * signs, norm="ortho")[:, order]
            return rotated

        return replace(
            site, train=rotate(site.train), anchors=rotate(site.anchors), test=rotate(site.test)
        )

    scrambled = replace(trial, sites=[scramble(site) for site in trial.sites])
    for readout in CLASSIFYING_READOUTS:
        before, after = (t.accuracy(fedq(t, readout)[0]) for t in (trial, scrambled))
        yield f"FedQ {readout}", {"accuracy": before, "scrambled": after}
    before, after = (t.accuracy(same_encoder_only(t)) for t in (trial, scrambled))
    yield "Same encoder only", {"accuracy": before, "scrambled": after}


def anchors(trial: EmbeddedFederation) -> StudyRows:
    """Score by the number of anchors, up to the number that the trial has."""
    available = len(trial.anchor_paths)
    for count in (*(count for count in ANCHOR_COUNTS if count < available), available):
        fewer = replace(trial, sites=[replace(s, anchors=s.anchors[:count]) for s in trial.sites])
        accuracies = {str(r): fewer.accuracy(fedq(fewer, r)[0]) for r in CLASSIFYING_READOUTS}
        yield f"{count} anchors", accuracies


def faults(trial: EmbeddedFederation) -> StudyRows:
    """Score the other sites when one goes wrong, and count how often it is named."""
    index = trial.settings.seed % len(trial.sites)
    site = trial.sites[index]
    shuffled = derive_generator(trial.settings.seed, "shuffle").permutation(site.labels)
    encoder = trial.untrained_encoder()
    untrained = replace(
        site,
        train=embed(encoder, trial.site_images[index].paths),
        anchors=embed(encoder, trial.anchor_paths),
    )
    conditions = {
        "no fault": site,
        "shuffled labels": replace(site, labels=shuffled),
        "random encoder": untrained,
    }
    for name, changed in conditions.items():
        faulty = replace(trial, sites=[changed if s is site else s for s in trial.sites])
        figures: Measures = {}
        for readout in CLASSIFYING_READOUTS:
            fitted, findings = fedq(faulty, readout)
            figures[readout] = faulty.accuracy(fitted, without=site.name)
        named = set(findings.outliers)
        figures |= {"named": site.name in named, "others named": len(named - {site.name})}
        yield name, figures | {"warned of": site.name in findings.suspects}


def members(trial: EmbeddedFederation) -> StudyRows:
    """Score each site's choices on its own images, which shows most where the sites differ."""
    trial = trial if trial.has_own_tests else trial.on_validation
    rows = {
        site.name: {"Local-Only": _accuracy_at(site, classify)}
        for site, classify in zip(trial.sites, local_only(trial).classifiers, strict=True)
        if len(site.test)
    }
    for readout in CLASSIFYING_READOUTS:
        heads, findings = own_heads(trial, readout)
        for site, own in zip(trial.sites, heads, strict=True):
            if site.name in rows:
                rows[site.name] |= {
                    "alone": _accuracy_at(site, own.candidates["alone"]),
                    f"{readout} shared": _accuracy_at(site, own.candidates["shared"]),
                    f"{readout} own": _accuracy_at(site, own.candidates[own.choice]),
                    f"{readout} left out": site.name in findings.outliers,
                }
    yield from rows.items()


def _accuracy_at(site: EmbeddedSite, classify: Scorer) -> float:
    return float((classify(site.test).argmax(axis=1) == site.test_labels).mean())


def privacy(trial: EmbeddedFederation) -> StudyRows:
    """Score `prototype` under differential privacy. The noise differs on every run."""
    for epsilon in (None, *EPSILONS):
        fitted, _ = fedq(trial, "prototype", epsilon=epsilon)
        yield f"ε = {epsilon}" if epsilon else "no noise", trial.figures(fitted)


STUDIES: dict[str, Callable[[EmbeddedFederation], StudyRows]] = {
    study.__name__: study
    for study in (
        readouts,
        baselines,
        validation,
        gate,
        rank,
        gauge,
        anchors,
        faults,
        members,
        privacy,
    )
}


class StudyFigures(Versioned):
    """What a sweep stores of one study on one trial. The data's own sites have no `alpha`."""

    study: str
    alpha: float | None
    seed: int
    rows: dict[str, Measures]


def kind_of_sites(alpha: float | None) -> str:
    """Return what a heading calls the sites of a trial."""
    return "the data's own sites" if alpha is None else f"α = {alpha}"


def tables(stored: Collection[StudyFigures]) -> Iterator[Table]:
    """Yield each study's table, and then the read-outs' differences from the other methods."""
    for (title, sites), rows in _gather(stored).items():
        yield Table(f"{title.capitalize()}, {sites}", rows)
    for sites, rows in comparisons(stored).items():
        others = [name for name in rows if not name.startswith("FedQ")]
        tests: Rows = {name: {} for name in others}
        for readout in (name for name in rows if name not in others):
            paired = {name: rows[readout]["accuracy"] - rows[name]["accuracy"] for name in others}
            for name, difference in with_p_values(paired).items():
                tests[name][readout] = difference
        yield Table(f"Differences, {sites}", tests, _ABOUT_THE_DIFFERENCES)


def comparisons(stored: Collection[StudyFigures]) -> dict[str, Rows]:
    """Return the read-outs and the baselines that classify, by the kind of sites."""
    return {
        sites: {name: row for name, row in rows.items() if "accuracy" in row}
        for (title, sites), rows in _gather(stored).items()
        if title == _COMPARISON
    }


def _gather(stored: Collection[StudyFigures]) -> dict[tuple[str, str], Rows]:
    gathered: dict[tuple[str, str], Rows] = {}
    for each in sorted(
        stored, key=lambda f: (list(STUDIES).index(f.study), -(f.alpha or 0), f.seed)
    ):
        title = _COMPARISON if each.study in ("readouts", "baselines") else each.study
        rows = gathered.setdefault((title, kind_of_sites(each.alpha)), {})
        for row, figures in each.rows.items():
            for column, value in figures.items():
                rows.setdefault(row, {}).setdefault(column, Estimate({})).by_seed[each.seed] = value
    return gathered
