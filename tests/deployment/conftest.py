import pytest

from tests.deployment.consortium import Consortium


@pytest.fixture
def consortium(tmp_path, shapes, tiny_model):
    """A federation of one test's own, with every site connected."""
    with Consortium(tmp_path, shapes, tiny_model) as consortium:
        consortium.start_all()
        yield consortium


@pytest.fixture
def ga(tiny_model, tmp_path):
    recipe = {
        "model": tiny_model,
        "image-size": 32,
        "tune": "full",
        "base": "fedavg",
        "head-rounds": 0,
        "rounds": 2,
    }
    return recipe | {"out": tmp_path / "run"}
