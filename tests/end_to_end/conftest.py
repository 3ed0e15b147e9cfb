import pytest

from fedsight.models.hub import model_folder
from tests.support.images import DINO, RESNET


@pytest.fixture(scope="session", autouse=True)
def models_are_downloaded():
    """Some of these tests run without a network."""
    for name in (RESNET, DINO):
        model_folder(name)


@pytest.fixture
def small(shapes):
    return ["--data", shapes, "--model", RESNET, "--image-size", 32]
