"""Which training labels cross-validation doubts."""

import shutil

import pytest

from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.earlier_split import ListedImage
from fedsight.evaluation.task import Task
from fedsight.models.loading import load_encoder
from fedsight.models.spec import EncoderSpec
from fedsight.runs.mistakes import doubtful_labels
from tests.support.images import CLASSES, RESNET

TASK = Task((*CLASSES, "rare"))


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(EncoderSpec(EncoderChoice(encoder=RESNET), 32))


def listed(paths, label=None, group=""):
    return [ListedImage(str(p), label or p.parent.name, "", "train", group, "") for p in paths]


def test_a_group_cannot_vouch_for_its_own_wrong_label(shapes, encoder):
    right, wrong = listed(sorted(shapes.glob("lyon/*/*"))), sorted(shapes.glob("oslo/stripes/*"))

    def doubted(group):
        doubts, _ = doubtful_labels(right + listed(wrong, "disc", group), TASK, encoder)
        return sum("oslo" in doubt.image.path for doubt in doubts)

    assert doubted(group="") < len(wrong) / 2 < doubted(group="one patient")


def test_a_class_that_only_one_picture_has_is_not_judged(shapes, encoder, tmp_path):
    right, rare = listed(sorted(shapes.glob("lyon/*/*"))), shapes / "oslo/ring/000.png"
    copies = listed([rare, shutil.copy(rare, tmp_path)], "rare")
    doubts, judged = doubtful_labels(right + copies, TASK, encoder)
    assert judged == len(right)
    assert "rare" not in {doubt.label for doubt in doubts}
    assert doubtful_labels(copies, TASK, encoder) == ([], 0)


def test_it_encodes_only_so_many_images(shapes, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr("fedsight.runs.mistakes._MOST_TO_ENCODE", 30)
    images = listed(sorted(shapes.glob("lyon/*/*")))
    assert [doubtful_labels(images, TASK, encoder)[1] for _ in range(2)] == [30, 60]
