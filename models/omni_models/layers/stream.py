"""One set of weights in a diffusion transformer's block, and its modulation."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from omni_platforms.collectives import Group

from .joint_attention import Heads
from .linear import ColumnLinear, RowLinear, join_columns
from .norm import Residual

STEPS_MODULATED_AT_ONCE = 64


class BlockSizes:
    """What follows from the two sizes that every denoiser's config has."""

    num_attention_heads: int
    attention_head_dim: int

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_attention_heads, self.attention_head_dim)


class Stream(nn.Module):
    """Attention's projections and an MLP. A `modulation` holds a shift, a scale and a gate for each."""

    def __init__(self, width: int, time_width: int, group: Group, sets: int = 1) -> None:
        super().__init__()
        self.modulation = ColumnLinear(time_width, 6 * sets * width, group=group)
        self.qkv = ColumnLinear(width, width, width, width, group=group)
        self.out = RowLinear(width, width, group=group)
        self.up = ColumnLinear(width, 4 * width, group=group, gelu=True)
        self.down = RowLinear(4 * width, width, group=group)

    def before_attention(self, residual: Residual, modulation: Tensor) -> tuple[Residual, Tensor]:
        """Also returns the queries, keys and values."""
        shift, scale = modulation[:2]
        residual, normed = residual.norm(shift, scale)
        return residual, self.qkv(normed)

    def after_attention(self, residual: Residual, attended: Tensor, modulation: Tensor) -> Residual:
        attention_gate, shift, scale, mlp_gate = modulation[2:]
        residual, normed = residual.plus(self.out(attended), attention_gate).norm(shift, scale)
        return residual.plus(self.down(self.up(normed)), mlp_gate)


def modulate(streams: Iterable[Stream], times: Tensor, group: Group) -> Tensor:
    """`[times, streams, outputs]`. With many times at once, no step reads the modulation weights."""
    return join_columns(torch.stack([stream.modulation(times) for stream in streams], 1), group)
