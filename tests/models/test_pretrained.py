import shutil

import httpx
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects
from PIL import Image

from fedsight.core.errors import InputError
from fedsight.models.device import as_pixels
from fedsight.models.encoder import Encoder
from fedsight.models.hub import model_folder
from fedsight.models.loading import load_by_name
from tests.support.images import DINO, RESNET
from tests.training.tiny import PREPROCESSING


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """An oblong image, so that a wrong crop shows."""
    path = tmp_path_factory.mktemp("photo") / "photo.png"
    coarse = np.random.default_rng(0).integers(0, 256, (9, 13, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((390, 270), Image.Resampling.BICUBIC).save(path)
    return path


@torch.no_grad()
def assert_same_features(name, photo, reference, width):
    encoder = load_by_name(name)
    pixels = as_pixels(encoder.preprocessing.read(photo), encoder.device)
    features = encoder(encoder.preprocessing.normalise(pixels))
    assert features.shape == (1, encoder.width) == (1, width)
    assert torch.cosine_similarity(features, reference().flatten(1)).item() > 0.999


def test_timm_model_gives_what_timm_gives(photo):
    model = timm.create_model(f"local-dir:{model_folder(RESNET)}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = transform(Image.open(photo))[None]
    assert_same_features(RESNET, photo, lambda: model.forward_features(pixels).mean((2, 3)), 512)


@pytest.mark.parametrize(
    ("name", "width", "read"),
    [
        (DINO, 384, lambda output: output.pooler_output),
        ("microsoft/resnet-50", 2048, lambda output: output.pooler_output),
        # This checkpoint has no pooler, and transformers would make up a random one.
        ("google/vit-base-patch16-224", 768, lambda output: output.last_hidden_state[:, 0]),
    ],
)
def test_transformers_model_gives_what_transformers_gives(photo, name, width, read):
    folder = model_folder(name)
    model = transformers.AutoModel.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(Image.open(photo), return_tensors="pt")
    assert_same_features(name, photo, lambda: read(model(**inputs)), width)
    assert load_by_name(name, image_size=64).width == width


def test_torchvision_model_gives_what_torchvision_gives(photo, tmp_path, monkeypatch):
    # timm's ResNet-18 has the same tensors, so it can fill torchvision's download cache.
    weights = torchvision.models.ResNet18_Weights.DEFAULT
    tensors = safetensors.torch.load_file(model_folder(RESNET) / "model.safetensors")
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(tensors, tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    body = torch.nn.Sequential(*list(torchvision.models.resnet18(weights=weights).children())[:-1])
    pixels = weights.transforms()(Image.open(photo))[None]
    assert_same_features("torchvision/resnet18", photo, lambda: body.eval()(pixels), 512)


def test_a_folder_is_the_same_encoder_as_its_name():
    by_name, by_folder = load_by_name(RESNET, 32), load_by_name(str(model_folder(RESNET)), 32)
    assert by_name.fingerprint == by_folder.fingerprint


def test_the_fingerprint_covers_weights_and_preprocessing():
    changed = load_by_name(RESNET, 32)
    next(changed.parameters()).data[0] += 1
    encoders = (changed, load_by_name(RESNET, 32), load_by_name(RESNET, 48))
    assert len({encoder.fingerprint for encoder in encoders}) == 3


def test_a_timm_transformer_is_rebuilt_for_another_size(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    assert load_by_name(str(tmp_path), image_size=32).preprocessing.size == 32


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/resnet18.a1_in1", 'Did you mean "timm/resnet18.a1_in1k"'),
        ("torchvision/resnet-18", 'Did you mean "torchvision/resnet18"'),
        ("torchvision/resnet18.V9", "Choose one of: IMAGENET1K_V1"),
        ("resnet18", "lacks its source"),
        ("not/a/model", '"not/a/model"'),
        ("/no/such/folder", "not a folder with a config.json"),
    ],
)
def test_an_unknown_model_is_refused_with_a_hint(name, message):
    with pytest.raises(InputError, match=message):
        load_by_name(name)


def test_an_encoder_that_is_random_in_eval_mode_is_refused():
    with pytest.raises(ValueError, match="different features each time"):
        Encoder(torch.nn.Flatten(), PREPROCESSING, lambda _, images: torch.rand(len(images), 4))


def refusal(kind, status):
    request = httpx.Request("GET", "https://hub.invalid")
    return kind("refused", response=httpx.Response(status, request=request))


@pytest.mark.parametrize("failing", ["hf_hub_download", "snapshot_download"])
def test_a_gated_model_says_how_to_get_access(monkeypatch, failing):
    def refuse(*arguments, **options):
        gated = refusal(errors.GatedRepoError, 403)
        if failing == "hf_hub_download":
            raise gated
        raise errors.LocalEntryNotFoundError("no connection") from gated

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: None)
    monkeypatch.setattr(f"huggingface_hub.{failing}", refuse)
    with pytest.raises(InputError, match=r"access at https://huggingface\.co/lab/uni\. .*hf auth"):
        load_by_name("lab/uni")


def test_an_open_clip_repository_is_downloaded_without_its_code(tmp_path, monkeypatch):
    files = ("open_clip_config.json", "open_clip_pytorch_model.bin", "setup.py")

    def download_one(repository, name, revision):
        if name not in files:
            raise refusal(errors.RemoteEntryNotFoundError, 404)

    def download(repository, revision, allow_patterns):
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_one)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert sorted(path.name for path in model_folder("lab/clip").iterdir()) == list(files[:2])

    files = ("RETFound.pth",)
    with pytest.raises(InputError, match="download that, give it as --weights"):
        model_folder("lab/retina")


@pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="It downloads the missing file.")
def test_a_model_that_was_cached_without_its_preprocessing_is_completed(tmp_path, monkeypatch):
    cached = model_folder(DINO).parents[1]
    copy = shutil.copytree(cached, tmp_path / cached.name, symlinks=True)
    next(copy.glob("snapshots/*/preprocessor_config.json")).unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert model_folder(DINO).is_relative_to(tmp_path)
    assert (model_folder(DINO) / "preprocessor_config.json").exists()
