"""A backbone's tensors under OpenAI's names, together with its architecture, preprocessing and tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from torch import Tensor

from coopkit.clip.architecture import Preprocessing, read_architecture, read_preprocessing
from coopkit.clip.layouts import read_tensors
from coopkit.clip.shapes import check_shapes
from coopkit.clip.sources import OPEN_CLIP, TOKENIZER, TRANSFORMERS, Files
from coopkit.utils.errors import ModelError

OPENAI_RELEASES = {  # by fingerprint, each taken from the published weights
    "4591459f82f439e3": "ViT-B/16",
    "ae4dee6f5bb48a84": "ViT-B/32",
    "bd0b561dd20ed17f": "ViT-L/14",
    "be89af75da8911dc": "RN50",
}
OPENAI_HEAD_WIDTH, OPENAI_VOCABULARY = 64, 49408


@dataclass(frozen=True)
class Tensors:
    """The tensors whose names begin with `prefix`."""

    all: Mapping[str, Tensor]
    prefix: str = ""

    def __getitem__(self, name: str) -> Tensor:
        return self.all[self.prefix + name]

    def under(self, name: str) -> "Tensors":
        return Tensors(self.all, f"{self.prefix}{name}.")

    def numbered(self, name: str) -> list["Tensors"]:
        """The parts `name`.0, `name`.1 and so on."""
        prefix = self.under(name).prefix
        count = len({key.removeprefix(prefix).split(".")[0] for key in self.all if key.startswith(prefix)})
        return [self.under(f"{name}.{n}") for n in range(count)]

    def fingerprint(self) -> str:
        """Return a hash of a sample of each tensor. Checkpoints record it, to identify the backbone by content."""
        digest = sha256()
        for name, tensor in sorted(self.all.items()):
            if tensor.is_floating_point():
                digest.update(name.encode() + _sample(tensor))
        return digest.hexdigest()[:16]


def sample_digest(tensor: Tensor) -> bytes:
    return sha256(_sample(tensor)).digest()


def _sample(tensor: Tensor) -> bytes:
    values = tensor.detach().flatten()
    return values[:: max(1, len(values) // 16)].float().cpu().numpy().tobytes()


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    fingerprint: str
    quick_gelu: bool
    vision_heads: int
    text_heads: int
    end_token: int
    preprocessing: Preprocessing

    @property
    def is_resnet(self) -> bool:
        return "visual.proj" not in self.tensors.all


def read_weights(files: Files) -> Weights:
    """Read the weights and their config. Missing settings are filled in only for OpenAI's own releases."""
    architecture = read_architecture(files.config) if files.config else None
    tensors = Tensors(read_tensors(files.weights))
    fingerprint = tensors.fingerprint()
    release = OPENAI_RELEASES.get(fingerprint)
    if files.config is None or architecture is None:
        if release:
            return _openai_release(tensors, fingerprint)
        raise ModelError(
            f"{files.weights} is not one of OpenAI's {', '.join(OPENAI_RELEASES.values())}, so its activation and "
            f"preprocessing are unknown. Put the model's {OPEN_CLIP.config} beside it, or transformers' "
            f"{TRANSFORMERS.config}, {TRANSFORMERS.preprocessing[-1]} and {TOKENIZER}."
        )
    check_shapes(tensors.all, architecture, files.weights, files.config)
    if release and not architecture.quick_gelu:
        raise ModelError(
            f"{files.weights} is OpenAI's {release}, which was trained with QuickGELU, but {files.config.name} "
            "asks for GELU. Correct that file or remove it."
        )

    preprocessing = architecture.preprocessing
    # open_clip's config implies the standard tokenizer; transformers' says nothing about it.
    if not (files.tokenizer or release or (preprocessing and architecture.vocabulary == OPENAI_VOCABULARY)):
        raise ModelError(f"The weights {files.weights} have no tokenizer. Put the model's {TOKENIZER} beside them.")
    if not preprocessing and files.preprocessing:
        preprocessing = read_preprocessing(files.preprocessing, architecture.image_size)
    if not (preprocessing or release):
        raise ModelError(
            f"The weights {files.weights} do not say how to prepare images. Put the model's "
            f"{TRANSFORMERS.preprocessing[-1]} beside them: its processor's save_pretrained writes that."
        )
    return Weights(
        tensors,
        fingerprint,
        quick_gelu=architecture.quick_gelu,
        vision_heads=architecture.vision.heads,
        text_heads=architecture.text.heads,
        end_token=architecture.end_token,
        preprocessing=preprocessing or Preprocessing(),
    )


def _openai_release(tensors: Tensors, fingerprint: str) -> Weights:
    attending = tensors.under("visual" if "visual.proj" in tensors.all else "visual.attnpool")
    return Weights(
        tensors,
        fingerprint,
        quick_gelu=True,
        vision_heads=attending["positional_embedding"].shape[1] // OPENAI_HEAD_WIDTH,
        text_heads=tensors["positional_embedding"].shape[1] // OPENAI_HEAD_WIDTH,
        end_token=len(tensors["token_embedding.weight"]) - 1,
        preprocessing=Preprocessing(),
    )
