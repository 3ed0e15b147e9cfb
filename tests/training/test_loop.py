from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from fedsight.datasets.catalogue import ImageSet
from fedsight.models.classifier import ScaledHead
from fedsight.models.device import as_pixels
from fedsight.models.encoder import Preprocessing
from fedsight.training.examples import Examples
from fedsight.training.loop import TrainingOutcome, train
from fedsight.training.scoring import evaluate
from tests.training import tiny


def examples(features, labels):
    return Examples.of_features(np.array(features, np.float32), np.array(labels, np.int64))


def only(head):
    return torch.nn.Sequential(OrderedDict(head=head))


def test_one_step_by_hand():
    head = ScaledHead(2, 2)
    effort = train(
        only(head),
        examples([[3, 4]], [0]),
        tiny.TASK,
        tiny.recipe("fedavg", learning_rate=0.1, local_epochs=1),
        seed=0,
    )
    # The features become (4.8, 6.4), and the logits' gradient is (-0.5, 0.5).
    assert effort == TrainingOutcome(steps=1, loss=pytest.approx(np.log(2)))
    assert_allclose(head.weight.detach(), [[0.24, 0.32], [-0.24, -0.32]], rtol=1e-6)
    assert_allclose(head.bias.detach(), [0.05, -0.05], rtol=1e-6)


@pytest.mark.parametrize(
    ("weighted", "shares"), [(False, [3 / 4, 1 / 4, 0]), (True, [0.5, 0.5, 0])]
)
def test_a_class_weighted_loss_counts_the_sites_classes_alike(weighted, shares):
    head = ScaledHead(2, 3)
    recipe = tiny.recipe("fedavg", local_epochs=1, learning_rate=1, class_weighted=weighted)
    train(only(head), examples([[1, 0]] * 4, [0, 0, 0, 1]), tiny.TASK, recipe, seed=0)
    assert_allclose(head.bias.detach(), np.array(shares) - 1 / 3, atol=1e-6)


def test_answers_by_hand():
    head = torch.nn.Linear(2, 2)
    head.weight.data, head.bias.data = torch.eye(2), torch.zeros(2)
    answers = evaluate(
        only(head), examples([[np.log(3), 0]] * 3, [0, 0, 1]), tiny.TASK, batch_size=2
    )
    assert answers.loss == pytest.approx(-np.log(0.75 * 0.75 * 0.25) / 3)
    assert answers.by_class(answers.right_labels) == [2, 0]


def test_batches_are_even_and_hold_every_example_once():
    batches = examples(np.zeros((33, 1)), range(33)).batches(16, torch.device("cpu"), shuffle=True)
    labels = [batch.tolist() for _, batch in batches]
    assert [len(batch) for batch in labels] == [11, 11, 11]
    assert sorted(np.concatenate(labels)) == list(range(33))


@pytest.fixture
def views(tmp_path):
    """Return the distinct ways in which 100 loads show one picture, and its plain view."""
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    images = ImageSet((tmp_path / "a.png",), np.zeros(1, np.int64))
    preprocessing = Preprocessing(16, 16, True, "bilinear", (0.0,) * 3, (1.0,) * 3)

    def load(*augment):
        torch.manual_seed(0)
        examples, cpu = Examples.of_images(images, preprocessing, augment), torch.device("cpu")
        (batch,) = examples.load([torch.zeros(100, dtype=int)], cpu, True)
        return batch.unique(dim=0), as_pixels((preprocessing.read(p)[0] for p in images.paths), cpu)

    return load


def test_without_augmentation_training_sees_what_prediction_sees(views):
    assert torch.equal(*views())


def test_each_augmentation_does_its_own_job_and_no_other(views):
    seen, plain = views("flip")
    assert torch.equal(seen, torch.cat([plain, plain.flip(-1)]).unique(dim=0))
    seen, _ = views("greyscale")
    assert sorted(torch.equal(view[0], view[1]) for view in seen) == [False, True]
    for name in ("crop", "jitter", "rotate", "zoom", "rescale", "stain"):
        seen, _ = views(name)
        assert len(seen) > 50
        assert seen.shape[1:] == plain.shape[1:]


@pytest.mark.parametrize("base", ["fedavg", "fedsam"])
def test_one_image_trains_under_live_batchnorm(base):
    network = tiny.network(base)
    early = next(m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d))
    late = torch.nn.BatchNorm1d(6)
    network = torch.nn.Sequential(
        OrderedDict(encoder=network.encoder, late=late, head=network.head)
    )
    # Batches of two and of one. Only the late layer has nothing to average in the second.
    recipe = tiny.recipe(base, batch_size=2, local_epochs=2)
    effort = train(network, tiny.examples(3), tiny.TASK, recipe, seed=0)
    assert effort.steps == 4
    assert np.isfinite(effort.loss)
    assert (early.num_batches_tracked, late.num_batches_tracked) == (4, 2)
