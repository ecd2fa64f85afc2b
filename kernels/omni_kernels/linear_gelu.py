"""A linear layer with GELU in the matrix product's epilogue, where the platform's library offers that."""

import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._launch import expect


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `gelu_tanh(x @ weight.T + bias)` for `x` `[rows, inputs]` and `weight` `[outputs, inputs]`."""
    expect("x", x, (None, None), x)
    expect("weight", weight, (None, x.shape[1]), x)
    expect("bias", bias, (len(weight),), x)
    fused = platform_of(x.device).linear_gelu(x, weight, bias)
    return reference(x, weight, bias) if fused is None else fused
