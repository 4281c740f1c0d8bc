"""Methods that learn context vectors in the class prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from coopkit.engine import Method
from coopkit.engine.options import option, to_section
from coopkit.trainers.parts.anchored import AnchoredMethod
from coopkit.trainers.parts.prompts import random_prompts
from coopkit.utils.errors import ConfigError

Position = Literal["end", "middle", "front"]  # where the class name stands in the context


class ContextMethod(Method):
    """Learns the context `ctx`: [M, W], or [C, M, W] with one for each class."""

    _context_keys: dict[str, Any] | None = None

    def keys_in_force(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Report the values in use: a phrase can override N_CTX, and a long context ignores CTX_INIT."""
        return {key: (self._context_keys or {}).get(key, value) for key, value in super().keys_in_force(keys).items()}

    def learn_context(
        self, length: int, phrase: str = "", covered: int = 0, *, per_class: bool = False, position: Position = "end"
    ) -> None:
        """Create a context of `length` vectors, and pack the class prompts that use it.

        Without a phrase, the context is initialised at random. With one, it is initialised with zeros followed by the
        phrase's first `covered` tokens, and the phrase's remaining tokens stay in the prompt as frozen text.
        """
        clip, count = self.clip, len(self.classes)
        phrase = _words(phrase)
        self.class_specific = per_class and not phrase
        if phrase:
            words = clip.embed_words(phrase)[:covered]
            if not len(words) == covered <= length:
                raise ConfigError(
                    f"A context of {length} vectors cannot start from {phrase!r}. Change its length or the phrase."
                )
            self.ctx = nn.Parameter(F.pad(words, (0, 0, length - covered, 0)))
        else:
            covered = 0
            self.ctx = random_prompts(*[count] * self.class_specific, length, clip.text.width)

        in_force = (length, phrase, self.class_specific, position)
        self._context_keys = dict(zip(("N_CTX", "CTX_INIT", "CSC", "CLASS_TOKEN_POSITION"), in_force, strict=True))

        before = {"end": length, "middle": length // 2, "front": 0}[position]
        texts = []
        for label, name in enumerate(self.classes.words):
            first = label * length if self.class_specific else 0
            learned = [~m for m in range(first, first + length)]
            start, *tokens = clip.tokenize(f"{phrase} {name}.".lstrip(), learned=length - covered)
            rest = tokens[length:]
            moved = min(len(clip.tokenizer(name)), len(rest) - 1)  # if the name was truncated, keep the end token last
            texts.append([start, *learned[:before], *rest[:moved], *learned[before:], *rest[moved:]])
        self.text = clip.pack(texts)

    def learn_words(self, phrase: str, length: int, *, per_class: bool = False, position: Position = "end") -> None:
        """Create the context as CoOp does: one vector per word of the phrase, or else `length` random vectors."""
        words = len(_words(phrase).split())
        self.learn_context(words or length, phrase, words, per_class=per_class, position=position)

    def encode_classes(self, ctx: Tensor, deep: Sequence[Tensor] = ()) -> Tensor:
        """Features [..., C, D], not normalised, for each leading index of `ctx`."""
        return self.clip.text(self.text, ctx.flatten(-3, -2) if self.class_specific else ctx, deep)

    def class_features(self) -> Tensor:
        return F.normalize(self.encode_classes(self.ctx), dim=-1)


def _words(phrase: str) -> str:
    """KgCoOp's recipes set CTX_INIT to True or False for every method."""
    return {"True": "a photo of a", "False": ""}.get(phrase, phrase).replace("_", " ").strip()


@dataclass(frozen=True)
class LossKeys:
    """The LOSS.* keys. Only ProGrad reads any of them, namely NAME, T and LAMBDA."""

    name: Literal["", "prograd"] = ""
    t: float = option(1.0, minimum=1e-6)
    lambda_: float = option(1.0, minimum=0)
    gm: bool = False
    alpha: float = 0.0


class GuidedContextMethod(ContextMethod, AnchoredMethod):
    """A context that is regularised by frozen CLIP, with the config keys that ProGrad, KgCoOp and MSGCoOp share."""

    @dataclass(frozen=True)
    class Config:
        n_ctx: int = option(16, minimum=1)
        ctx_init: bool = False
        csc: bool = False
        class_token_position: Position = "end"  # only ProGrad reads it
        alpha: float = 1.0

    unused_keys = ("ALPHA",)

    @classmethod
    def extend_cfg(cls, cfg: CfgNode) -> None:
        super().extend_cfg(cfg)
        cfg.LOSS = to_section(LossKeys)
