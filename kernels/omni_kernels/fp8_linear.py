"""A linear layer on FP8 inputs and weights, with an optional activation after it.

Without an activation, the matmul goes to the vendor's library, or to `_scaled_mm` where that library fails.
With one, `_scaled_mm` applies the activation in its epilogue. That takes a tenth longer, but it
saves writing the widest tensor of a transformer block and reading it back.
"""

from torch import Tensor

from omni_platforms import platform_of

from ._custom_op import custom_op
from ._launch import runs_triton, without_triton
from ._leading_dims import per_row
from ._scaled_mm import check_operands, empty_output, has_aligned_sizes, reference, scaled_mm
from .quantize import ACTIVATIONS
from .swiglu import swiglu


def multiplies_fp8(weight: Tensor) -> bool:
    """Whether the device's tensor cores can multiply a weight of this shape in FP8."""
    return platform_of(weight.device).has_fp8 and has_aligned_sizes(weight)


def _without_activation(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    config = platform_of(x.device).fp8_gemm_tiles(x.shape[0], weight.shape[0])
    if config is None:  # The vendor's library can be trusted with this shape.
        library_gemm = without_triton("fp8_linear", reference, x)
        return library_gemm(x, scales, weight, weight_scales, bias)
    if runs_triton(x):
        return scaled_mm(x, scales, weight, weight_scales, bias, activation=None, config=config)
    return reference(x, scales, weight, weight_scales, bias)


@custom_op(empty_output, flatten_rows=per_row("x", "scales"))
def fp8_linear(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias` in bfloat16. `x`, `weight` and their scales come from `quantize`.

    `activation`, which is "gelu" (the tanh form) or "swiglu", is applied to the result.
    """
    platform = platform_of(x.device)
    check_operands(x, scales, weight, weight_scales, bias, activation, platform.fp8_dtype)
    is_empty = x.shape[0] == 0 or weight.shape[0] == 0
    if is_empty or not multiplies_fp8(weight):
        return reference(x, scales, weight, weight_scales, bias, activation=activation)

    if activation is not None and runs_triton(x):
        config = platform.fp8_tiles()
        if config is not None:
            return scaled_mm(x, scales, weight, weight_scales, bias, activation, config)

    out = _without_activation(x, scales, weight, weight_scales, bias)
    return swiglu(out) if activation == "swiglu" else ACTIVATIONS[activation](out)
