"""DZGCoOp: dual-branch deep prompts guided by zero-shot CLIP."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.options import option
from coopkit.trainers.parts.deep import guided_features, prompted_features, visual_prompts
from coopkit.trainers.parts.guidance import mean_kl, semantic_anchors
from coopkit.trainers.parts.prompts import gaussian_weights, layer_prompts, phrase_prompts, random_prompts

# The Gaussian's mean and standard deviation, as fractions of the number of epochs.
EWA_WINDOWS = {"late": (15 / 20, 1 / 20), "early": (6 / 20, 10 / 20), "end": (1, 4 / 20)}


@TRAINER_REGISTRY.register()
class DZGCoOp(Method):
    """A strong text branch is kept close to CLIP and a weak one is freer.

    Frozen CLIP's confidence mixes their logits.
    """

    @dataclass(frozen=True)
    class Config:
        n_ctx_text: int = option(4, minimum=1)
        n_ctx_vision: int = option(4, minimum=1)
        prompt_depth_text: int = option(9, minimum=1)
        prompt_depth_vision: int = option(9, minimum=0)
        ctx_init: str = "a photo of a"
        branches: Literal["both", "strong", "weak"] = "both"
        fusion: Literal["confidence", "equal"] = "confidence"
        l1: Literal["mean", "sum"] = "mean"  # over the feature's dimensions
        visual_weight: float = option(8.0, minimum=0)
        strong_weight: float = option(25.0, minimum=0)
        weak_weight: float = option(8.0, minimum=0)
        kl_weight: float = option(1.0, minimum=0)
        ewa: Literal["gaussian", "uniform", "last"] = "gaussian"
        ewa_window: Literal["late", "early", "end"] = "late"
        ewa_mu: float | None = None  # in epochs; by default from the window
        ewa_sigma: float | None = option(None, minimum=1e-3)

    capturable = True
    uses_descriptions = True

    def build_model(self) -> None:
        clip, options = self.clip, self.options
        self.branches = ("strong", "weak") if options.branches == "both" else (options.branches,)
        contexts = {
            "strong": phrase_prompts(clip, options.ctx_init, options.n_ctx_text),
            "weak": random_prompts(options.n_ctx_text, clip.text.width),
        }
        self.ctx = torch.nn.ParameterDict({branch: contexts[branch] for branch in self.branches})
        self.text_prompts = layer_prompts(clip.text, options.n_ctx_text, options.prompt_depth_text, first=1)
        self.visual_prompts = visual_prompts(self, options.n_ctx_vision, options.prompt_depth_vision)
        self.text = clip.pack(self.classes.prompts("{}."), learned=options.n_ctx_text)
        self.anchors = semantic_anchors(clip, self.classes)  # [C, D]

    def class_features(self) -> Tensor:
        contexts = torch.stack([self.ctx[branch] for branch in self.branches])
        return F.normalize(self.clip.text(self.text, contexts, self.text_prompts.unbind()), dim=-1)  # [branches, C, D]

    def image_features(self, images: Images) -> Tensor:
        return prompted_features(self, images, self.visual_prompts)

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        return self.fuse(images, self.image_features(images), class_features)

    def zero_shot_logits(self, images: Images) -> Tensor:
        return self.clip.logit_scale * images.features @ self.anchors.T

    def fuse(self, images: Images, image_features: Tensor, class_features: Tensor) -> Tensor:
        logits = self.clip.logit_scale * image_features @ class_features.mT  # [branches, B, C]
        if len(logits) == 1 or self.options.fusion == "equal":
            return logits.mean(0)
        alpha = self.zero_shot_logits(images).softmax(-1).amax(-1, keepdim=True)  # [B, 1]
        return alpha * logits[0] + (1 - alpha) * logits[1]

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        options = self.options
        image_features, class_features, frozen = guided_features(self, images)
        logits = self.fuse(images, image_features, class_features)
        l1_scale = image_features.shape[-1] if options.l1 == "sum" else 1
        terms = {"ce": F.cross_entropy(logits, labels)}
        terms["visual"] = options.visual_weight * l1_scale * F.l1_loss(image_features, frozen)
        for branch, features in zip(self.branches, class_features, strict=True):
            terms[branch] = getattr(options, f"{branch}_weight") * l1_scale * F.l1_loss(features, self.anchors)
        terms["kl"] = options.kl_weight * mean_kl(logits, self.zero_shot_logits(images))
        return logits, terms

    def epoch_weights(self, epochs: int) -> Tensor | None:
        options = self.options
        if options.ewa != "gaussian":
            return torch.full((epochs,), 1 / epochs, dtype=torch.float64) if options.ewa == "uniform" else None
        mu, sigma = (share * epochs for share in EWA_WINDOWS[options.ewa_window])
        return gaussian_weights(epochs, mu if options.ewa_mu is None else options.ewa_mu, options.ewa_sigma or sigma)
