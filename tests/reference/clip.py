"""CLIP as the CoOp family runs it: open_clip's layers, 77 tokens a text, full masks, and every token in every layer.

It shares one thing with coopkit, the attention kernel, so that benchmarks compare like with like. The tests check that
kernel, and these encoders, against open_clip's own forward pass.
"""

import json

import open_clip
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from coopkit.clip.kernels import attention


def tokenize(tokenizer, texts, length=77):
    """[C, 77] ids, padded with zeros."""
    tokens = torch.zeros(len(texts), length, dtype=torch.long)
    for row, text in zip(tokens, texts, strict=True):
        ids = [tokenizer.start, *tokenizer(text), tokenizer.end]
        row[: len(ids)] = torch.tensor(ids)
    return tokens


def block(layer, x, visible=None):
    """One residual block. `visible` is boolean, [L, L] or [N, L, L]."""
    attn = layer.attn
    qkv = F.linear(layer.ln_1(x).to(attn.in_proj_weight.dtype), attn.in_proj_weight, attn.in_proj_bias)
    q, k, v = qkv.unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
    mask = None if visible is None else torch.where(visible, 0.0, -torch.inf).to(q.dtype).unsqueeze(-3)
    x = x + attn.out_proj(attention(q * q.shape[-1] ** -0.5, k, v, mask).transpose(1, 2).flatten(2))
    return x + layer.mlp(layer.ln_2(x).to(q.dtype))


def causal(tokens):
    return torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).tril()


def encode_text(model, tokens, embeddings=None, deep=()):
    """Features [C, D], not normalised. `embeddings` [C, 77, W] stand in for those of `tokens`."""
    x = (model.token_embedding(tokens) if embeddings is None else embeddings) + model.positional_embedding
    for n, layer in enumerate(model.transformer.resblocks):
        if 1 <= n <= len(deep):
            prompts = deep[n - 1].expand(len(x), -1, -1)
            x = torch.cat([x[:, :1], prompts, x[:, 1 + prompts.shape[1] :]], dim=1)
        x = block(layer, x, causal(tokens))
    return model.ln_final(x)[torch.arange(len(x)), tokens.argmax(-1)] @ model.text_projection


def with_context(model, tokens, context):
    """The embeddings of `tokens`, with `context` ([M, W] or [C, M, W]) after the start token."""
    x = model.token_embedding(tokens)
    return torch.cat([x[:, :1], context.expand(len(x), -1, -1), x[:, 1 + context.shape[-2] :]], dim=1)


def embed_image(model, pixels):
    visual = model.visual
    x = visual.conv1(pixels.to(visual.conv1.weight.dtype)).flatten(2).mT.float()
    return torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], dim=1) + visual.positional_embedding


def encode_image(model, pixels, prompts=()):
    """Features [B, D], not normalised. `prompts` has a [K, W] tensor for each of the first layers."""
    visual = model.visual
    x = embed_image(model, pixels)
    length = x.shape[1]
    if len(prompts):
        x = torch.cat([x, prompts[0].expand(len(x), -1, -1)], dim=1)
    x = visual.ln_pre(x)
    for n, layer in enumerate(visual.transformer.resblocks):
        if 1 <= n < len(prompts):
            x = torch.cat([x[:, :length], prompts[n].expand(len(x), -1, -1)], dim=1)
        x = block(layer, x)
    return visual.ln_post(x[:, 0]) @ visual.proj


def unit(features):
    return features / features.norm(dim=-1, keepdim=True)


def load_open_clip(files, dtype=torch.float32):
    """Matrix products in `dtype`, with the weights converted once; the residual stream and the norms stay fp32."""
    model = open_clip.CLIP(**json.loads(files.config.read_text())["model_cfg"]).eval().requires_grad_(False)
    model.load_state_dict(load_file(files.weights))
    for name, parameter in model.named_parameters():
        if any(part in name for part in (".attn.", ".mlp.", "visual.conv1.")):
            parameter.data = parameter.data.to(dtype)
    return model
