"""A site's six numbers, and the match that gives it another's."""

import numpy as np
import pytest
from PIL import Image

from fedsight.algorithms.colours import colours_of, match_between, table_of

STAINED = Image.fromarray(np.random.default_rng(0).integers(90, 220, (200, 200, 3), np.uint8))


def colours(image):
    return colours_of(np.array(image.histogram()))


def test_a_match_undoes_another_stain_and_lamp():
    other = STAINED.point(table_of(((1.8, 0.1), (0.7, 0.3), (1.0, -0.1))))
    matched = other.point(table_of(match_between(colours(other), colours(STAINED))))
    assert np.abs(np.subtract(other, STAINED, dtype=int)).mean() > 20
    assert np.abs(np.subtract(matched, STAINED, dtype=int)).mean() < 2


def test_a_site_with_the_same_colours_stays_as_it_is():
    assert table_of(match_between(colours(STAINED), colours(STAINED))) == (*range(256),) * 3


def test_one_image_among_many_leaves_no_trace():
    rest = STAINED.crop((0, 1, 200, 200))
    assert np.array_equal(colours(rest), colours(STAINED))


@pytest.mark.parametrize("flat", [np.zeros(768), np.tile(np.arange(256) == 255, 3) * 9])
def test_no_pixels_or_only_white_ones_give_a_bounded_match(flat):
    for pair in (colours_of(flat), colours(STAINED)), (colours(STAINED), colours_of(flat)):
        match = match_between(*pair)
        assert all(0.33 < gain <= 3 for gain, _ in match)
        assert set(table_of(match)) <= set(range(256))
