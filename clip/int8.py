"""Matrix multiplications in 8 bits, for inference on x86 processors. This is the only inexact optimisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from coopkit.utils.errors import ConfigError

ACTIVE = ContextVar("int8", default=False)
LARGEST_PEAK = 28  # a token is an outlier if its largest value exceeds this multiple of its root mean square


def supported(device: torch.device) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()


def check(device: torch.device, is_transformer: bool) -> None:
    if not supported(device):
        raise ConfigError("TEST.INT8 needs an x86 processor as the device. Leave it out, or set USE_CUDA False.")
    if not is_transformer:
        raise ConfigError("TEST.INT8 needs a vision transformer, and this backbone is not one. Leave it out.")


@contextmanager
def products(active: bool = True) -> Iterator[None]:
    """Within this context, layers that need no gradient multiply in 8 bits."""
    token = ACTIVE.set(active)
    try:
        yield
    finally:
        ACTIVE.reset(token)


def has_outliers(x: Tensor) -> Tensor:
    """Find the tokens whose large outliers would leave few of the 256 quantisation levels for the other values."""
    return x.amax(-1) > LARGEST_PEAK * x.shape[-1] ** -0.5 * torch.linalg.vector_norm(x, dim=-1)


class Quantized:
    """A linear layer with int8 weights, scaled per output channel.

    Activations are quantised per token, so the images of a batch do not affect each other.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, largest: int | None = None) -> None:
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / (largest or _largest_weight())
        integers = (weight / self.scales[:, None]).round()
        self.weight = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.sums = integers.sum(1) * self.scales
        self.bias = torch.zeros(len(weight)) if bias is None else bias

    def __call__(self, x: Tensor) -> Tensor:
        """The result is in fp32, because torch's element-wise operations are faster on it than on bf16."""
        # This operator, meant for embedding tables, quantises rows in one pass. Each output row holds the quantised
        # bytes, followed by the step size and the minimum.
        rows = torch.ops.quantized.embedding_bag_byte_prepack(x.float().flatten(0, -2))
        levels = rows[:, :-8].contiguous()
        step, low = rows[:, -8:].flatten().clone().view(torch.float32).view(-1, 2, 1).unbind(1)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.weight, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, y, step, out=y).addcmul_(low, self.sums).view(*x.shape[:-1], -1)


@cache
def _largest_weight() -> int:
    """Return the largest quantised weight that cannot overflow.

    CPUs without VNNI add pairs of products in 16 bits, so their weights are limited to 7 bits.
    """
    x = torch.arange(64.0).clamp(max=1)[None]
    return 127 if torch.allclose(Quantized(torch.ones(64, 64), None, 127)(x), x.sum()) else 63
