"""A linear layer on INT8 inputs and weights, with an optional activation after it."""

import torch
from torch import Tensor

from omni_platforms import platform_of

from ._custom_op import custom_op
from ._launch import runs_triton
from ._leading_dims import per_row
from ._scaled_mm import check_operands, empty_output, has_aligned_sizes, reference, scaled_mm
from .fused_linear import MAX_DECODE_ROWS, decode_matmul


@custom_op(empty_output, flatten_rows=per_row("x", "scales"))
def int8_linear(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias` in bfloat16, summed in int32.

    `x`, `weight` and their scales come from `quantize_int8` with one `group_size`, so the rotations cancel.
    `activation`, which is "gelu" (the tanh form) or "swiglu", is applied to the result.
    """
    check_operands(x, scales, weight, weight_scales, bias, activation, torch.int8)
    num_rows = x.shape[0]
    out_features = weight.shape[0]
    is_empty = num_rows == 0 or out_features == 0
    if is_empty or not runs_triton(x) or not has_aligned_sizes(weight):
        return reference(x, scales, weight, weight_scales, bias, activation=activation)
    if num_rows <= MAX_DECODE_ROWS and activation != "gelu":  # The decode kernel has only SwiGLU.
        return decode_matmul(x, weight, bias, weight_scales, gated=activation == "swiglu", x_scales=scales)
    config = platform_of(x.device).int8_tiles(num_rows, out_features)
    return scaled_mm(x, scales, weight, weight_scales, bias, activation, config)
