"""A tensor-parallel, decoder-only transformer over a cache of keys and values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import Sequences, attention, decode_attention, qk_norm_rope

from ..context import Context
from ..layers.embeddings import rotation
from ..layers.linear import ColumnLinear, Embedding, RowLinear, join_columns
from ..layers.norm import RMSNorm


@dataclass(frozen=True)
class LanguageConfig:
    vocabulary: int
    outputs: int  # of the head
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    turned_channels: int  # of a head, from its first; their halves turn together
    eps: float
    qkv_bias: bool = False
    norms_updates: bool = False  # what attention and the MLP add is itself normed
    gate_up_stored_fused: bool = False

    def fits(self, ranks: int) -> bool:
        """Ranks that outnumber the key heads share them."""
        split = (self.vocabulary, self.outputs, self.mlp_width, self.heads)
        return not any(n % ranks for n in split) and (
            self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        )


class Pending(NamedTuple):
    """The residual stream, with a last update that the next product will add as it reads."""

    x: Tensor
    update: Tensor | None = None
    update_norm: RMSNorm | None = None

    def project(self, norm: RMSNorm, linear: ColumnLinear, gated: bool = False) -> tuple[Tensor, Tensor]:
        """The summed stream, and `linear(norm(stream))`."""
        update_weight = None if self.update_norm is None else self.update_norm.weight
        return linear.fused(
            self.x,
            update=self.update,
            update_weight=update_weight,
            norm=norm.weight,
            eps=norm.eps,
            gated=gated,
        )


class Layer(nn.Module):
    def __init__(self, config: LanguageConfig, context: Context) -> None:
        super().__init__()
        width, mlp_width, dim, group = config.width, config.mlp_width, config.head_dim, context.groups.tensor
        q_width, kv_width = config.heads * dim, config.kv_heads * dim
        self.attention_norm = RMSNorm(width, config.eps)
        self.qkv = ColumnLinear(
            width, q_width, kv_width, kv_width, group=group, bias=config.qkv_bias, unit=dim
        )
        self.out = RowLinear(q_width, width, group=group, bias=False)
        self.out_norm = RMSNorm(width, config.eps) if config.norms_updates else None
        self.mlp_norm = RMSNorm(width, config.eps)
        self.gate_up = ColumnLinear(
            width, mlp_width, mlp_width, group=group, bias=False, stored_fused=config.gate_up_stored_fused
        )
        self.down = RowLinear(mlp_width, width, group=group, bias=False)
        self.down_norm = RMSNorm(width, config.eps) if config.norms_updates else None

    def before_attention(self, stream: Pending) -> tuple[Tensor, Tensor]:
        """The summed stream, and the queries, keys and values."""
        return stream.project(self.attention_norm, self.qkv)

    def after_attention(self, x: Tensor, attended: Tensor) -> Pending:
        stream = Pending(x, self.out.fused(attended), self.out_norm)
        x, hidden = stream.project(self.mlp_norm, self.gate_up, gated=True)
        return Pending(x, self.down.fused(hidden), self.down_norm)


class LanguageModel(nn.Module):
    def __init__(self, config: LanguageConfig, context: Context) -> None:
        super().__init__()
        self.config, self.context = config, context
        group = context.groups.tensor
        self.own_heads, self.own_kv_heads = config.heads // group.size, max(config.kv_heads // group.size, 1)
        self.embedding = Embedding(config.vocabulary, config.width, group=group)
        self.layers: Any = nn.ModuleList(Layer(config, context) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.eps)
        self.head = ColumnLinear(config.width, config.outputs, group=group, bias=False)

    def new_cache(self, slots: int) -> Tensor:
        shape = (self.config.layers, slots, 2, self.own_kv_heads, self.config.head_dim)
        return torch.empty(shape, dtype=self.context.dtype, device=self.context.device)

    def rotation(self, angles: Tensor) -> Tensor:
        """From `[tokens, turned_channels / 2]`. The other channels turn by nothing."""
        return rotation(
            F.pad(angles, (0, self.config.head_dim // 2 - angles.shape[1])).to(self.context.device)
        )

    def prefill(self, ids: Tensor, turns: Tensor, cache: Tensor) -> None:
        """Fill the cache's first slots from one prompt."""
        sequence, backend = Sequences.of([len(ids)], ids.device), self.context.attention_backend

        def attend(q: Tensor, cached: Tensor) -> Tensor:
            k, v = cached[: len(ids)].unbind(1)
            return attention(q, k, v, sequence, causal=True, backend=backend)

        self._run(ids, turns, cache, torch.arange(len(ids), device=ids.device), attend)

    def forward(self, ids: Tensor, turns: Tensor, first: Tensor, last: Tensor, cache: Tensor) -> Tensor:
        """Logits after one more token of each sequence: it goes in slot `last`, and sees from `first`."""
        stream = self._run(ids, turns, cache, last, lambda q, kv: decode_attention(q, kv, first, last))
        return join_columns(stream.project(self.norm, self.head)[1], self.context.groups.tensor)

    def _run(
        self,
        ids: Tensor,
        turns: Tensor,
        cache: Tensor,
        slots: Tensor,
        attend: Callable[[Tensor, Tensor], Tensor],
    ) -> Pending:
        stream, rows = Pending(self.embedding(ids)), torch.arange(len(ids), device=ids.device)
        heads, distance = (self.own_heads, *2 * [self.own_kv_heads]), self.config.turned_channels // 2
        for layer, cached in zip(self.layers, cache, strict=True):
            x, qkv = layer.before_attention(stream)
            q, k, v = qkv.unflatten(1, (sum(heads), -1)).split(heads, dim=1)
            turned = q.new_empty(q.shape)
            qk_norm_rope(q, k, v, turns, q_to=(turned, rows), kv_to=(cached, slots), pair_distance=distance)
            stream = layer.after_attention(x, attend(turned, cached).flatten(1))
        return stream
