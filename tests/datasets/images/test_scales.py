"""The scales that bring 16-bit images to 8 bits."""

import pytest

from fedsight.datasets.images.scales import for_new_source, scale_for, scale_of_source, shared

TWELVE_BITS, SIXTEEN_BITS, OFFSET_CT = (0, 4096), (0, 65536), (31744, 35840)


def stored(*scales, least=0):
    return tuple((*scale, least) for scale in scales)


@pytest.mark.parametrize(
    ("extents", "expected"),
    [
        ([(3, 1000)] * 20 + [(5, 4000)] * 5, stored(TWELVE_BITS, least=256)),
        ([(0, 100)] * 5 + [(0, 60000)] * 5, stored(SIXTEEN_BITS, least=32)),
        ([(-1024, 3071)] * 5, ((-1024, 3072, 256),)),
        ([(31744, 35839)] * 5, stored(OFFSET_CT, least=256)),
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
    sources = [*stored(SIXTEEN_BITS, (0, 1024), OFFSET_CT), (0, 4096, 256), (0, 3072, 64)]
    assert shared(sources) == shared(sources[::-1]) == stored(TWELVE_BITS, OFFSET_CT, SIXTEEN_BITS)


@pytest.mark.parametrize(
    ("extent", "scales", "expected"),
    [
        ((0, 90), (TWELVE_BITS, SIXTEEN_BITS), TWELVE_BITS),
        ((0, 50000), (TWELVE_BITS, SIXTEEN_BITS), SIXTEEN_BITS),
        ((32768, 32868), (OFFSET_CT, SIXTEEN_BITS), OFFSET_CT),
        ((0, 6000), (TWELVE_BITS,), TWELVE_BITS),
        ((0, 60000), (TWELVE_BITS,), SIXTEEN_BITS),
        ((0, 16000), (TWELVE_BITS,), SIXTEEN_BITS),
        ((0, 1000), (SIXTEEN_BITS,), SIXTEEN_BITS),
        ((0, 900), ((32768, 36864),), TWELVE_BITS),
        ((20000, 21000), (TWELVE_BITS,), (19968, 21248)),
        ((31744, 35839), ((-1024, 3072),), OFFSET_CT),
        ((31744, 35839), (), OFFSET_CT),
        ((0, 4000), (), None),
    ],
)
def test_an_image_takes_the_scale_that_suits_it(extent, scales, expected):
    assert scale_for(extent, stored(*scales)) == expected


@pytest.mark.parametrize("black", [0, 32768])
@pytest.mark.parametrize("spread", [1000, 4000])
def test_an_image_flatter_than_the_sources_own_has_fewer_bits(black, spread):
    scales = scale_of_source([(0, 16000), (0, 64000)] * 5)
    assert scale_for((black, black + spread), scales) == (black, black + 4096)


def test_a_new_source_keeps_the_models_scale_if_it_is_only_darker():
    assert for_new_source((0, 1024, 64), stored(TWELVE_BITS)) == (0, 4096, 64)
    assert for_new_source((0, 3072, 64), stored(SIXTEEN_BITS)) == (0, 4096, 64)
    assert for_new_source((0, 10240, 64), stored(TWELVE_BITS)) == (0, 10240, 64)
