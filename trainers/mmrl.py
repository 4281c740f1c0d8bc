"""MMRL: multi-modal representation learning (arXiv 2503.08497), and MMRL++ (arXiv 2505.10088)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import Encoder, Images
from coopkit.clip.kernels import additive_mask
from coopkit.clip.transformer import Transformer
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.parts.anchored import AnchoredMethod
from coopkit.trainers.parts.initial import uniform_weights
from coopkit.trainers.parts.layers import start_layer
from coopkit.trainers.parts.matching import trained_rows
from coopkit.trainers.parts.prompts import random_prompts

LAMBDAS = {  # the authors' values; other datasets use ImageNet's
    "imagenet": 0.5,
    "caltech101": 0.5,
    "oxford_pets": 0.2,
    "stanford_cars": 7.0,
    "oxford_flowers": 4.0,
    "food101": 5.0,
    "fgvc_aircraft": 6.0,
    "sun397": 6.0,
    "dtd": 6.0,
    "eurosat": 0.01,
    "ucf101": 3.0,
}
# These have ImageNet's classes, but count as other datasets.
IMAGENET_VARIANTS = ("imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r")


@TRAINER_REGISTRY.register()
class MMRL(AnchoredMethod):
    """Learned tokens are projected into the upper layers of both encoders, and produce a second image feature."""

    @dataclass(frozen=True)
    class Config:
        n_tokens: int = option(5, minimum=1)
        width: int = option(512, minimum=1)  # the width of the learned tokens
        start_layer: int = option(5, minimum=0)
        token_share: float = option(0.3, minimum=0)  # the weight of the tokens' feature in the loss and the logits
        lambda_: float | None = option(None, minimum=0)  # the weight of the regularisation towards frozen CLIP
        # MMRL++ sets the next three.
        map_rank: int = option(0, minimum=0)
        projection_rank: int = option(0, minimum=0)
        beta: float = option(1.0, minimum=0)  # the weight of a layer's own tokens against the previous layer's output

    checkpoint_name = "mmrl"
    capturable = True
    on_trained_classes: Tensor

    def build_model(self) -> None:
        options, vit, text = self.options, self.vit, self.clip.text
        # A plain list keeps these frozen layers out of the state dict.
        self.tops = [_top(encoder, start_layer(self, encoder)) for encoder in (vit, text)]
        self.tokens = random_prompts(options.n_tokens, options.width)
        self.image_maps, self.text_maps = (Maps(top, options.width, options.map_rank) for top in self.tops)
        if options.projection_rank:
            self.projection_down = uniform_weights(options.projection_rank, vit.width)
            self.projection_up = nn.Parameter(torch.zeros(vit.feature_size, options.projection_rank))
        else:
            self.projection = nn.Parameter(vit.width**-0.5 * torch.randn(vit.width, vit.feature_size))
        self.register_buffer("on_trained_classes", torch.ones(()))
        self.text = self.clip.pack(self.classes.prompts())
        self.text_states = text.states_below(self.tops[1], self.text)

    def with_tokens(self, top: Encoder, x: Tensor, tokens: Tensor, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the final states [N, Q, W] of `rows`. Each layer's `tokens` [K, W] follow the first token of `x`."""
        end, beta = 1 + tokens.shape[1], self.options.beta
        for n, (block, own) in enumerate(zip(top.transformer.blocks, tokens, strict=True)):
            own = own.expand(len(x), -1, -1)
            if n and beta != 1:
                own = x[:, 1:end].lerp(own, beta)
            x = torch.cat([x[:, :1], own, x[:, end if n else 1 :]], dim=1)
            x = Transformer([block])(x, mask, rows=rows if n == top.depth - 1 else None)
        return x

    def class_features(self) -> Tensor:
        text, top, count = self.text, self.tops[1], self.options.n_tokens
        tokens = self.text_maps(self.tokens)
        # The attention mask treats the inserted tokens like the start token.
        places = torch.arange(-count, text.tokens.shape[1], device=tokens.device).clamp(min=0)

        def encode(rows: slice) -> Tensor:
            mask = additive_mask(text.visible(rows)[:, places][:, :, places].tril(), top.dtype)
            return self.with_tokens(top, self.text_states[rows], tokens, text.end_tokens[rows] + count, mask)

        states = self.clip.text.in_chunks(encode, len(text.tokens), len(places))
        return F.normalize(top.project(states.flatten(0, 1).index_select(0, text.order)), dim=-1)

    def encode_images(self, images: Images, with_frozen: bool = False) -> Sequence[Tensor]:
        """Return normalised features [B, D] of the class token, the learned tokens and, optionally, frozen CLIP."""
        top, inputs, tokens = self.tops[0], images.tokens, self.image_maps(self.tokens)
        first = torch.arange(1 + self.options.n_tokens, device=tokens.device)

        def encode(part: slice) -> Tensor:
            x = self.vit.states_below(top, inputs[part])  # the frozen pass reuses these activations
            rows = first.expand(len(x), -1)
            states = top.norm(self.with_tokens(top, x, tokens, rows))
            pooled = [states[:, 0], states[:, 1:].mean(1)]
            if with_frozen:
                with torch.no_grad():
                    pooled.append(top.norm(top.transformer(x, rows=rows[:, :1])[:, 0]))
            return torch.stack(pooled, dim=1)

        usual, learned, *frozen = self.vit.in_chunks(encode, *inputs.shape[:2]).unbind(1)
        own = (
            top.projection + (self.projection_up @ self.projection_down).T
            if self.options.projection_rank
            else self.projection
        )
        features = [usual @ top.projection, learned @ own, *(states @ top.projection for states in frozen)]
        return [F.normalize(feature, dim=-1) for feature in features]

    def image_features(self, images: Images) -> Tensor:
        """Interpolate the two features, which is equivalent to interpolating their logits."""
        usual, learned = self.encode_images(images)
        return usual.lerp(learned, self.options.token_share * self.on_trained_classes)

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        share, weight = self.options.token_share, self.options.lambda_
        if weight is None:
            weight = LAMBDAS.get(self.classes.dataset, LAMBDAS["imagenet"])
        text, (usual, learned, frozen) = self.class_features(), self.encode_images(images, with_frozen=True)
        logits, token_logits = (self.clip.logit_scale * image @ text.T for image in (usual, learned))
        return logits.lerp(token_logits, share), {
            "ce": (1 - share) * F.cross_entropy(logits, labels),
            "token_ce": share * F.cross_entropy(token_logits, labels),
            "image": weight * (1 - (usual * frozen).sum(-1).mean()),
            "text": weight * (1 - (text * self.anchors).sum(-1).mean()),
        }

    def carried_over(self, state: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        """New classes and other datasets are scored by the class token alone."""
        trained = (trained_rows(self.classes.names, names) >= 0).all() & (self.classes.dataset not in IMAGENET_VARIANTS)
        return state | {"on_trained_classes": trained.float()}


class Maps(nn.Module):
    """An affine map for each layer of `top`. With a rank, they share one weight and each adds a low-rank update."""

    def __init__(self, top: Encoder, inputs: int, rank: int) -> None:
        super().__init__()
        first, self.rank = nn.Linear(inputs, top.width), rank
        self.weight = nn.Parameter(first.weight.detach().repeat(1 if rank else top.depth, 1, 1))
        self.bias = nn.Parameter(first.bias.detach().repeat(top.depth, 1))
        if rank:
            self.down = uniform_weights(top.depth, rank, inputs)
            self.up = nn.Parameter(torch.zeros(top.depth, top.width, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [K, inputs] to [layers, K, W]."""
        mapped = (self.weight @ tokens.T).mT + self.bias[:, None]
        return mapped + tokens @ self.down.mT @ self.up.mT if self.rank else mapped


def _top(encoder: Encoder, first: int) -> Encoder:
    """Return an encoder that shares the frozen layers from `first` on."""
    layers = Transformer(list(encoder.transformer.blocks)[first:])
    return Encoder(layers, encoder.norm, encoder.projection.detach(), encoder.dtype)
