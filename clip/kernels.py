"""Linear layers and attention, which take nearly all the time, each on the device's fastest kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import int8

LARGEST_TOTAL = 1e25  # the limit on softmax's denominator, well inside the range of fp32 and bf16

Activation = Literal["silu", "gelu", "gelu_tanh"] | None
IN_ONEDNN = {None: ("none", ""), "silu": ("swish", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}

_PLAIN: ContextVar[dict[nn.Module, tuple[Tensor, Tensor | None]] | None] = ContextVar("plain", default=None)


@contextmanager
def plain() -> Iterator[None]:
    """Within this context, an image encoder uses only ordinary fp32 operations, so that an exporter can trace it.

    The first pass merges gains and low-rank updates into the weights. Run one before tracing, so that the trace holds
    the merged weights.
    """
    token = _PLAIN.set({})
    try:
        with torch.no_grad():
            yield
    finally:
        _PLAIN.reset(token)


def is_plain() -> bool:
    return _PLAIN.get() is not None


def plain_product(x: Tensor, layer: nn.Module, weights: Callable[[], tuple[Tensor, Tensor | None]]) -> Tensor:
    """Apply a linear layer inside `plain`. `weights` is called once per layer, and its result is cached."""
    known = _PLAIN.get()
    assert known is not None
    if layer not in known:
        known[layer] = weights()
    return F.linear(x, *known[layer])


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return F.silu(x, inplace=not x.requires_grad)
    return F.gelu(x, approximate=IN_ONEDNN[activation][1]) if activation else x


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(q kᵀ + mask) v. `q` is [N, H, L, d] and already scaled; `k` and `v` are [N, H, S, d]."""
    if is_plain():
        return (q @ k.mT if mask is None else q @ k.mT + mask).softmax(-1) @ v
    if q.device.type != "cpu":
        return F.scaled_dot_product_attention(q, k, v, mask, scale=1.0)
    # At CLIP's sequence lengths, two matrix multiplications beat the CPU's fused kernel, especially in the backward
    # pass.
    keys = k.contiguous().mT  # otherwise the multiplication makes a transposed copy, which doubles its time
    if mask is None and not torch.is_grad_enabled() and q.dtype != torch.float16:
        # Half of softmax's time goes into subtracting each row's maximum, which only extreme scores need.
        weights = (q @ keys).exp_()
        totals = weights.sum(-1, keepdim=True)
        result = (weights @ v).div_(totals)
        if not (totals.amin() > 1 / LARGEST_TOTAL and totals.amax() < LARGEST_TOTAL):
            heads = ~((totals > 1 / LARGEST_TOTAL) & (totals < LARGEST_TOTAL)).flatten(2).all(2)  # [N, H]
            result[heads] = (q[heads] @ k[heads].mT).softmax(-1) @ v[heads]
        return result
    scores = q @ keys
    return (scores if mask is None else scores.add_(mask)).softmax(-1) @ v


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask [N, L, S] to the additive mask [N, 1, L, S] that `attention` takes."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf).unsqueeze(1)


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether oneDNN with packed weights is faster than the default BLAS. It is with AVX-512, but not AVX2."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _Packed:
    """A fixed weight, reordered once into oneDNN's layout."""

    ROWS_HINT = 256

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), self.ROWS_HINT)
        self.bias = bias

    def __call__(self, x: Tensor, activation: Activation = None) -> Tensor:
        name, algorithm = IN_ONEDNN[activation]
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, name, [], algorithm)


class _FixedWeights:
    """Caches a layer's weights in the formats that the kernels need. It is valid until the weights change."""

    def __init__(self, layer: "Linear") -> None:
        self.stamp = layer.stamp
        self.source = (layer.weight.detach(), layer.weight_gain, layer.dtype)
        self.exact_bias = None if layer.bias is None else layer.bias.detach() * layer.bias_gain
        self.bias = None if self.exact_bias is None else self.exact_bias.to(layer.dtype)

    @cached_property
    def plain(self) -> Tensor:
        return _scaled(*self.source)

    @cached_property
    def forward(self) -> _Packed:
        return _Packed(_scaled(*self.source), self.bias)

    @cached_property
    def backward(self) -> _Packed:
        return _Packed(_scaled(*self.source).T, None)

    @cached_property
    def quantized(self) -> int8.Quantized:
        return int8.Quantized(_scaled(*self.source[:2], torch.float32), self.exact_bias)


class _PackedProduct(torch.autograd.Function):
    """A multiplication by frozen weights. Only the input gets a gradient, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: _FixedWeights) -> Tensor:
        ctx.weights = weights
        return weights.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.weights.backward(grad), None


def _scaled(tensor: Tensor, gain: float, dtype: torch.dtype) -> Tensor:
    return (tensor if gain == 1 else tensor * gain).to(dtype)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.float(), requires_grad=False)


class Linear(nn.Module):
    """Computes output_gain * (input_gain * x Wᵀ + b), with the matrix multiplication in `dtype`.

    The parameters keep their published values in fp32, so that a method can train a copy of the layer.
    """

    spares_outliers = False  # if true, tokens with outliers bypass the 8-bit multiplication

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, input_gain: float = 1.0, output_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)
        self._dtype = dtype
        self.weight_gain, self.bias_gain = input_gain * output_gain, output_gain
        self._fixed: _FixedWeights | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if is_plain() else self._dtype

    @property
    def stamp(self) -> tuple[int, ...]:
        """Changes whenever a parameter is updated, loaded or moved."""
        present = [p for p in (self.weight, self.bias) if p is not None]
        return tuple(n for p in present for n in (p.data_ptr(), 0 if p.is_inference() else p._version))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_fixed": None}  # packed weights cannot be copied

    @property
    def fixed(self) -> _FixedWeights:
        if self._fixed is None or self._fixed.stamp != self.stamp:
            self._fixed = _FixedWeights(self)
        return self._fixed

    def with_gains(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias in `dtype`, with the gains folded in."""
        bias = None if self.bias is None else _scaled(self.bias, self.bias_gain, self.dtype)
        return _scaled(self.weight, self.weight_gain, self.dtype), bias

    def forward(self, x: Tensor, activation: Activation = None) -> Tensor:
        """The result is in `dtype`, or in fp32 after an 8-bit multiplication."""
        if torch.is_grad_enabled() or not int8.ACTIVE.get() or is_plain():
            return self.exact(x, activation)
        if x.ndim < 3 or x.shape[-2] == 1:  # 8 bits are no faster for a single token
            return self.exact(x, activation)
        y = self.fixed.quantized(x)
        if self.spares_outliers and (spared := int8.has_outliers(x)).any():
            y[spared] = self.exact(x[spared]).float()
        return activate(y, activation)

    def exact(self, x: Tensor, activation: Activation = None) -> Tensor:
        x, learns = x.to(self.dtype), torch.is_grad_enabled()
        if is_plain():
            y = plain_product(x, self, self.with_gains)
        elif learns and self.weight.requires_grad:
            y = F.linear(x, *self.with_gains())
        elif not has_onednn(x.device, self.dtype):
            y = F.linear(x, self.fixed.plain, self.fixed.bias)
        elif learns and x.requires_grad:
            y = _PackedProduct.apply(x, self.fixed)
        else:
            return self.fixed.forward(x, activation)
        return activate(y, activation)
