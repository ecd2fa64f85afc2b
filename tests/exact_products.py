"""Checks an 8-bit product on operands whose sums are exact, so that only the epilogue rounds."""

import pytest
import torch
import torch.nn.functional as F

from omni_platforms import MatmulConfig, platform_of
from omni_platforms.cuda import HOPPER_INT8_TILE, HOPPER_TILE, MEDIUM_TILE

PATHS = ["persistent", "pointers"]


def tiles_for(device, path, dtype):
    """The tile that a GPU uses on that path of our 8-bit matmul, or a small one for the interpreter."""
    if device.type == "cpu":
        return MatmulConfig(16, 128, num_warps=4, num_stages=1, persistent=path == "persistent")
    platform = platform_of(device)
    if dtype != torch.int8 and not platform.has_fp8:
        pytest.skip("this GPU has no FP8")
    if path == "pointers":
        return MEDIUM_TILE
    if platform.fp8_tiles() is None:
        pytest.skip("only Hopper runs the persistent path")
    return HOPPER_INT8_TILE if dtype == torch.int8 else HOPPER_TILE


def whole_numbers(x, dtype):
    """Round `x` to whole numbers, whose sums are exact even in FP8's fast accumulation.

    The result has the strides of `x`. Around it lies NaN, or in INT8 the largest value.
    """
    is_int8 = dtype == torch.int8
    num_elements = x.untyped_storage().size() // x.element_size()
    storage = x.new_full([num_elements], 127 if is_int8 else torch.nan).to(dtype)
    values = (30 * x).clamp(-127, 127) if is_int8 else x
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(values.round())


def exact_operands(device, dtype, make, shape, has_bias, first_gain=1):
    """Return a product's operands, and its result in float64. `first_gain` scales the first output."""
    rows, out_features, in_features = shape
    x = whole_numbers(make(device, rows, in_features), dtype)
    weight = whole_numbers(make(device, out_features, in_features), dtype)
    scales = make(device, rows, extreme=True).float().abs()
    weight_scales = make(device, out_features).float().abs() / (900 if dtype == torch.int8 else 1)
    weight_scales[:1] *= first_gain
    bias = make(device, out_features) if has_bias else None
    linear = x.double() @ weight.double().T * scales[:, None] * weight_scales + (bias if has_bias else 0)
    return (x, scales, weight, weight_scales, bias), linear


def activated(linear, activation):
    """Return the exact activation, and the error allowed for the kernel's tanh, which is good to 11 bits."""
    exact = linear
    tanh_factor = torch.zeros_like(linear)
    if activation == "swiglu":
        gate, up = linear.chunk(2, dim=1)
        exact = F.silu(gate) * up
        tanh_factor = gate * up
    elif activation == "gelu":
        exact = F.gelu(linear, approximate="tanh")
        tanh_factor = linear
    return exact, 2**-11 * tanh_factor.abs()


def check_product(product, device, dtype, make, shape, activation, has_bias):
    operands, linear = exact_operands(device, dtype, make, shape, has_bias)
    got = product(*operands, activation=activation)

    exact, tanh_error = activated(linear, activation)
    rounding = torch.finfo(torch.bfloat16).eps * exact.abs() + tanh_error
    assert got.shape == exact.shape
    assert got.dtype == torch.bfloat16
    assert ((got - exact).abs() <= rounding + 1e-5).all()
