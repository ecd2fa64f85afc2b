"""One attention over the rows of several streams, with Ulysses sequence parallelism."""

import torch
from torch import Tensor

from omni_kernels import attention, qk_norm_rope

from ..context import Context
from .packing import Packing


class JointAttention:
    """One layer's attention: `write` each stream, `attend`, then `read` each stream.

    Outside, a Ulysses rank holds its share of the rows with all the heads; inside, all the rows with its
    share of the heads.
    """

    def __init__(self, packing: Packing, heads: int, head_dim: int, context: Context) -> None:
        self.packing, self.context, self.ulysses = packing, context, context.groups.ulysses
        rows = sum(len(stream.places) for stream in packing.streams)
        own_heads = heads // (context.groups.tensor.size * self.ulysses.size)
        self.qkv = torch.empty(rows, 3, own_heads, head_dim, dtype=context.dtype, device=context.device)

    def write(self, stream: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> None:
        by_rank = qkv.view(len(qkv), 3, self.ulysses.size, *self.qkv.shape[2:]).movedim(2, 0)
        places, rotation = self.packing.streams[stream]
        qkv = self.ulysses.exchange(by_rank).flatten(0, 1)
        qk_norm_rope(qkv, q_weight, k_weight, rotation, out=self.qkv, rows=places)

    def attend(self) -> None:
        q, k, v = self.qkv.unbind(1)
        self.out = attention(q, k, v, self.packing.sequences, backend=self.context.attention_backend)

    def read(self, stream: int) -> Tensor:
        rows = self.out.flatten(1).index_select(0, self.packing.streams[stream].places)
        return self.ulysses.exchange(rows.unflatten(0, (self.ulysses.size, -1))).movedim(0, 1).flatten(1)
