"""A linear layer on FP8 rows and weights, in the platform's matrix library where it has that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import expect
from ._custom_op import custom_op
from ._launch import without_triton

SIZE_MULTIPLE = 16  # of a weight's sides, for the libraries


def reference(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    out = F.linear(x.float(), weight.float()) * scales[:, None] * weight_scales
    return (out if bias is None else out + bias).bfloat16()


def multiplies_fp8(weight: Tensor) -> bool:
    """Whether matrix units will take this weight as FP8."""
    return platform_of(weight.device).has_fp8 and not any(side % SIZE_MULTIPLE for side in weight.shape)


def check_weight(weight: Tensor, weight_scales: Tensor, x: Tensor) -> None:
    expect("weight", weight, (None, x.shape[1]), x, [platform_of(x.device).fp8_dtype])
    expect("weight_scales", weight_scales, (len(weight),), x, [torch.float32])


@custom_op(lambda x, scales, weight, *_: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.bfloat16))
def fp8_linear(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Return `x @ weight.T + bias` in bfloat16, where `x` and `weight` are each as `quantize` gives them."""
    expect("x", x, (None, None), x, [platform_of(x.device).fp8_dtype])
    expect("scales", scales, (len(x),), x, [torch.float32])
    check_weight(weight, weight_scales, x)
    expect("bias", bias, (len(weight),), x, [torch.bfloat16])
    product = without_triton("fp8_linear", reference, x) if multiplies_fp8(weight) else reference
    return product(x, scales, weight, weight_scales, bias)
