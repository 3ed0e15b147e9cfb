"""Run folders of any size, from made-up scores."""

import re
from html import unescape

import numpy as np

from fedsight.algorithms.linalg import cosines
from fedsight.config import Settings
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.tally import Predictions, pool_figures
from fedsight.evaluation.task import Task
from fedsight.report.documents import write_report
from fedsight.runs.formats import QuotientInfo, RoundRecord, RunResult, SavedModel, SiteResult
from fedsight.runs.writing import RunContents, claim
from tests.support.images import RESNET

AWKWARD_NAMES = [
    *("<img src=x>", "</title></svg><b>", "$a_1$ & $", "=1+1", '{{ 7 * 7 }} "q"', "黑色素瘤"),
    "a name that goes on and on " * 4 + "and_on_" * 8,
]


def text_of(html, part="html"):
    """Return what a reader sees in one element of a page."""
    inside = re.search(rf"<{part}\b.*</{part}>", html, re.DOTALL)[0]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", inside)).split())


def names(kind, count):
    return [*AWKWARD_NAMES, *(f"{kind} {number}" for number in range(count))][:count]


def write_run(folder, method, classes, sites, skill=3.0, rounds=12, **changes):
    """Write a run whose model knows each class to a degree around `skill`; alone, it is 1."""
    generator = np.random.default_rng(0)
    shares = generator.uniform(0.5, 1.5, len(classes))
    tests = {}
    for number, site in enumerate(sites):
        labels = generator.integers(len(classes), size=60)
        noise = generator.normal(size=(len(labels), len(classes)))
        scores = noise + skill * np.diag(shares)[labels]
        alone = noise + np.diag(shares)[labels] if method == "fedq" else None
        alone = None if alone is None else alone.argmax(axis=1)
        groups = np.arange(len(labels)) // 2
        images = Predictions(scores, labels, groups, number, alone)
        tests[site] = Task.of(classes).tally(images, Rule())
    figures = pool_figures(tests)
    site = SiteResult(encoder="/home/ada/encoder", largest_upload_bytes=351_000, reliability=0.875)
    fields = {
        **{"method": method, "classes": classes, "sites": sites, "bytes_per_site": 351_000},
        **{"accuracy": figures.overall.accuracy.value, "per_site": dict.fromkeys(sites, site)},
    }
    config = {"method": method, "data": "/home/ada/photos", "out": folder}
    config |= {} if method == "fedq" else {"model": RESNET}
    with claim(folder, overwrite=False) as writer:
        writer.begin(Settings.parse(config))
        model = None
        if method == "fedq":
            info = QuotientInfo(
                classes=classes, precision="fp32", encoders=[], readout="moments", anchors=[]
            )
            geometry = cosines(generator.normal(size=(len(classes), 6)))
            model = SavedModel(info, {"geometry": geometry})
        else:
            fields |= _record_rounds(writer, sites, rounds, generator)
        writer.finish(RunContents(RunResult(**fields | changes), model, figures))
    write_report(folder, folder / "report.html")
    return folder / "report.html"


def _record_rounds(writer, sites, rounds, generator):
    gaps = generator.normal(0.1, 0.05, (len(sites), rounds))
    weights = np.exp(gaps.cumsum(axis=1)) / np.exp(gaps.cumsum(axis=1)).sum(axis=0)
    for number in range(1, rounds + 1):
        scores = {"train_loss": 1 / number, "validation_loss": 1, "validation_accuracy": 0.9}
        writer.record_round(RoundRecord(round=number, weights={}, **scores))
    return {
        "kept_round": rounds,
        "validation_accuracy": 0.9,
        "weights": dict(zip(sites, weights.tolist(), strict=True)),
        "gaps": dict(zip(sites, gaps.tolist(), strict=True)),
    }
