"""Backbones that transformers, open_clip and timm load, against those libraries' own results."""

import json
import subprocess
import sys
from copy import deepcopy

import open_clip
import pytest
import sentencepiece
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

from coopkit.backbones import FeatureCache, Images, load_backbone, plain
from coopkit.clip import int8
from coopkit.clip.pooling import pool
from coopkit.trainers.parts.low_rank import TunedEncoder
from coopkit.utils.errors import ConfigError, DataError, ModelError
from support.tiny_backbones import write_dinov2, write_siglip, write_tokenizer, write_transformers_model
from support.tiny_hub import tiny_hub

TEXTS = ["a photo of a dog.", "a large tiger shark in the sea", "cat"]
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
VIT = SMALL | {"image_size": 32, "patch_size": 8}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def pixels_for(backbone, count=3):
    return torch.randn(count, 3, backbone.image_size, backbone.image_size, generator=torch.Generator().manual_seed(0))


def squashing():
    return hf.ViTImageProcessorPil(size={"height": 32, "width": 32})


@pytest.fixture(scope="session")
def vits(tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("vits")
    models = {"siglip": write_siglip(folder / "siglip"), "dinov2": write_dinov2(folder / "dinov2")}
    return {name: (str(folder / name), model) for name, model in models.items()} | {"clip": (tiny_backbone, None)}


@pytest.fixture(params=["siglip", "dinov2", "clip"])
def name(request, vits):
    return vits[request.param][0]


def assert_pools(images, states, others):
    """`states` are those after each block, where `others` tokens come before the patches."""
    expected = [pool(x[:, others:]) for x in (states[-1], states[0])]
    assert_close(images.pooled([len(states), 1]), torch.stack(expected, dim=1))


def test_siglip(vits):
    folder, model = vits["siglip"]
    backbone = load_backbone(folder)
    assert (backbone.offers, backbone.resize, backbone.interpolation) == ({"text", "layers"}, "squash", "bilinear")
    assert (backbone.mean, backbone.std, backbone.image_size) == ((0.5,) * 3, (0.5,) * 3, 32)
    images = Images(backbone, pixels_for(backbone))
    tokens = hf.PreTrainedTokenizerFast.from_pretrained(folder)(TEXTS, padding="max_length", max_length=64).input_ids
    theirs = model(torch.tensor(tokens), images.pixels, output_hidden_states=True)
    assert_pools(images, theirs.vision_model_output.hidden_states[1:], others=0)
    cosines = images.features @ backbone.encode_text([text.title() for text in TEXTS]).T
    assert_close(backbone.logit_scale * cosines + backbone.logit_bias, theirs.logits_per_image)


def test_dinov2(vits):
    folder, model = vits["dinov2"]
    backbone = load_backbone(folder)
    assert (backbone.offers, backbone.resize, backbone.image_size) == ({"layers"}, "crop", 28)
    assert (backbone.mean, backbone.depth, backbone.width) == ((0.485, 0.456, 0.406), 12, 24)
    images = Images(backbone, pixels_for(backbone))
    theirs = model(images.pixels, output_hidden_states=True)
    assert_pools(images, theirs.hidden_states[1:], others=1)
    assert_close(images.raw_features, theirs.pooler_output)
    assert_close(Images(backbone, images.pixels).raw_features, theirs.pooler_output)
    with pytest.raises(ConfigError, match="no text encoder"):
        backbone.encode_text(TEXTS)


def test_clip_pools_its_blocks_too(tiny_clip, tiny_open_clip):
    images = Images(tiny_clip, pixels_for(tiny_clip))
    theirs = tiny_open_clip.visual.forward_intermediates(images.pixels, output_fmt="NLC", output_extra_tokens=True)
    parts = zip(theirs["image_intermediates_prefix"], theirs["image_intermediates"], strict=True)
    assert_pools(images, [torch.cat(tokens, dim=1) for tokens in parts], others=1)
    assert_close(images.raw_features, theirs["image_features"])
    with pytest.raises(ValueError, match="12 blocks"):
        images.pooled([13])


@pytest.mark.parametrize(
    ("config", "settings", "others"),
    [
        ("DINOv3ViTConfig", VIT | {"num_register_tokens": 4}, 5),
        ("Dinov2WithRegistersConfig", VIT | {"use_swiglu_ffn": True}, 5),
        ("ViTConfig", VIT, 1),
        ("BeitConfig", VIT | {"use_relative_position_bias": True}, 1),
        ("ResNetConfig", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}, None),
        ("ConvNextConfig", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]}, None),
        (
            "SwinConfig",
            {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
            None,
        ),
    ],
)
def test_other_image_models_of_transformers(tmp_path, config, settings, others):
    model = write_transformers_model(tmp_path, getattr(hf, config)(**settings), squashing())
    backbone = load_backbone(str(tmp_path))
    images = Images(backbone, pixels_for(backbone))
    theirs = model(images.pixels, output_hidden_states=True)
    assert backbone.offers == ({"layers"} if others else set())
    if others:
        assert_pools(images, theirs.hidden_states[1:], others)
        assert_tunes(backbone)
    assert_close(images.raw_features, theirs.pooler_output.flatten(1))
    assert_near(Images(load_backbone(str(tmp_path), dtype=torch.bfloat16), images.pixels).features, images.features)


def assert_near(rounded, exact):
    assert rounded.dtype == torch.float32
    assert 1e-5 < (rounded - exact).norm(dim=-1).max() < 0.1


def test_a_classifier_in_several_files_gives_its_class_token(tmp_path):
    model = hf.ViTForImageClassification(hf.ViTConfig(**VIT)).eval().requires_grad_(False)
    model.save_pretrained(tmp_path, max_shard_size="20KB"), squashing().save_pretrained(tmp_path)
    images = Images(load_backbone(str(tmp_path)), torch.randn(2, 3, 32, 32))
    assert_close(model.classifier(images.raw_features), model(images.pixels).logits)


def test_siglip_2_naflex(tmp_path):
    text = SMALL | {"vocab_size": write_tokenizer(tmp_path), "bos_token_id": None, "eos_token_id": None}
    config = hf.Siglip2Config(text_config=text, vision_config=SMALL | {"num_patches": 16, "patch_size": 8})
    processor = hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    model, backbone = write_transformers_model(tmp_path, config, processor), load_backbone(str(tmp_path))
    picture = torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    theirs = model.get_image_features(**processor(picture.numpy(), return_tensors="pt")).pooler_output
    assert_close(Images(backbone, picture[None] / 127.5 - 1).raw_features, theirs)


def test_a_text_encoder_that_masks_its_padding(tmp_path):
    config = hf.ChineseCLIPConfig(text_config=SMALL | {"vocab_size": write_tokenizer(tmp_path)}, vision_config=VIT)
    model, backbone = write_transformers_model(tmp_path, config, squashing()), load_backbone(str(tmp_path))
    pixels, tokenizer = pixels_for(backbone), hf.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    theirs = model(**tokenizer(TEXTS, padding=True, return_tensors="pt"), pixel_values=pixels).logits_per_image
    assert_close(backbone.logit_scale * Images(backbone, pixels).features @ backbone.encode_text(TEXTS).T, theirs)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("test_vit", {"img_size": 32, "patch_size": 8}),
        ("vit_small_patch16_dinov3", {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}),
        ("eva02_tiny_patch14_224", {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3}),
        ("test_convnext", {}),
    ],
)
def test_timm(tmp_path, architecture, arguments):
    model = timm.create_model(architecture, num_classes=5, **arguments).eval().requires_grad_(False)
    preprocessing = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3], "crop_mode": "squash"}
    config = {"architecture": architecture, "num_classes": 5, "model_args": arguments, "pretrained_cfg": preprocessing}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    backbone = load_backbone(str(tmp_path))
    assert (backbone.image_size, backbone.mean, backbone.resize) == (32, (0.1, 0.2, 0.3), "squash")
    pixels = pixels_for(backbone)
    assert_close(Images(backbone, pixels).raw_features, model.forward_head(model.forward_features(pixels), True))
    assert backbone.offers == ({"layers"} if arguments else set())
    if arguments:
        assert_tunes(backbone)


@pytest.mark.parametrize(
    ("vision", "text"),
    [
        ({"timm_model_name": "test_vit", "timm_pool": "token", "image_size": 160}, {"no_causal_mask": True}),
        ({"image_size": 32, "patch_size": 8, "layers": 3, "width": 16, "head_width": 8, "pool_type": "avg"}, {}),
    ],
)
def test_open_clip(tmp_path, vision, text):
    text = text | {"context_length": 16, "width": 16, "heads": 2, "layers": 2}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text, "init_logit_bias": -10}
    model = open_clip.CustomTextCLIP(**config).eval().requires_grad_(False)
    settings = {"model_cfg": config | {"custom_text": True}, "preprocess_cfg": {"resize_mode": "squash"}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(settings))
    torch.save({"model_state_dict": model.state_dict()}, tmp_path / "epoch_3.pt")
    backbone = load_backbone(str(tmp_path / "epoch_3.pt"))
    assert (backbone.offers, backbone.resize, backbone.logit_bias) == ({"text", "layers"}, "squash", -10)
    pixels = pixels_for(backbone)
    assert_close(Images(backbone, pixels).raw_features, model.encode_image(pixels))
    assert_close(backbone.encode_text(TEXTS), model.encode_text(open_clip.tokenize(TEXTS, 16), normalize=True))
    assert_tunes(backbone)
    with pytest.raises(DataError, match="longer than the 16 tokens"):
        backbone.encode_text(["dog " * 20])


def test_open_clip_with_a_text_encoder_and_tokenizer_from_other_folders(tmp_path):
    bert = tmp_path / "bert"
    hf.BertConfig(**SMALL, vocab_size=(size := write_tokenizer(bert)), pad_token_id=size - 2).save_pretrained(bert)
    text = {"hf_model_name": str(bert), "hf_tokenizer_name": str(bert), "hf_pooler_type": "mean_pooler"}
    vision = {"image_size": 32, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text | {"hf_model_pretrained": False}}
    model = open_clip.CustomTextCLIP(**config).eval().requires_grad_(False)
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    theirs = model.encode_text(open_clip.tokenizer.HFTokenizer(str(bert))(TEXTS), normalize=True)
    assert_close(load_backbone(str(tmp_path)).encode_text(TEXTS), theirs)

    (bert / "config.json").write_text('{"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config"}}')
    with pytest.raises(ModelError, match="run code"):
        load_backbone(str(tmp_path), dtype=torch.bfloat16).encode_text(TEXTS)


def tuned(backbone, first=1):
    encoder = TunedEncoder(backbone, first, rank=2)
    for name, parameter in encoder.named_parameters():
        if name.endswith("up"):
            parameter.data.normal_(std=0.1)
    return encoder


def assert_tunes(backbone):
    """Every update takes part, and cached activations of the lower blocks change nothing."""
    encoder, images, layers = tuned(backbone), Images(backbone, pixels_for(backbone)), [1, backbone.depth]
    results = []
    for keep in (False, True, True):
        features, pooled = encoder(images, layers, keep)
        results.append((features, pooled, torch.autograd.grad(features.sin().sum(), list(encoder.parameters()))))
    assert len(encoder.kept) == len(images)
    assert all(gradient.any() for gradient in results[0][2])
    assert_close(results[1:], results[:1] * 2)
    assert_close(pooled[:, 0], images.pooled([1])[:, 0])


def test_tuning(name):
    assert_tunes(load_backbone(name))


def test_tuning_equals_a_change_of_the_librarys_weights(vits):
    folder, model = vits["dinov2"]
    backbone, model = load_backbone(folder), deepcopy(model)
    encoder, images = tuned(backbone, first=10), Images(backbone, pixels_for(backbone))
    assert [len(block) for block in encoder.values()] == [6, 6]
    for block in encoder.values():
        for update in block.values():
            (weight,) = (p for p in model.parameters() if torch.equal(p, update.frozen.weight))
            weight += update.up.detach() @ update.down.detach()
    assert_close(encoder(images).features, model(images.pixels).pooler_output)
    assert_close(images.raw_features, vits["dinov2"][1](images.pixels).pooler_output)


def test_bf16_and_8_bits_stay_near(name):
    exact = Images(backbone := load_backbone(name), pixels_for(backbone))
    assert_near(Images(load_backbone(name, dtype=torch.bfloat16), exact.pixels).features, exact.features)
    if int8.supported(backbone.device):
        with torch.no_grad(), int8.products():
            assert_near(Images(backbone, exact.pixels).features, exact.features)


@pytest.mark.parametrize("name", ["siglip", "clip"], indirect=True)
def test_a_plain_pass_is_traced_for_any_batch_size(name):
    backbone, rounding = load_backbone(name), load_backbone(name, dtype=torch.bfloat16)
    pixels, exact, encoder = pixels_for(backbone, 5), tuned(backbone, 10), tuned(rounding, 10)
    encoder.load_state_dict(exact.state_dict())

    class Model(torch.nn.Module):
        def forward(self, pixels):
            return tuple(encoder(Images(rounding, pixels), [4]))

    with plain():
        Model()(pixels)
        program = torch.export.export(Model(), (pixels[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert "mkldnn" not in str(program.graph)
    assert_close(program.module()(pixels), tuple(exact(Images(backbone, pixels), [4])))


def test_the_last_block_computes_only_what_is_read(vits):
    def tokens_multiplied(name, layers):
        backbone, counts = load_backbone(vits[name][0]), []
        hooks = [
            linear.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
            for linear in backbone.visual.linears(11).values()
        ]
        Images(backbone, pixels_for(backbone)).pooled(layers)
        for hook in hooks:
            hook.remove()
        return counts

    assert tokens_multiplied("dinov2", [11]) == [17, 17, 17, 1, 1, 1]
    assert tokens_multiplied("dinov2", [12]) == [17] * 6
    assert tokens_multiplied("siglip", [11]) == [16] * 6


def test_the_same_pictures_for_another_backbone(vits):
    siglip, dinov2, clip = (load_backbone(vits[name][0]) for name in ("siglip", "dinov2", "clip"))

    def normalised(pictures, backbone):
        return (pictures - torch.tensor(backbone.mean)[:, None, None]) / torch.tensor(backbone.std)[:, None, None]

    pictures = torch.rand(2, 3, 32, 32)
    images = Images(siglip, normalised(pictures, siglip))
    assert images.on(siglip) is images
    assert_close(images.on(clip).pixels, normalised(pictures, clip))
    smaller = F.interpolate(pictures, 28, mode="bicubic", antialias=True)
    assert_close(images.on(dinov2).features, Images(dinov2, normalised(smaller, dinov2)).features)


def test_long_texts_and_special_tokens(vits):
    backbone = load_backbone(vits["siglip"][0])
    with pytest.raises(DataError, match="longer than the 64 tokens"):
        backbone.encode_text(["cat", "dog " * 64])
    assert torch.equal(backbone.encode_text(["dog " * 99], truncate=True), backbone.encode_text(["dog " * 63]))
    backbone.free_text()
    assert torch.equal(backbone.encode_text(["<|endoftext|>"]), backbone.encode_text(["< | endoftext | >"]))


def test_siglips_sentencepiece_file_comes_first(tmp_path):
    model = write_siglip(tmp_path)
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "tokenizer", model_type="char", minloglevel=2, **ids
    )
    tokens = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("a dog")
    theirs = model.get_text_features(torch.tensor([[*tokens, 1] + [0] * (63 - len(tokens))])).pooler_output
    assert_close(load_backbone(str(tmp_path)).encode_text(["A Dog"], normalize=False), theirs)


def test_images_need_no_tokenizer(tmp_path):
    write_siglip(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    backbone = load_backbone(str(tmp_path))
    assert Images(backbone, pixels_for(backbone)).features.shape == (3, 32)
    with pytest.raises(ModelError, match="has no tokenizer"):
        backbone.encode_text(TEXTS)


HITS = """
import sys, torch
from coopkit.backbones import FeatureCache, Images, load_backbone
torch.set_num_threads(int(sys.argv[2]))
backbone = load_backbone(sys.argv[1], cache=(cache := FeatureCache(1)))
print((Images(backbone, torch.ones(1, 3, 32, 32), cache).features @ backbone.encode_text(["dog"]).T).item())
print("transformers" in sys.modules)
"""


def test_a_run_that_only_hits_the_cache_loads_no_library(vits):
    folder, cache = vits["siglip"][0], FeatureCache(1)
    backbone = load_backbone(folder, cache=cache)
    cosine = Images(backbone, torch.ones(1, 3, 32, 32), cache).features @ backbone.encode_text(["dog"]).T
    printed = subprocess.check_output([sys.executable, "-c", HITS, folder, str(torch.get_num_threads())], text=True)
    assert printed.split() == [str(cosine.item()), "False"]


def test_the_fingerprint_follows_the_weights(vits, tmp_path):
    write_dinov2(tmp_path / "same"), write_dinov2(tmp_path / "other", seed=1)
    same, other = (load_backbone(str(tmp_path / name)).fingerprint for name in ("same", "other"))
    assert same == load_backbone(vits["dinov2"][0]).fingerprint != other


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "theirs", "auto_map": {"AutoModel": "code.Model"}}, "runs no code"),
        ("config.json", {"model_type": "bert"}, "neither an image encoder nor"),
        ("config.json", {"num_hidden_layers": 13}, "the weights lack"),
        ("config.json", {"hidden_size": 12}, "Cannot use the backbone"),
        ("preprocessor_config.json", {"crop_size": {"height": 28, "width": 14}}, "only square"),
        ("preprocessor_config.json", None, "how to prepare images"),
        ("model.safetensors", None, "holds none of"),
    ],
)
def test_what_is_refused(tmp_path, file, change, cause):
    write_dinov2(tmp_path)
    if change:
        (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    else:
        (tmp_path / file).unlink()
    with pytest.raises(ModelError, match=cause):
        load_backbone(str(tmp_path))


def test_clips_weights_under_model_state_dict(open_clip_folder, tiny_clip):
    state = load_file(open_clip_folder / "open_clip_model.safetensors")
    torch.save({"model_state_dict": state, "epoch": 3}, open_clip_folder / "best.pt")
    assert load_backbone(str(open_clip_folder / "best.pt")).fingerprint == tiny_clip.fingerprint


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_download_is_announced_and_the_hub_is_asked_once(tmp_path, monkeypatch, caplog, is_mirror):
    write_siglip(tmp_path / "siglip")
    with tiny_hub(monkeypatch, tmp_path / "cache") as hub, caplog.at_level("INFO", "coopkit"):
        hub.repositories["some/siglip"], hub.is_mirror = tmp_path / "siglip", is_mirror
        load_backbone("some/siglip")
        size = (tmp_path / "siglip" / "model.safetensors").stat().st_size
        assert f"Downloading model.safetensors of some/siglip ({size / 1e6:.2f}MB)" in caplog.text
        hub.requests.clear()
        assert load_backbone("some/siglip").encode_text(TEXTS).shape == (3, 32)
        assert hub.requests == []


def test_timms_cached_files_are_enough_offline(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(
        '{"architecture": "test_vit", "pretrained_cfg": {"input_size": [3, 160, 160]}}'
    )
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "model.safetensors")
    with tiny_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories = {"some/asked": tmp_path, "some/cached": tmp_path}
        fingerprint = load_backbone("some/asked").fingerprint
        hf_hub_download("some/cached", "config.json"), hf_hub_download("some/cached", "model.safetensors")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert [load_backbone(name).fingerprint for name in hub.repositories] == [fingerprint] * 2


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with tiny_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["some/llama"] = tmp_path
        with pytest.raises(ModelError, match="neither an image encoder"):
            load_backbone("some/llama")
        assert "model.safetensors" not in hub.requests


@pytest.mark.weights
def test_real_dinov2():
    backbone = load_backbone("facebook/dinov2-small")
    pixels = F.interpolate(torch.randn(2, 3, 9, 9, generator=torch.Generator().manual_seed(0)), 224, mode="bicubic")
    with torch.no_grad():
        theirs = hf.AutoModel.from_pretrained("facebook/dinov2-small")(pixels).pooler_output
    assert (Images(backbone, pixels).features - F.normalize(theirs)).norm(dim=-1).max() < 1e-4
