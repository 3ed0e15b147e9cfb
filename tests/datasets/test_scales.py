"""The scales that bring 16-bit images to 8 bits."""

import pytest

from fedsight.datasets.images.scales import scale_for, scale_of_source, shared

TWELVE_BITS, SIXTEEN_BITS, OFFSET_CT = (0, 4096), (0, 65536), (31744, 35840)


@pytest.mark.parametrize(
    ("extents", "expected"),
    [
        ([(3, 1000)] * 20 + [(5, 4000)] * 5, (TWELVE_BITS,)),
        ([(-1024, 3071)] * 5, ((-1024, 3072),)),
        ([(31744, 35839)] * 5, (OFFSET_CT,)),
        ([(0, 4000)] * 4, ()),
        ([(7, 7)] * 9, ()),
    ],
)
def test_a_sources_scale_holds_its_images_in_round_numbers(extents, expected):
    assert scale_of_source(extents) == expected


def test_no_unusual_image_shows_in_the_scale():
    usual = [(10 + n, 3900 + n) for n in range(20)]
    assert scale_of_source([*usual, *[(-5000, 60000)] * 4]) == scale_of_source(usual)


def test_only_sources_that_are_alike_share_a_scale():
    sources = [SIXTEEN_BITS, (0, 1024), OFFSET_CT, TWELVE_BITS, (0, 3072)]
    assert shared(sources) == shared(sources[::-1]) == (TWELVE_BITS, OFFSET_CT, SIXTEEN_BITS)


@pytest.mark.parametrize(
    ("extent", "scales", "expected"),
    [
        ((0, 90), (TWELVE_BITS, SIXTEEN_BITS), TWELVE_BITS),
        ((0, 50000), (TWELVE_BITS, SIXTEEN_BITS), SIXTEEN_BITS),
        ((32768, 32868), (OFFSET_CT, SIXTEEN_BITS), OFFSET_CT),
        ((0, 6000), (TWELVE_BITS,), TWELVE_BITS),
        ((0, 60000), (TWELVE_BITS,), None),
        ((31744, 35839), (TWELVE_BITS,), OFFSET_CT),
        ((31744, 35839), (), OFFSET_CT),
        ((0, 4000), (), None),
    ],
)
def test_an_image_takes_the_scale_that_suits_it(extent, scales, expected):
    assert scale_for(extent, scales) == expected
