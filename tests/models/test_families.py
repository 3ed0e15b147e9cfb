"""Tiny random models of each family, saved by their own library: our features are the library's."""

import json

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
import transformers as hf
from PIL import Image
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError
from fedsight.models.device import as_pixels
from fedsight.models.encoder import pool_tokens
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from fedsight.models.transformers_models import _Features
from fedsight.training.loop import batchnorm_layers

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = LAYERS | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
TEXT = LAYERS | {"intermediate_size": 16, "vocab_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def photo(width=96, height=48):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@torch.no_grad()
def trained(model, but=None):
    """Move every weight, so that none is hidden by starting at 0 or 1."""
    torch.manual_seed(0)
    for name, values in model.named_parameters():
        if but is None or but not in name:
            values += 0.1 * torch.randn_like(values)
    # Without fitting statistics, a deep network with BatchNorm all but ignores its input.
    if layers := batchnorm_layers(model):
        for layer in layers:
            layer.momentum = 1.0
        model.train()(8 * torch.randn(16, 3, 1, 1) + 4 * torch.randn(16, 3, 32, 32))
    return model.eval()


@torch.no_grad()
def ours(folder, image, **keys):
    encoder = load_encoder(EncoderSpec(EncoderChoice(encoder=str(folder), **keys)))
    pixels = as_pixels([encoder.preprocessing.frame(image)], encoder.device)
    return encoder(encoder.preprocessing.normalise(pixels))


def assert_same(features, expected):
    # Pillow and torchvision scale an image to within a grey level of each other.
    assert (features - expected.flatten(1)).norm() < 0.005 * expected.norm()


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pooled(model, inputs):
    return getattr(model, "vision_model", model)(**inputs).pooler_output


def first_token(model, inputs):
    return model.base_model(**inputs).last_hidden_state[:, 0]


def mean_token(model, inputs):
    return model(**inputs).last_hidden_state.mean(dim=1)


def unmasked(model, inputs):
    model.config.mask_ratio = 0.0
    return first_token(model, inputs)


def vit_processor():
    return hf.ViTImageProcessor(**SQUARE)


def mobilevit():
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "image_size": 32}
    model = hf.MobileViTModel(hf.MobileViTConfig(**sizes, initializer_range=0.2))
    return trained(model), hf.MobileViTImageProcessor(**CROPPED), pooled


def efficientnet():
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
    model = hf.EfficientNetModel(hf.EfficientNetConfig(**sizes, initializer_range=0.3))
    return trained(model), hf.EfficientNetImageProcessor(**SQUARE, resample=2), pooled


def ijepa():
    return trained(hf.IJepaModel(hf.IJepaConfig(**VIT))), vit_processor(), mean_token


def vit_with_random_pooler():
    return trained(hf.ViTModel(hf.ViTConfig(**VIT)), but="pooler"), vit_processor(), first_token


# Version 0.1 gave other features for these.
CORRECTED = {
    "mobilevit": mobilevit,
    "efficientnet": efficientnet,
    "ijepa": ijepa,
    "vit-with-random-pooler": vit_with_random_pooler,
    "aimv2": lambda: (
        trained(hf.Aimv2VisionModel(hf.Aimv2VisionConfig(**VIT, use_head=False))),
        hf.CLIPImageProcessor(**CROPPED),
        mean_token,
    ),
    "levit's crop": lambda: (
        trained(hf.ViTModel(hf.ViTConfig(**VIT))),
        hf.LevitImageProcessor(**CROPPED),
        pooled,
    ),
}
FAMILIES = CORRECTED | {
    "vit-with-trained-pooler": lambda: (
        trained(hf.ViTModel(hf.ViTConfig(**VIT))),
        vit_processor(),
        pooled,
    ),
    "vit-classifier": lambda: (
        trained(hf.ViTForImageClassification(hf.ViTConfig(**VIT))),
        vit_processor(),
        first_token,
    ),
    "vit-mae": lambda: (
        trained(hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**VIT, decoder_hidden_size=16))),
        vit_processor(),
        unmasked,
    ),
    "dinov2": lambda: (
        trained(hf.Dinov2Model(hf.Dinov2Config(**VIT))),
        hf.BitImageProcessor(**CROPPED),
        pooled,
    ),
    "clip": lambda: (
        trained(hf.CLIPModel(hf.CLIPConfig(vision_config=VIT, text_config=TEXT))),
        hf.CLIPImageProcessor(**CROPPED),
        pooled,
    ),
    "siglip2-naflex": lambda: (
        trained(hf.Siglip2Model(hf.Siglip2Config(vision_config=VIT, text_config=TEXT))),
        hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=16),
        pooled,
    ),
    "convnext": lambda: (
        trained(hf.ConvNextModel(hf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4))),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
        pooled,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_transformers_model_gives_the_librarys_features(family, tmp_path):
    model, processor, features = FAMILIES[family]()
    saved(tmp_path, model, processor)
    image = photo(48, 48) if "naflex" in family else photo()
    assert_same(ours(tmp_path, image), features(model, processor(image, return_tensors="pt")))

    # Stored runs know an encoder by its fingerprint, which covers `code_id` and the preprocessing.
    encoder = load_by_name(str(tmp_path))
    assert (encoder.correction is not None) == (family in CORRECTED)
    if family in CORRECTED:
        view, extract = encoder.correction.preprocessing, encoder.correction.extract
        pixels = as_pixels([view.frame(image)], encoder.device)
        then = extract(encoder.network, view.normalise(pixels))
        with pytest.raises(AssertionError):
            assert_same(ours(tmp_path, image), then)
    else:
        assert encoder.code_id == ""


@torch.no_grad()
@pytest.mark.parametrize("family", ["ijepa", "mobilevit"])
def test_a_model_is_tried_only_once_until_its_files_change(family, tmp_path, monkeypatch):
    model, processor, _ = FAMILIES[family]()
    folder, passes = str(saved(tmp_path, model, processor)), []
    first, output = load_by_name(folder), _Features.output
    monkeypatch.setattr(_Features, "output", lambda *given: passes.append(1) or output(*given))
    again = load_by_name(folder)
    assert not passes
    for name in ("fingerprint", "width", "correction"):
        assert getattr(again, name) == getattr(first, name)
    assert torch.equal(*(each.place_on(each.device).probe() for each in (first, again)))

    torch.nn.init.constant_(next(model.parameters()), torch.nan)
    saved(tmp_path, model, processor)
    with pytest.raises(InputError, match="NaN"):
        load_by_name(folder)


def test_pooling_leaves_the_registers_out(tmp_path):
    config = hf.Dinov2WithRegistersConfig(**VIT, num_register_tokens=3)
    model, processor = trained(hf.Dinov2WithRegistersModel(config)), vit_processor()
    tokens = model(**processor(photo(), return_tensors="pt")).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 4:].mean(dim=1)], dim=1)
    assert_same(ours(saved(tmp_path, model, processor), photo(), pooling="class+mean"), expected)


def test_the_centre_is_the_middle_half_of_each_side():
    rows, columns = torch.meshgrid(torch.arange(4.0), torch.arange(4.0), indexing="ij")
    patches = torch.stack([rows**2, columns**3], dim=2).view(1, 16, 2)
    tokens = torch.cat([torch.full((1, 2, 2), 7), patches], dim=1)
    assert pool_tokens(tokens, "class+centre", 2).tolist() == [[7, 7, 2.5, 4.5]]


def test_a_class_token_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no class token"):
        ours(saved(tmp_path, *ijepa()[:2]), photo(), pooling="class")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"no place for \S*layers?\.1\."),
        ({"num_hidden_layers": 3}, r"They lack \S*layers?\.2\."),
        ({"intermediate_size": 8}, r"another shape for \S*layers?\.0\."),
        ({"auto_map": {"AutoModel": "lab.GatedViT"}}, "lab.GatedViT, and fedsight never runs"),
    ],
)
def test_a_config_of_another_model_is_refused(tmp_path, changes, message):
    saved(tmp_path, *FAMILIES["vit-classifier"]()[:2])
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        load_by_name(str(tmp_path))


def test_code_that_transformers_has_taken_in_is_not_run(tmp_path, caplog):
    saved(tmp_path, *ijepa()[:2])
    expected = ours(tmp_path, photo())
    edit_config(tmp_path, auto_map={"AutoModel": "lab.IJepaModel"})
    (tmp_path / "lab.py").write_text("raise SystemExit")
    assert_close(ours(tmp_path, photo()), expected)
    assert "lab.IJepaModel, which is not run" in caplog.text


def test_preprocessing_that_cannot_be_repeated_is_refused(tmp_path, monkeypatch):
    saved(tmp_path, *ijepa()[:2])
    kind, usual = type(vit_processor()), type(vit_processor()).preprocess

    def mirroring(self, image, **options):
        return usual(self, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), **options)

    monkeypatch.setattr(kind, "preprocess", mirroring)
    with pytest.raises(InputError, match="prepares images in a way that fedsight cannot repeat"):
        load_by_name(str(tmp_path))


def timm_folder(folder, stated=TIMM_VIT, **arguments):
    """Save a ViT whose config, like UNI's and Virchow's, does not hold all its arguments."""
    view = {"input_size": (3, 32, 32), "crop_pct": 1.0}
    options = TIMM_VIT | arguments | {"pretrained_cfg_overlay": view}
    model = trained(timm.create_model("vit_tiny_patch16_224", **options))
    save_for_hf(
        model, folder, model_args={"mlp_layer": None, "act_layer": None}, safe_serialization=True
    )
    edit_config(folder, model_args=stated)
    return model


def timm_input(model, **changes):
    view = timm.data.resolve_model_data_config(model) | changes
    return timm.data.create_transform(**view)(photo())[None]


@pytest.mark.parametrize("num_classes", [0, 5])
@torch.no_grad()
def test_a_timm_model_like_uni_needs_its_arguments(tmp_path, num_classes):
    model = timm_folder(tmp_path, init_values=1e-5, num_classes=num_classes)
    with pytest.raises(InputError, match=r"no place for blocks\.0\.ls1\.gamma, .* init_values"):
        load_by_name(str(tmp_path))

    colours = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.3, 0.1)}
    expected = model.forward_features(timm_input(model, **colours))[:, 0]
    assert_same(ours(tmp_path, photo(), arguments={"init_values": 1e-5}, **colours), expected)


@torch.no_grad()
def test_a_timm_model_like_virchow2_needs_its_layers_and_a_pooling(tmp_path):
    stated = TIMM_VIT | {"reg_tokens": 4, "global_pool": "", "num_classes": 0}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    model = timm_folder(tmp_path, stated, **stated | layers)
    arguments = {"mlp_layer": "SwiGLUPacked", "act_layer": "torch.nn.SiLU"}
    with pytest.raises(InputError, match=r"another shape for blocks\.0\.mlp\.fc2\.weight"):
        load_by_name(str(tmp_path))
    with pytest.raises(InputError, match="Set pooling"):
        ours(tmp_path, photo(), arguments=arguments)

    tokens = model(timm_input(model))
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(dim=1)], dim=1)
    assert_same(ours(tmp_path, photo(), arguments=arguments, pooling="class+mean"), expected)


def test_a_timm_folder_cannot_leave_the_encoder_random(tmp_path):
    tensors = timm_folder(tmp_path).state_dict()
    renamed = {f"backbone.{name}": tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(renamed, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="They lack cls_token, pos_embed"):
        load_by_name(str(tmp_path))


def test_each_option_changes_the_fingerprint(tmp_path):
    timm_folder(tmp_path)
    options = [{"arguments": {"act_layer": "relu"}}, {"pooling": "mean"}, {"mean": (0, 0, 0)}, {}]
    choices = [EncoderChoice(encoder=str(tmp_path), **keys) for keys in options]
    assert len({load_encoder(EncoderSpec(choice)).fingerprint for choice in choices}) == 4


@pytest.mark.parametrize("name", ["checkpoint_path", "pretrained_cfg_overlay", "cache_dir"])
def test_an_argument_cannot_name_a_file(tmp_path, name):
    timm_folder(tmp_path)
    with pytest.raises(InputError, match=f"and {name} does not"):
        ours(tmp_path, photo(), arguments={name: "other.pt"})


OPEN_CLIP_HALVES = {
    "bioclip": {"layers": 2, "width": 16, "head_width": 8, "patch_size": 8, "image_size": 32},
    "biomedclip": {
        "timm_model_name": "test_vit",
        "timm_pool": "",
        "timm_proj": "linear",
        "image_size": 160,
    },
}


def open_clip_folder(folder, layout):
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    sizes = {"embed_dim": 12, "vision_cfg": OPEN_CLIP_HALVES[layout], "text_cfg": text}
    sizes["quick_gelu"] = True
    config = {"model_cfg": sizes, "preprocess_cfg": {"mean": [0.3, 0.4, 0.5], "std": [0.2] * 3}}
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    tensors = trained(open_clip.CLIP(**sizes)).state_dict()
    torch.save(tensors, folder / "open_clip_pytorch_model.bin")
    return config


@pytest.mark.parametrize("layout", OPEN_CLIP_HALVES)
@torch.no_grad()
def test_an_open_clip_model_gives_the_librarys_features(tmp_path, layout):
    config = open_clip_folder(tmp_path, layout)
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}")

    # BiomedCLIP's text half is another repository's model, which an encoder does not need.
    config["model_cfg"]["text_cfg"] = {"hf_model_name": "no/such-model"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    assert_same(ours(tmp_path, photo()), model.eval().encode_image(transform(photo())[None]))
