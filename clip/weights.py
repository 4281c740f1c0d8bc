"""A backbone's tensors, under OpenAI's names, with the facts that must travel with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from coopkit.clip.sources import Files
from coopkit.utils.errors import ModelError
from coopkit.utils.files import read_json

OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Tensors:
    """The tensors whose names begin with `prefix`."""

    all: Mapping[str, Tensor]
    prefix: str = ""

    def __getitem__(self, name: str) -> Tensor:
        if self.prefix + name not in self.all:
            raise ModelError(
                f"The weights have no tensor {self.prefix + name}: they are not a CLIP that coopkit knows."
            )
        return self.all[self.prefix + name]

    def under(self, name: str) -> "Tensors":
        return Tensors(self.all, f"{self.prefix}{name}.")

    def numbered(self, name: str) -> list["Tensors"]:
        """The parts `name`.0, `name`.1 and so on."""
        prefix = self.under(name).prefix
        count = len({key.removeprefix(prefix).split(".")[0] for key in self.all if key.startswith(prefix)})
        return [self.under(f"{name}.{n}") for n in range(max(count, 1))]

    def fingerprint(self) -> str:
        """Tells backbones apart wherever they are stored, from a sample of each tensor. Checkpoints record it."""
        digest = sha256()
        for name, tensor in sorted(self.all.items()):
            if tensor.is_floating_point():
                values = tensor.flatten()
                digest.update(name.encode() + values[:: max(1, len(values) // 16)].float().numpy().tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    quick_gelu: bool
    vision_heads: int
    text_heads: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_weights(files: Files) -> Weights:
    try:
        tensors = Tensors(load_file(files.weights))
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the weights {files.weights}: {error}. Download them again.") from error
    config = read_json(files.config, "backbone config")
    model, preprocessing = config["model_cfg"], config.get("preprocess_cfg", {})
    return Weights(
        tensors,
        quick_gelu=model.get("quick_gelu", False),
        vision_heads=len(tensors["visual.proj"]) // model["vision_cfg"].get("head_width", 64),
        text_heads=model["text_cfg"].get("heads", 8),
        mean=tuple(preprocessing.get("mean", OPENAI_MEAN)),
        std=tuple(preprocessing.get("std", OPENAI_STD)),
    )
