"""Chooses a back end, and the precision of a local one."""

from typing import TYPE_CHECKING

from coopkit.vlm.generator import Generator
from coopkit.vlm.settings import GeneratorSettings

if TYPE_CHECKING:
    import torch


def open_generator(
    settings: GeneratorSettings,
    device: "torch.device | str" = "cpu",
    dtype: "torch.dtype | None" = None,
    images: bool = True,
) -> Generator:
    """Connect to the server, or else load the model. With `images`, a model that takes none is refused."""
    if settings.server:
        from coopkit.vlm.server import ServerGenerator

        return ServerGenerator(settings, images)
    from coopkit.vlm.loading import load_model
    from coopkit.vlm.local import LocalGenerator

    return LocalGenerator(*load_model(settings.model, device, dtype or generator_dtype(device), images), settings)


def generator_dtype(
    device: "torch.device | str", backbone_dtype: "torch.dtype | None" = None, precision: str = "auto"
) -> "torch.dtype":
    """A generator follows the backbone on a CPU, and where the user has set `precision`.

    On a GPU it otherwise takes half precision, even where the backbone is faster in fp32, because memory limits it.
    """
    import torch

    kind = torch.device(device).type
    if kind == "cpu" or precision != "auto":
        return backbone_dtype or torch.float32
    older_card = kind == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if older_card else torch.bfloat16
