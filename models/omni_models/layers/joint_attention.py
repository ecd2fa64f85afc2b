"""One attention over the rows of several streams, with Ulysses sequence parallelism."""

import torch
from torch import Tensor

from omni_kernels import HeadNorm, attention, qk_norm_rope

from ..context import Context
from .packing import Packing


def empty_keys_and_values(*rows: int, heads: int, head_dim: int, context: Context) -> Tensor:
    """`[*rows, 2, this rank's heads, head_dim]`."""
    own_heads = heads // (context.groups.tensor.size * context.groups.ulysses.size)
    return torch.empty(*rows, 2, own_heads, head_dim, dtype=context.dtype, device=context.device)


class JointAttention:
    """One layer's attention: `write` each stream, `attend`, then `read` each stream.

    Outside, a Ulysses rank holds its share of the rows with all the heads; inside, all the rows with its
    share of the heads. `prefix` holds the keys and values that the packing puts before the first sequence.
    """

    def __init__(
        self, packing: Packing, heads: int, head_dim: int, context: Context, prefix: Tensor | None = None
    ) -> None:
        self.packing, self.context, self.ulysses = packing, context, context.groups.ulysses
        rows, start = sum(len(stream.places) for stream in packing.streams), 0
        if prefix is not None:
            start = len(prefix)
        self.all_kv = empty_keys_and_values(start + rows, heads=heads, head_dim=head_dim, context=context)
        self.q, self.kv = self.all_kv.new_empty(rows, *self.all_kv.shape[2:]), self.all_kv[start:]
        if prefix is not None:
            self.all_kv[:start] = prefix

    def write(self, stream: int, qkv: Tensor, norm: HeadNorm, pair_distance: int = 1) -> None:
        if self.ulysses.size > 1:
            qkv = self.ulysses.exchange(qkv.unflatten(1, (3, self.ulysses.size, -1)).movedim(2, 0))
        q, k, v = qkv.view(-1, 3, *self.q.shape[1:]).unbind(1)
        places, rotation = self.packing.streams[stream]
        targets = {"q_to": (self.q, places), "kv_to": (self.kv, places)}
        qk_norm_rope(q, k, v, rotation, **targets, norm=norm, pair_distance=pair_distance)

    def attend(self) -> None:
        (k, v), (_, queries, keys) = self.all_kv.unbind(1), self.packing
        self.out = attention(self.q, k, v, queries, keys, backend=self.context.attention_backend).flatten(1)

    def read(self, stream: int) -> Tensor:
        rows = self.out
        if len(self.packing.streams) > 1:  # a lone stream is already in sequence order
            rows = rows.index_select(0, self.packing.streams[stream].places)
        if self.ulysses.size == 1:
            return rows
        return self.ulysses.exchange(rows.unflatten(0, (self.ulysses.size, -1))).movedim(0, 1).flatten(1)
