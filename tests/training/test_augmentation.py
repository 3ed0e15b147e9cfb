"""Augmentation in batches, against torchvision's of single images."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import functional

from fedsight.datasets.catalogue import ImageSet
from fedsight.models.encoder import Preprocessing
from fedsight.training.augmentation import (
    COLOUR_CHANGES,
    augment_batch,
    crop_box,
    draw_stain,
    draw_warp,
    restain,
    warp,
)
from fedsight.training.examples import Examples

EVERYTHING = ("crop", "flip", "jitter", "greyscale", "rotate", "zoom", "stain")
CPU = torch.device("cpu")
PLAIN = Preprocessing(16, 16, True, "bilinear", (0.0,) * 3, (1.0,) * 3)


@pytest.fixture
def pixels():
    """Few levels, so that there are greys, and ties between channels."""
    torch.manual_seed(0)
    return (torch.randint(6, (9, 8, 8, 3)) / 5).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("index", "name", "neutral"),
    [(0, "brightness", 1), (1, "contrast", 1), (2, "saturation", 1), (3, "hue", 0)],
)
def test_each_colour_change_is_torchvisions(pixels, index, name, neutral):
    changes, adjust = torch.linspace(-0.4, 0.4, 9), getattr(functional, f"adjust_{name}")
    expected = [adjust(p, neutral + c) for p, c in zip(pixels, changes.tolist(), strict=True)]
    changed = COLOUR_CHANGES[index](pixels, changes.view(-1, 1, 1, 1))
    assert_close(changed, torch.stack(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("flip", transforms.RandomHorizontalFlip()),
        ("jitter", transforms.ColorJitter(0.4, 0.4, 0.4, 0.4)),
        ("greyscale", transforms.RandomGrayscale(0.1)),
    ],
)
def test_an_image_is_changed_as_often_and_as_much_as_by_torchvision(name, reference):
    torch.manual_seed(0)
    image = torch.rand(3, 1, 2)
    ours = torch.cat([augment_batch(image.expand(8, -1, -1, -1), [name]) for _ in range(75)])
    theirs = torch.stack([reference(image) for _ in range(600)])
    values = (batch.flatten(1).numpy().round(2) for batch in (ours, theirs))
    assert ks_2samp(*values, method="asymp").statistic.max() < 0.1


def test_the_batch_stays_channels_last(pixels):
    assert augment_batch(pixels, EVERYTHING).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [(200, 200), (240, 160), (60, 300)])
def test_crops_are_drawn_as_torchvision_draws_them(size):
    torch.manual_seed(0)
    chance, image = np.random.default_rng(0), Image.new("RGB", size)
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(500)])
    left, top, right, bottom = np.array([crop_box(*size, chance) for _ in range(500)]).T
    ours = np.stack([top, left, bottom - top, right - left], axis=1)
    assert ks_2samp(ours, theirs, method="asymp").statistic.max() < 0.1


def test_a_seed_gives_the_same_batches_however_many_threads_read(shapes, monkeypatch):
    paths = tuple(sorted(shapes.rglob("*.png"))[:24])
    examples = Examples.of_images(ImageSet(paths, np.zeros(24, np.int64)), PLAIN, EVERYTHING)

    def epoch(seed, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        torch.manual_seed(seed)
        return torch.cat([inputs for inputs, _ in examples.batches(8, CPU, shuffle=True)])

    assert torch.equal(epoch(0, threads=1), epoch(0, threads=8))
    assert not torch.equal(epoch(0, threads=1), epoch(1, threads=1))


def test_a_replaced_file_is_decoded_anew(tmp_path):
    path = tmp_path / "a.png"
    examples = Examples.of_images(ImageSet((path,), np.zeros(1, np.int64)), PLAIN)
    for side, colour, value in ((8, "black", 0), (80, "white", 1)):
        Image.new("RGB", (side, side), colour).save(path)
        ((inputs, _),) = examples.batches(1, CPU)
        assert inputs.unique().tolist() == [value]


def test_a_seed_keeps_the_pixels_of_the_first_four_augmentations(pixels):
    torch.manual_seed(1)
    means = augment_batch(pixels, ("flip", "jitter", "greyscale"))[:, 0, 0].mean(1)
    released = [0.4723, 0.3144, 0.5723, 0.4153, 0.5415, 0.4603, 0.5784, 0.4259, 0.6754]
    assert means.tolist() == pytest.approx(released, abs=1e-4)


@pytest.mark.parametrize("quarters", range(4))
def test_quarter_turns_move_whole_pixels(pixels, quarters):
    turned = warp(pixels, torch.full((9,), quarters * torch.pi / 2), torch.ones(9))
    assert_close(turned, pixels.rot90(quarters, (2, 3)), rtol=0, atol=1e-5)


def test_a_slope_is_turned_and_stretched_by_the_formula():
    y, x = torch.meshgrid(*[torch.linspace(-0.5, 0.5, 21)] * 2, indexing="ij")
    warped = warp((0.5 + x).expand(1, 3, -1, -1), torch.tensor([0.3]), torch.tensor([1.5]))
    assert_close(warped[0, 0], 0.5 + (x * np.cos(0.3) - y * np.sin(0.3)) / 1.5)


def test_zooming_out_shows_mirror_images(pixels):
    tiled = np.pad(pixels, [(0, 0), (0, 0), (4, 4), (4, 4)], "symmetric")
    expected = torch.nn.functional.avg_pool2d(torch.from_numpy(tiled), 2)
    assert_close(warp(pixels, torch.zeros(9), torch.full((9,), 0.5)), expected)


def test_no_corner_is_blank():
    plain = torch.full((200, 3, 8, 8), 0.7)
    assert_close(augment_batch(plain, ("rotate", "zoom")), plain)


def test_rescaling_shows_detail_that_is_too_fine_for_the_models_input(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (32, 16))
    Image.fromarray(stripes).save(tmp_path / "stripes.png")
    images = ImageSet((tmp_path / "stripes.png",), np.zeros(1, int), np.zeros(1, int))

    def most_contrast(name):
        torch.manual_seed(0)
        examples = Examples.of_images(images, PLAIN, [name])
        (views,) = examples.load([torch.zeros(50, dtype=int)], CPU, True)
        return views.std(dim=(1, 2, 3)).max()

    assert most_contrast("zoom") < 0.05 < 0.2 < most_contrast("rescale")


def test_angles_and_zooms_cover_their_ranges_and_only_when_asked():
    torch.manual_seed(0)
    angles, zooms = draw_warp(5000, ("rotate", "zoom"))
    shares = torch.tensor([0, 0.5, 1])
    assert_close(angles.quantile(shares) / torch.pi, 2 * shares, rtol=0, atol=0.03)
    assert zooms.quantile(shares).tolist() == pytest.approx([0.4, 0.6**0.5, 1.5], abs=0.02)
    assert draw_warp(9, ["rotate"])[1].unique().tolist() == [1]
    assert draw_warp(9, ["zoom"])[0].unique().tolist() == [0]


def test_a_stain_by_hand():
    pixel = torch.tensor([0.5, 0.25, 0.8]).view(1, 3, 1, 1)
    matrix = torch.tensor([[[2.0, 0, 0], [1, 1, 0], [0, 0, 1]]])
    # Adding densities multiplies the shares of light that get through.
    stained = restain(pixel, matrix, torch.tensor([[1, 1, 2]]).log())
    assert stained.flatten().tolist() == pytest.approx([0.5**2, 0.5 * 0.25, 0.8 / 2])


def test_stains_are_neutral_on_average_and_keep_pixels_in_range(pixels):
    torch.manual_seed(0)
    matrices, shifts = draw_stain(5000)
    assert_close(matrices.median(0).values, torch.eye(3), rtol=0, atol=0.05)
    assert_close(shifts.mean(0), torch.zeros(3), rtol=0, atol=0.01)
    stained = restain(pixels, matrices[:9], shifts[:9])
    assert 0 <= stained.min() < stained.max() <= 1
