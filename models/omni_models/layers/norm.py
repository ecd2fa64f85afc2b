"""Norm layers over packed rows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_kernels import modulated_norm, rms_norm


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class Residual(NamedTuple):
    """The residual stream `x + gate * update`. The sum is left to the next norm, which reads it anyway."""

    x: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None

    def norm(self, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The summed stream, and its modulated LayerNorm."""
        return modulated_norm(self.x, shift, scale, update=self.update, gate=self.gate)
