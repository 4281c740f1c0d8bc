"""Seeded augmentation that does not use torch's global generator, which all threads share."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Every random op in the transforms.
DRAWS = {torch.rand, torch.randint, torch.randn, torch.randperm, torch.Tensor.uniform_}


class SeededDraws(TorchFunctionMode):
    """Makes this thread's random numbers depend only on `seed` and `index`.

    It intercepts torch's random functions, because torchvision's transforms do not accept a generator.
    """

    def __init__(self, seed: int, index: int) -> None:
        super().__init__()
        digest = sha256(f"{seed} {index}".encode()).digest()
        self.generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": self.generator} if func in DRAWS else {}
        return func(*args, **(kwargs or {}) | own)
