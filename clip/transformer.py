"""The transformer of both encoders. Only matrix multiplications use the chosen precision, and the rest is fp32."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import int8
from coopkit.clip.kernels import Linear, attention, frozen
from coopkit.clip.weights import Tensors

QUICK_GELU = 1.702  # x * sigmoid(1.702 x) = silu(1.702 x) / 1.702, and both factors fold into the weights


class LayerNorm(nn.Module):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.weight, self.bias = frozen(tensors["weight"]), frozen(tensors["bias"])

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


class Block(nn.Module):
    """One layer. Queries are projected separately from keys and values, as many tokens need only one of the two."""

    def __init__(self, tensors: Tensors, heads: int, quick_gelu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = tensors["attn.in_proj_weight"], tensors["attn.in_proj_bias"]
        width = weight.shape[1]
        gain = QUICK_GELU if quick_gelu else 1.0
        self.heads = heads
        self.quick_gelu = quick_gelu
        self.ln_1, self.ln_2 = LayerNorm(tensors.under("ln_1")), LayerNorm(tensors.under("ln_2"))
        self.query = Linear(weight[:width], bias[:width], dtype, output_gain=(width // heads) ** -0.5)
        self.key_value = Linear(weight[width:], bias[width:], dtype)
        self.out = Linear(tensors["attn.out_proj.weight"], tensors["attn.out_proj.bias"], dtype)
        self.expand = Linear(tensors["mlp.c_fc.weight"], tensors["mlp.c_fc.bias"], dtype, output_gain=gain)
        self.contract = Linear(tensors["mlp.c_proj.weight"], tensors["mlp.c_proj.bias"], dtype, input_gain=1 / gain)

    def forward(
        self, x: Tensor, mask: Tensor | None, memory: Tensor | None, read_only: bool, rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the new states, and the keys and values of `x`. See `Transformer.forward` for the arguments."""
        dtype = self.query.dtype
        normed = self.ln_1(x) if int8.ACTIVE.get() else self.ln_1(x).to(dtype)
        own = None if read_only else self.key_value(normed).to(dtype)  # [N, L, 2W]
        parts = [part for part in (memory, own) if part is not None]
        keys_values = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if rows is not None:
            x, normed = (t.gather(1, rows[..., None].expand(-1, -1, t.shape[-1])) for t in (x, normed))
            mask = None if mask is None else mask.take_along_dim(rows[:, None, :, None], dim=2)
        q = self.query(normed).to(dtype).unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [N, H, L, d]
        k, v = (t.transpose(1, 2) for t in keys_values.unflatten(-1, (2, self.heads, -1)).unbind(2))
        x = x + self.out(attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.contract(self.expand(self.ln_2(x), "silu" if self.quick_gelu else "gelu")), own


class Transformer(nn.Module):
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    @classmethod
    def from_tensors(cls, tensors: Tensors, heads: int, quick_gelu: bool, dtype: torch.dtype) -> "Transformer":
        return cls([Block(layer, heads, quick_gelu, dtype) for layer in tensors.numbered("resblocks")])

    def below(self, layer: int) -> "Transformer":
        return Transformer(list(self.blocks)[:layer])

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        deep: Sequence[Tensor] = (),
        deep_at: int = 0,
        memory: Callable[[int], Tensor] | None = None,
        read_only: bool = False,
        record: list[Tensor] | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Run [N, L, W] states through every layer.

        mask: additive, [N, 1, L, S], over the keys of `memory` and then those of `x`.
        deep: prompts [K, W] that overwrite the tokens from `deep_at` on, on entering the second, third, ... layer.
        memory: gives each layer further keys and values to attend to, [N, S, 2W].
        read_only: `x` attends to `memory` alone, so its own keys and values are never computed.
        record: a list that receives each layer's keys and values of `x`.
        rows: the tokens to return, [N, Q]. The last layer computes no others.
        """
        for layer, block in enumerate(self.blocks):
            if 0 < layer <= len(deep):
                prompts = deep[layer - 1].expand(len(x), -1, -1)
                x = torch.cat([x[:, :deep_at], prompts, x[:, deep_at + prompts.shape[1] :]], dim=1)
            last = layer == len(self.blocks) - 1
            x, own = block(x, mask, memory(layer) if memory else None, read_only, rows if last else None)
            if record is not None:
                record.append(own)
        return x
