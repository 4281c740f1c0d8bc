"""Tiny random backbones beside that of `tiny_clip`: a ResNet, and a ViT as transformers saves it."""

import json

import open_clip
import torch
from safetensors.torch import save_file

from support.tiny_clip import tiny_tokenizer


def write_tiny_resnet(folder, seed=0):
    """Give `str(folder)` as MODEL.BACKBONE.NAME. Returns the same model as open_clip builds it."""
    tokenizer = tiny_tokenizer()
    config = {
        "embed_dim": 24,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 64, "layers": [2, 1, 3, 1], "width": 4, "head_width": 16, "patch_size": None},
        "text_cfg": {"vocab_size": tokenizer.get_vocab_size(), "width": 16, "heads": 2, "layers": 12},
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = open_clip.CLIP(**config).requires_grad_(False)
        _disturb(model)
        for _ in range(30):  # batch norms learn their statistics, so that features depend on the image
            model.visual(torch.randn(4, 3, 64, 64))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def write_tiny_transformers_clip(folder, activation="quick_gelu", **preprocessing):
    """Returns transformers' model and its image processor."""
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel

    tokenizer = tiny_tokenizer()
    size = tokenizer.get_vocab_size()
    both = {"hidden_act": activation, "num_hidden_layers": 2}
    text = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
    text |= {"vocab_size": size, "bos_token_id": size - 2, "eos_token_id": size - 1}
    vision = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 3, "image_size": 28, "patch_size": 7}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = CLIPConfig(text_config=both | text, vision_config=both | vision, projection_dim=24)
        model = CLIPModel(config).eval().requires_grad_(False)
        _disturb(model)
    processor = CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28, **preprocessing)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, processor


def _disturb(model):
    """Norms and biases start as ones and zeros, which would hide mistakes."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
