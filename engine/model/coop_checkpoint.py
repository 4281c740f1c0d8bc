"""Checkpoints that CoOp and its forks wrote, read without Dassl and without running code from them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.method import Method
from coopkit.engine.model.checkpoint import (
    OWN_CLASSES,
    Checkpoint,
    are_named_tensors,
    check_shapes,
    digest_of_tensors,
    unpickle,
)
from coopkit.utils.config import Settings
from coopkit.utils.errors import ModelError
from coopkit.utils.pickles import Record

# Dassl's warm-up scheduler pickles its successor, which holds the optimiser. We need neither, so both load as stubs.
OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop")
INERT = [
    *(f"torch.optim.lr_scheduler.{name}" for name in ("CosineAnnealingLR", "StepLR", "MultiStepLR")),
    *(f"torch.optim.{module}{name}" for name in OPTIMIZERS for module in (f"{name.lower()}.", "")),
    "dassl.optim.radam.RAdam",
    "builtins.dict",  # the default factory of the optimiser's defaultdict
]
STAND_INS: list[Any] = [*((Record, name) for name in INERT), (lambda _factory: {}, "collections.defaultdict")]

# Saved tensors that are not learned: the embeddings of the training class names and, in some forks, all of CLIP.
NOT_LEARNED = re.compile(
    r"(prompt_learner\.)?token_(prefix|midfix|suffix)|logit_scale|prompt_learner\.ZS_image_encoder\..+"
    r"|(image|text)_encoder\.(?!.*VPT).+"
)


@dataclass(frozen=True)
class CoOpCheckpoint:
    """A checkpoint in CoOp's format. It records neither its trainer nor its settings, so the config must give them."""

    state_dict: dict[str, Tensor]
    epoch: int
    settings: Settings = field(default_factory=dict)

    @property
    def learned(self) -> dict[str, Tensor]:
        return {name: t.detach().float() for name, t in self.state_dict.items() if not NOT_LEARNED.fullmatch(name)}

    def digest(self) -> str:
        return digest_of_tensors(self.learned)

    @torch.no_grad()
    def load_into(self, method: Method, source: str | Path) -> None:
        """Load every tensor into `method`, or raise an error that explains the mismatch."""
        wanted = method.authors_tensors()
        learned = {name: tensor for name, tensor in self.learned.items() if name not in method.unused_tensors}
        check_shapes(learned, wanted, source, "Give the --trainer, --config-file and keys that it was trained with.")
        if not self._fits_backbone(method):
            raise ModelError(f"{source} was trained on other CLIP weights. Give those as MODEL.BACKBONE.NAME.")
        if method.class_specific and not self._fits_names(method):
            raise ModelError(f"{source} {OWN_CLASSES}")
        for name, tensor in wanted.items():
            tensor.copy_(learned[name])

    def _start_embedding(self) -> Tensor | None:
        """Return the start token's embedding, which `token_prefix` repeats per class, or None if absent or blank."""
        prefix = self.state_dict.get("token_prefix", self.state_dict.get("prompt_learner.token_prefix"))
        if prefix is None or prefix.ndim != 3:
            return None
        rows = prefix.flatten(1).float().unique(dim=0)
        return rows[0] if len(rows) == 1 and rows.std() > 0 else None

    def _fits_backbone(self, method: Method) -> bool:
        """Identify the backbone by the saved frozen tensors, since prompts have the same shape on several backbones."""
        clip = method.clip
        pairs = [
            (self._start_embedding(), clip.text.token_embedding[clip.tokenizer.start]),
            (self.state_dict.get("image_encoder.proj"), getattr(clip.visual, "projection", None)),
        ]
        return all(_alike(saved, ours) for saved, ours in pairs if saved is not None and ours is not None)

    def _fits_names(self, method: Method) -> bool:
        suffix = self.state_dict.get("token_suffix")
        if suffix is None or self._start_embedding() is None:
            return True
        names = [method.clip.embed_words(f"{words}.") for words in method.classes.words]
        return len(suffix) == len(names) and all(_alike(s[: len(n)], n) for s, n in zip(suffix, names, strict=True))


def _alike(saved: Tensor, ours: Tensor) -> bool:
    """Compare two tensors loosely, allowing for fp16 storage and for PromptSRC's averaging in fp16."""
    return saved.shape == ours.shape and bool((F.cosine_similarity(saved.float(), ours.cpu(), dim=-1) > 0.99).all())


def read_model(path: Path) -> Checkpoint | CoOpCheckpoint:
    """Read a checkpoint written by coopkit, or by CoOp or one of its forks."""
    with torch.serialization.safe_globals(STAND_INS):
        content = unpickle(path)
    if not isinstance(content, dict) or "format" in content or "state_dict" not in content:
        return Checkpoint.from_content(content, path)
    state, epoch = content["state_dict"], content.get("epoch", 0)
    if not are_named_tensors(state) or not isinstance(epoch, int):
        raise ModelError(f"{path} is not laid out as CoOp saves a model. Give the output folder of a training run.")
    return CoOpCheckpoint({name.removeprefix("module."): tensor for name, tensor in state.items()}, epoch)
