"""GPE: group-wise prompt ensemble (arXiv 2412.07077)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import Auxiliary, Images, Memory
from coopkit.clip.streams import in_parallel
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.classes import PHOTO
from coopkit.engine.options import option
from coopkit.trainers.parts.prompts import read_only_prompts

COVARIANCE_SCALE = 100  # unit features vary so little that the term has no effect at the paper's weight alone


@TRAINER_REGISTRY.register()
class GPE(Method):
    """Groups of read-only prompts are trained separately, and predict together with CLIP's own special tokens."""

    @dataclass(frozen=True)
    class Config:
        groups: int = option(2, minimum=1)
        k: int = option(9, minimum=1)  # main prompts in each group
        k_aux: int = option(6, minimum=0)  # auxiliary prompts for each group but the first
        aux_reads_input: bool = False
        modality: Literal["both", "text", "image"] = "both"
        pairing: Literal["group", "pair"] = "group"
        covariance: Literal["scaled_prompts", "prompts", "raw_prompts", "dimensions"] = "scaled_prompts"
        cov_weight: float = option(500.0, minimum=0)
        special_token: bool = True
        special_weight: float = option(1.0, minimum=0)  # in the ensemble, where each main prompt has weight 1
        ensemble: Literal["logits", "probabilities"] = "logits"

    capturable = True

    def build_model(self) -> None:
        clip, options = self.clip, self.options
        sides = [side for side in ("image", "text") if options.modality in (side, "both")]
        prompted = {side: self.vit if side == "image" else clip.text for side in sides}
        group = torch.arange(options.groups, device=clip.device)
        main_group, aux_group = group.repeat_interleave(options.k), group[1:].repeat_interleave(options.k_aux)
        self.aux_masks = (main_group[:, None] == aux_group, aux_group[:, None] == aux_group)
        self.main, self.aux = nn.ParameterDict(), nn.ParameterDict()
        for side, encoder in prompted.items():
            self.main[side] = read_only_prompts(encoder, len(main_group))
            if len(aux_group):
                self.aux[side] = read_only_prompts(encoder, len(aux_group))
        self.text_memory = clip.text.remember(clip.pack(self.classes.prompts(PHOTO)))
        votes = [options.special_weight] * options.special_token + [1.0] * len(main_group)
        self.votes = torch.tensor(votes, device=clip.device) / sum(votes)  # each member's share in the ensemble

    def image_memory(self, images: Images) -> Memory:
        """Without image prompts only the features are needed, and any backbone has those."""
        if "image" in self.main:
            return self.vit.remember(images.tokens)
        return Memory(images.features, [], torch.empty(len(images), 0))

    def read(self, side: str, memory: Memory, then: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `then` to the main prompts' features [N, groups x K, D].

        An encoder without prompts gives CLIP's feature.
        """
        if side not in self.main:
            return then(memory.features[:, None].expand(-1, self.options.groups * self.options.k, -1))
        auxiliary = Auxiliary(self.aux[side], *self.aux_masks, self.options.aux_reads_input) if self.aux else None
        return (self.vit if side == "image" else self.clip.text).read(memory, self.main[side], auxiliary, then)

    def members(self, side: str, memory: Memory) -> Tensor:
        """Return the ensemble's unit features [N, members, D], or only their mean where that gives the same logits."""
        members = self.read(side, memory, partial(F.normalize, dim=-1))
        if self.options.special_token:
            members = torch.cat([memory.features[:, None], members], dim=1)
        return (self.votes @ members)[:, None] if self.options.ensemble == "logits" else members

    def for_loss(self, features: Tensor) -> Tensor:
        """All that the loss needs of an input, in one row: its groups' unit features, and its `squared_products`."""
        options = self.options
        groups = F.normalize(features, dim=-1).unflatten(1, (options.groups, options.k))
        if options.pairing == "group":  # the mean of K x K cosines is the dot product of two means
            groups = groups.mean(2)
        return torch.cat([groups.flatten(1), squared_products(features, options.covariance)[:, None]], dim=1)

    def class_features(self) -> Tensor:
        return self.members("text", self.text_memory)

    def image_features(self, images: Images) -> Tensor:
        return self.members("image", self.image_memory(images))

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        pairs = self.clip.logit_scale * torch.einsum("bid,cjd->bijc", self.image_features(images), class_features)
        if self.options.ensemble == "logits":
            return pairs[:, 0, 0]
        return (self.votes @ (self.votes @ pairs.softmax(-1))).log()

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        options = self.options
        of_images, of_texts = in_parallel(
            lambda: self.read("image", self.image_memory(images), self.for_loss),
            lambda: self.read("text", self.text_memory, self.for_loss),
        )
        rows = {"image": of_images, "text": of_texts}
        image, text = (row[:, :-1].contiguous().unflatten(1, (options.groups, -1)) for row in rows.values())
        cosines = torch.einsum("bgd,cgd->gbc", image, text) / (options.k if options.pairing == "pair" else 1)
        logits = self.clip.logit_scale * cosines  # [groups, B, C]
        terms = {f"ce_group{n}": F.cross_entropy(group, labels) for n, group in enumerate(logits, start=1)}
        shape = (options.groups * options.k, self.clip.text.feature_size)
        for side in self.main:
            terms[f"cov_{side}"] = options.cov_weight * covariance_loss(rows[side][:, -1], *shape, options.covariance)
        return logits.mean(0), terms


def squared_products(features: Tensor, form: str) -> Tensor:
    """For features [N, K, D], return the sum of the squared off-diagonal entries of each centred Gram matrix, [N]."""
    z = features if form == "raw_prompts" else F.normalize(features, dim=-1)
    if form == "dimensions":
        z = z.mT
    size, observations = z.shape[1:]
    z = z - z.mean(-1, keepdim=True)
    gram = z.mT @ z if size > observations else z @ z.mT  # both have the same sum of squares
    return gram.square().sum((1, 2)) - z.square().sum(-1).square().sum(-1)


def covariance_loss(products: Tensor, prompts: int, dimensions: int, form: str) -> Tensor:
    """From `squared_products`: the squared off-diagonal covariances over the matrix's size, averaged over N."""
    size, observations = (dimensions, prompts) if form == "dimensions" else (prompts, dimensions)
    scale = COVARIANCE_SCALE if form == "scaled_prompts" else 1
    return scale * products.mean() / (size * max(observations - 1, 1) ** 2)
