"""Tensor-parallel linear layers. Each holds only its rank's slice, and knows where that is stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import fused_linear, linear_gelu
from omni_platforms.collectives import Group

from ..checkpoint.loading import Piece, Pieced


def _share(size: int, group: Group, unit: int = 1) -> range:
    """Whole units. Where the ranks outnumber them, neighbours hold the same one."""
    start = group.rank * (size // unit) // group.size * unit
    return range(start, start + max(size // group.size, unit))


def _slice(share: range, offset: int = 0) -> slice:
    return slice(share.start + offset, share.stop + offset)


class ColumnLinear(Pieced):
    """Splits the outputs, never inside a `unit`. Several `outputs` are layers fused into one product.

    They are stored apart, or else `stored_fused`, one after the other.
    """

    def __init__(
        self,
        inputs: int,
        *outputs: int,
        group: Group,
        bias: bool = True,
        gelu: bool = False,
        unit: int = 1,
        stored_fused: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.gelu, self.stored_fused = outputs, gelu, stored_fused
        self.shares = [_share(size, group, unit) for size in outputs]
        self.weight = nn.Parameter(torch.empty(sum(map(len, self.shares)), inputs))
        self.bias = nn.Parameter(torch.empty(len(self.weight))) if bias else None

    def pieces(self, parameter: str) -> list[Piece]:
        pieces, start = [], 0
        for index, share in enumerate(self.shares):
            size, offset = self.outputs[index], 0
            if self.stored_fused:
                size, offset = sum(self.outputs), sum(self.outputs[:index])
            shape = (size, *getattr(self, parameter).shape[1:])
            pieces.append(Piece(shape, (_slice(share, offset),), (slice(start, start + len(share)),)))
            start += len(share)
        return pieces

    def forward(self, x: Tensor) -> Tensor:
        if self.gelu and self.bias is not None:
            return linear_gelu(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)

    def fused(self, x: Tensor, **folded: Any) -> tuple[Tensor, Tensor]:
        """As `fused_linear`, for layers that also decode."""
        return fused_linear(x, self.weight, self.bias, **folded)


class RowLinear(Pieced):
    """Splits the inputs, as a ColumnLinear leaves them, and sums the ranks' results."""

    def __init__(self, inputs: int, outputs: int, *, group: Group, bias: bool = True) -> None:
        super().__init__()
        self.inputs, self.group = inputs, group
        self.weight = nn.Parameter(torch.empty(outputs, inputs // group.size))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def pieces(self, parameter: str) -> list[Piece]:
        if parameter == "bias":
            return [Piece((len(self.weight),))]
        return [
            Piece((len(self.weight), self.inputs), (slice(None), _slice(_share(self.inputs, self.group))))
        ]

    def forward(self, x: Tensor) -> Tensor:
        return self.group.sum(F.linear(x, self.weight, self.bias if self.group.rank == 0 else None))

    def fused(self, x: Tensor) -> Tensor:
        return self.group.sum(fused_linear(x, self.weight, self.bias if self.group.rank == 0 else None)[1])


class Embedding(Pieced):
    """Splits the vocabulary. An id outside it gives zeros."""

    def __init__(self, tokens: int, width: int, *, group: Group) -> None:
        super().__init__()
        self.tokens, self.group, self.share = tokens, group, _share(tokens, group)
        self.weight = nn.Parameter(torch.empty(len(self.share), width))

    def pieces(self, parameter: str) -> list[Piece]:
        return [Piece((self.tokens, self.weight.shape[1]), (_slice(self.share),))]

    def forward(self, ids: Tensor) -> Tensor:
        own = ids.clamp(self.share.start, self.share.stop - 1)
        return self.group.sum(F.embedding(own - self.share.start, self.weight) * (own == ids)[:, None])


def join_columns(x: Tensor, group: Group) -> Tensor:
    """The whole output of an unfused ColumnLinear, from each rank's part."""
    return group.gather(x).movedim(0, -2).flatten(-2)
