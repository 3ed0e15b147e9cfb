import shutil

import pytest

from fedsight.server_app.transport import PartnerTransport
from tests.support.images import write_sites
from tests.support.partners import Partners


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(PartnerTransport, "poll_seconds", 0)


@pytest.fixture(scope="package")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("partners")
    write_sites(root / "data", {"lyon": 6, "oslo": 4, "pune": 3, "rome": 3})
    write_sites(root / "anchors", {"public": 2})
    return root


@pytest.fixture
def partners(originals, tmp_path):
    """Tiny sites that allow open runs. test_private_defaults.py has sites that set nothing."""
    data = shutil.copytree(originals / "data", tmp_path / "data")
    return Partners(tmp_path / "kits", data, secure_aggregation=False, min_class_images=1)


@pytest.fixture
def model(tiny_model, partners):
    """Give every site its copy of the model, as for a site without internet."""

    def write_file(site, **keys):
        plain(site, **{"encoder": str(tiny_model)} | keys)

    plain, partners.write_file = partners.write_file, write_file
    for site in partners.names:
        write_file(site)
    return tiny_model


@pytest.fixture
def ga(model, tmp_path):
    recipe = {"model": model, "base": "fedavg", "image-size": 32, "rounds": 3}
    recipe |= {"secure-aggregation": False, "min-class-images": 1}
    return recipe | {"holdout": "rome", "out": tmp_path / "run"}


@pytest.fixture
def fedq(model, originals, tmp_path):
    recipe = {"method": "fedq", "encoders": model, "image-size": 32, "min-class-images": 1}
    return recipe | {"anchors": originals / "anchors", "out": tmp_path / "run"}
