"""A tensor-parallel, decoder-only transformer over a cache of keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import HeadNorm, Sequences, attention, decode_attention, qk_norm_rope
from omni_kernels.fused_linear import MOST_ROWS

from ..context import Context, Groups
from ..layers.embeddings import rotation
from ..layers.joint_attention import Heads
from ..layers.linear import ColumnLinear, Embedding, RowLinear, join_columns
from ..layers.norm import RMSNorm
from .cache import Cache, CacheLender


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
    norms_heads: bool = False  # of the queries and keys
    norms_updates: bool = False  # what attention and the MLP add is itself normed
    gate_up_stored_fused: bool = False

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_dim)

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
        self.q_norm, self.k_norm = (RMSNorm(dim, config.eps) if config.norms_heads else None for _ in "qk")
        self.out = RowLinear(q_width, width, group=group, bias=False)
        self.out_norm = RMSNorm(width, config.eps) if config.norms_updates else None
        self.mlp_norm = RMSNorm(width, config.eps)
        self.gate_up = ColumnLinear(
            width, mlp_width, mlp_width, group=group, bias=False, stored_fused=config.gate_up_stored_fused
        )
        self.down = RowLinear(mlp_width, width, group=group, bias=False)
        self.down_norm = RMSNorm(width, config.eps) if config.norms_updates else None

    @property
    def head_norm(self) -> HeadNorm | None:
        if self.q_norm is None or self.k_norm is None:
            return None
        return HeadNorm("rms", self.q_norm.weight, self.k_norm.weight, self.q_norm.eps)

    def before_attention(self, stream: Pending) -> tuple[Tensor, Tensor]:
        """The summed stream, and the queries, keys and values."""
        return stream.project(self.attention_norm, self.qkv)

    def after_attention(self, x: Tensor, attended: Tensor) -> Pending:
        return Pending(x, self.out.fused(attended), self.out_norm)

    def mlp(self, stream: Pending) -> Pending:
        x, hidden = stream.project(self.mlp_norm, self.gate_up, gated=True)
        return Pending(x, self.down.fused(hidden), self.down_norm)


class LanguageModel(nn.Module):
    def __init__(self, config: LanguageConfig, context: Context) -> None:
        super().__init__()
        self.config, self.context = config, context
        group = context.groups.tensor
        # Only tensor ranks split it; all others repeat its work.
        self.heads = config.attention_heads.share(replace(context, groups=Groups(tensor=group)))
        self.caches = CacheLender(config.layers, self.heads, context)
        self.embedding = Embedding(config.vocabulary, config.width, group=group)
        self.layers: Any = nn.ModuleList(Layer(config, context) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.eps)
        self.head = ColumnLinear(config.width, config.outputs, group=group, bias=False)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.embedding(torch.tensor(ids, device=self.context.device))

    def rotation(self, angles: Tensor) -> Tensor:
        """From `[tokens, turned_channels / 2]`. The other channels turn by nothing."""
        return rotation(
            F.pad(angles, (0, self.config.head_dim // 2 - angles.shape[1])).to(self.context.device)
        )

    def prefill(
        self, rows: Tensor, angles: Tensor, cache: Cache, past: range = range(0), causal: bool = True
    ) -> None:
        """Read embedded `rows` into the slots that follow `past`, which they all see.

        A few more slots may be overwritten.
        """
        if (
            causal and (missing := MOST_ROWS + 1 - len(rows)) > 0
        ):  # or each short length would compile kernels
            rows, angles = (F.pad(x, (0, 0, 0, missing)) for x in (rows, angles))
        stop, backend = past.stop + len(rows), self.context.attention_backend
        sequences = [Sequences.of([length], rows.device) for length in (len(rows), stop - past.start)]

        def attend(q: Tensor, cached: Tensor) -> Tensor:
            k, v = cached[past.start : stop].unbind(1)
            return attention(q, k, v, *sequences, causal=causal, backend=backend)

        cache.reserve(stop)
        self._run(
            rows,
            self.rotation(angles),
            cache.slots,
            torch.arange(past.stop, stop, device=rows.device),
            attend,
        )

    def forward(self, ids: Tensor, turns: Tensor, first: Tensor, last: Tensor, cache: Tensor) -> Tensor:
        """Logits after one more token of each sequence: it goes in slot `last`, and sees from `first`."""
        stream = self._run(
            self.embedding(ids), turns, cache, last, lambda q, kv: decode_attention(q, kv, first, last)
        )
        return join_columns(stream.project(self.norm, self.head)[1], self.context.groups.tensor)

    def _run(
        self,
        rows: Tensor,
        turns: Tensor,
        cache: Tensor,
        slots: Tensor,
        attend: Callable[[Tensor, Tensor], Tensor],
    ) -> Pending:
        stream, places = Pending(rows), torch.arange(len(rows), device=rows.device)
        distance = self.config.turned_channels // 2
        for layer, cached in zip(self.layers, cache, strict=True):
            x, qkv = layer.before_attention(stream)
            q, k, v = self.heads.split(qkv)
            turned = q.new_empty(q.shape)
            targets = {"q_to": (turned, places), "kv_to": (cached, slots)}
            qk_norm_rope(q, k, v, turns, **targets, norm=layer.head_norm, pair_distance=distance)
            stream = layer.mlp(layer.after_attention(x, attend(turned, cached).flatten(1)))
        return stream
