"""A linear layer with GELU in the matmul's epilogue, where the platform's library offers that."""

import torch.nn.functional as F
from torch import Tensor

from ._checks import check_tensor
from ._custom_op import custom_op
from ._launch import without_triton
from ._leading_dims import per_row


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def _fake(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@custom_op(_fake, flatten_rows=per_row("x"))
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `gelu_tanh(x @ weight.T + bias)`.

    `x` is `[..., in_features]` and `weight` is `[out_features, in_features]`.
    """
    device = x.device
    check_tensor("x", x, (None, None), device)
    check_tensor("weight", weight, (None, x.shape[1]), device, [x.dtype])
    check_tensor("bias", bias, weight.shape[:1], device, [x.dtype])
    impl = without_triton("linear_gelu", reference, x)
    return impl(x, weight, bias)
