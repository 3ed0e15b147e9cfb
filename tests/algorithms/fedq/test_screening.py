"""A summary that is malformed is named, and the rest go on without it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_equal

from fedsight.algorithms.fedq.server import federate
from fedsight.core.errors import RunError
from tests.support.embeddings import federate_sites, make_sites


def with_arrays(**changes):
    def edit(sent):
        edited = {name: change(sent.arrays.get(name)) for name, change in changes.items()}
        arrays = {name: a for name, a in (sent.arrays | edited).items() if a is not None}
        return replace(sent, arrays=arrays)

    return edit


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (with_arrays(profiles=lambda a: a[:-1]), '"profiles" has the wrong shape'),
        (with_arrays(anchor_kernel=lambda a: a[:-1]), '"anchor_kernel" has the wrong shape'),
        (with_arrays(eigenvectors=np.ravel), '"eigenvectors" has the wrong shape'),
        (with_arrays(counts=lambda a: np.array(3)), '"counts" has the wrong shape'),
        (with_arrays(anchor_sums=lambda a: a * np.nan), '"anchor_sums" holds NaN'),
        (with_arrays(counts=lambda a: a * 1.5), "the wrong type"),
        (with_arrays(anchor_axes=lambda a: a * 100), "no images could give it"),
        (with_arrays(profiles=lambda a: a * 100), "no images could give it"),
        (with_arrays(own_steps=lambda a: a * 3), "no images could give it"),
        (with_arrays(own_rest=lambda a: a - 1), "no images could give it"),
        (with_arrays(own_axes=lambda a: a[:, 1:]), '"own_axes" has the wrong shape'),
        (with_arrays(counts=np.negative), "counts no images"),
        (with_arrays(counts=np.zeros_like), "counts no images"),
        (with_arrays(own_means=lambda a: None), 'not hold the arrays of the read-out "transport"'),
        (lambda sent: replace(sent, classes_id="other"), "another class list"),
        (lambda sent: replace(sent, anchors_id="other"), "other anchors"),
    ],
)
def test_a_bad_summary_is_refused_by_name(harm, reason):
    sent = {name: site.contribution("transport") for name, site in make_sites(0)[0].items()}
    bad = harm(sent.pop("site-0"))
    model, findings = federate(sent | {"site-0": bad}, "transport")
    assert list(findings.refused) == ["site-0"]
    assert reason in findings.refused["site-0"]
    assert_equal(model, federate(sent, "transport")[0])


def test_a_site_whose_encoder_gives_nan_is_refused_by_name():
    sites, _ = make_sites(0)
    sites["site-2"].train[3, 0] = np.nan
    assert "holds NaN" in federate_sites(sites, "moments")[1].refused["site-2"]


def test_a_geometry_without_evidence_is_not_passed_off_as_one():
    with pytest.raises(RunError, match="no geometry to find"):
        federate_sites(make_sites(0, classes_held=2)[0], "none")
    findings = federate_sites(make_sites(0, num_sites=1, classes_held=11)[0], "none")[1]
    assert len(findings.unheld_classes) == 1
    assert "holds these classes: moth." in findings.warnings(["moth"] * 12)[0]


def test_fewer_anchors_are_noticed_even_without_a_fingerprint():
    sites, _ = make_sites(0)
    sites["site-2"].anchors = sites["site-2"].anchors[:30]
    assert "other anchors" in federate_sites(sites, "moments")[1].refused["site-2"]


def test_with_no_majority_neither_side_is_preferred():
    site = make_sites(0)[0]["site-0"]
    sent = {name: site.contribution("prototype", anchors_id=name) for name in "ab"}
    with pytest.raises(RunError, match=r'"a" is refused: .* other anchors.*"b" is refused'):
        federate(sent, "prototype")


def test_anchors_unlike_the_images_draw_a_warning():
    sites, _ = make_sites(0)
    assert federate_sites(sites, "prototype")[1].warnings() == []
    for site in sites.values():
        site.anchors = np.random.default_rng(0).normal(size=(40, 3)) @ site.anchors[:3]
    assert "The anchors are unlike the images" in federate_sites(sites, "moments")[1].warnings()[-1]
