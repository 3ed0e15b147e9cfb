"""FedQ's summaries and models as earlier versions stored them, on made-up sites."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.anchors import CentredSpace, whitening
from fedsight.algorithms.fedq.readout import LinearReadout
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.fedq.summary import Summary
from fedsight.algorithms.linalg import pack_symmetric
from fedsight.algorithms.moments import Moments
from fedsight.runs.migrations import upgrade_quotient_model, upgrade_summary
from tests.support.embeddings import make_sites


def upgraded(sent):
    return replace(sent, arrays=upgrade_summary(sent.arrays))


def in_format_2(sent):
    arrays = dict(sent.arrays)
    arrays.pop("profile_squares", None)
    if "anchor_axes" in arrays:
        arrays["anchor_squares"] = pack_symmetric(Summary(**arrays).anchor_moments().squares)
        del arrays["anchor_axes"], arrays["anchor_rest"]
    if "own_rest" in arrays:
        arrays["own_diagonal"] = np.full(arrays["own_means"].shape[1], arrays.pop("own_rest"))
    return replace(sent, arrays=arrays)


@pytest.mark.parametrize("readout", ["none", "prototype", "moments", "transport"])
def test_summaries_of_format_2_give_the_same_model_and_new_ones_stay_as_they_are(readout):
    new = {name: site.contribution(readout) for name, site in make_sites(0)[0].items()}
    assert all(upgraded(sent) == sent for sent in new.values())
    old = {name: upgraded(in_format_2(sent)) for name, sent in new.items()}
    (expected, _), (model, findings) = (federate(sent, readout) for sent in (new, old))
    assert (findings.refused, model.keys()) == ({}, expected.keys())
    for name, array in expected.items():
        assert_allclose(model[name], array, rtol=1e-4, atol=1e-4, err_msg=name)


def in_format_1(site):
    """Return the site's summary as release 0.1 made it."""
    sent, space = site.contribution("prototype"), CentredSpace(site.anchors)
    del sent.arrays["profile_squares"]
    own = Moments.of(space.place(site.train), site.labels, site.num_classes)
    root = whitening(space.anchors @ space.anchors.T, 0.1)
    mixes = own.mapped(space.anchors.T @ root @ root)
    arrays = {"own_anchors": space.anchors}
    for name, moments in (("own", own), ("anchor", mixes)):
        arrays |= {f"{name}_sums": moments.sums, f"{name}_squares": pack_symmetric(moments.squares)}
    return replace(sent, arrays=sent.arrays | {k: a.astype(np.float32) for k, a in arrays.items()})


def test_summaries_of_format_1_give_the_same_classifier_also_beside_new_ones():
    sites, _ = make_sites(0, num_sites=3)
    sites["twin"] = replace(sites["site-0"], train=sites["site-0"].train + 0.1)
    new = {name: site.contribution("transport") for name, site in sites.items()}
    mixed = new | {name: upgraded(in_format_1(sites[name])) for name in ("site-0", "site-1")}
    (expected, _), (model, findings) = (federate(sent, "transport") for sent in (new, mixed))
    assert findings.refused == {}
    assert model.keys() == expected.keys()
    for site in sites.values():
        scores = (LinearReadout.of(each, site.anchors)(site.test) for each in (model, expected))
        assert_allclose(*scores, rtol=0.01, atol=0.05)


def test_a_model_of_format_1_classifies_as_it_did():
    sites, _ = make_sites(0, num_sites=2, classes_held=12)
    member, late = sites.values()
    arrays, space = in_format_1(member).arrays, CentredSpace(member.anchors)
    discriminant = np.random.default_rng(0).normal(size=(21, 12))
    model = {"signature_0": space.anchors[:16], "discriminant_0": discriminant}
    model |= {f"pooled_{name}": arrays[f"anchor_{name}"] for name in ("sums", "squares")}
    model["pooled_counts"] = arrays["counts"]
    expected = space.place(member.test) @ discriminant[:-1] + discriminant[-1]
    assert_allclose(LinearReadout.of(model, member.anchors)(member.test), expected)

    late_space = CentredSpace(late.anchors)
    expected = Moments.from_arrays(model, "pooled").mapped(late_space.anchors).discriminant()
    assert_allclose(LinearReadout.of(model, late.anchors).weights, expected[:-1])


def test_an_own_head_of_format_1_is_centred_on_the_anchors():
    site = make_sites(0)[0]["site-0"]
    weights, biases = np.random.default_rng(0).normal(size=(20, 12)), np.arange(12.0)
    own = upgrade_quotient_model(
        {"own_head_weights": weights, "own_head_biases": biases}, site.anchors
    )
    expected = CentredSpace(site.anchors).place(site.test) @ weights + biases
    assert_allclose(LinearReadout.of(own, site.anchors)(site.test), expected)
