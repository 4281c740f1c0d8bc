"""A tiny random CLIP on disk, in the layout of the hub's repositories. Its two encoders differ in every size."""

import json
import re
import string

import open_clip
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from coopkit.configs import CONFIG_DIR


def tiny_tokenizer(text=None):
    """A token for each word of `text`, by default all shipped descriptions. Other words go letter by letter."""
    text = text or " ".join(file.read_text("utf-8") for file in (CONFIG_DIR / "descriptions").glob("*.json")).lower()
    pieces = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    pieces += [f"##{piece}" for piece in pieces] + sorted({*re.findall("[a-z]+", text), "photo", "centered"})
    vocabulary = {piece: n for n, piece in enumerate(dict.fromkeys(["[unk]", *pieces]))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[unk]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["<|startoftext|>", "<|endoftext|>"])
    start, end = len(vocabulary), len(vocabulary) + 1
    tokenizer.post_processor = processors.RobertaProcessing(("<|endoftext|>", end), ("<|startoftext|>", start))
    return tokenizer


def write_tiny_clip(folder, seed=0, quick_gelu=True, text=None):
    """Returns the same model as open_clip builds it."""
    tokenizer = tiny_tokenizer(text)
    config = {
        "embed_dim": 24,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 32, "layers": 12, "width": 32, "head_width": 8, "patch_size": 8},
        "text_cfg": {
            "context_length": 77,
            "vocab_size": tokenizer.get_vocab_size(),
            "width": 16,
            "heads": 2,
            "layers": 12,
        },
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = open_clip.CLIP(**config).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if "ln_" in name or name.endswith("bias"):  # they start as ones and zeros, which would hide mistakes
                parameter.add_(0.1 * torch.randn_like(parameter))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model
