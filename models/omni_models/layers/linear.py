"""Tensor-parallel linear layers. Each holds only its rank's slice, and knows where that is stored."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels import linear_gelu
from omni_platforms.collectives import Group

from ..checkpoint.loading import Piece, Pieced


def _share(size: int, group: Group) -> slice:
    each = size // group.size
    return slice(group.rank * each, (group.rank + 1) * each)


class ColumnLinear(Pieced):
    """Splits the outputs. Several `outputs` are separate stored layers, fused into one product."""

    def __init__(self, inputs: int, *outputs: int, group: Group, gelu: bool = False) -> None:
        super().__init__()
        self.outputs, self.group, self.gelu = outputs, group, gelu
        self.weight = nn.Parameter(torch.empty(sum(outputs) // group.size, inputs))
        self.bias = nn.Parameter(torch.empty(len(self.weight)))

    def pieces(self, parameter: str) -> list[Piece]:
        pieces, start = [], 0
        for size in self.outputs:
            stop = start + size // self.group.size
            shape = (size, *getattr(self, parameter).shape[1:])
            pieces.append(Piece(shape, source=(_share(size, self.group),), target=(slice(start, stop),)))
            start = stop
        return pieces

    def forward(self, x: Tensor) -> Tensor:
        return (linear_gelu if self.gelu else F.linear)(x, self.weight, self.bias)


class RowLinear(Pieced):
    """Splits the inputs, as a ColumnLinear leaves them, and sums the ranks' results."""

    def __init__(self, inputs: int, outputs: int, *, group: Group) -> None:
        super().__init__()
        self.inputs, self.group = inputs, group
        self.weight = nn.Parameter(torch.empty(outputs, inputs // group.size))
        self.bias = nn.Parameter(torch.empty(outputs))

    def pieces(self, parameter: str) -> list[Piece]:
        if parameter == "bias":
            return [Piece((len(self.bias),))]
        return [Piece((len(self.weight), self.inputs), source=(slice(None), _share(self.inputs, self.group)))]

    def forward(self, x: Tensor) -> Tensor:
        return self.group.sum(F.linear(x, self.weight, self.bias if self.group.rank == 0 else None))


def join_columns(x: Tensor, group: Group) -> Tensor:
    """The whole output of an unfused ColumnLinear, from each rank's part."""
    return group.gather(x).movedim(0, -2).flatten(-2)
