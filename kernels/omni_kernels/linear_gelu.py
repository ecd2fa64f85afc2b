"""A linear layer with GELU in the matrix product's epilogue, where the platform's library offers that."""

import torch.nn.functional as F
from torch import Tensor

from ._checks import expect
from ._custom_op import custom_op
from ._launch import without_triton


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


@custom_op(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `gelu_tanh(x @ weight.T + bias)` for `x` `[rows, inputs]` and `weight` `[outputs, inputs]`."""
    expect("x", x, (None, None), x)
    expect("weight", weight, (None, x.shape[1]), x, [x.dtype])
    expect("bias", bias, (len(weight),), x, [x.dtype])
    return without_triton("linear_gelu", reference, x)(x, weight, bias)
