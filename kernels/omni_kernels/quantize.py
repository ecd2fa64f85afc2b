"""Quantisation to 8 bits with one scale for each row, fused with a gather or an activation before it.

FP8 takes a row as it is. INT8 has equal steps, which an outlier would make coarse, so the row is rotated.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import INDEX_DTYPES, check_tensor
from ._custom_op import custom_op
from ._device_functions import pdl_launch_dependents, pdl_wait
from ._launch import (
    cdiv,
    contiguous,
    device_guard,
    jit,
    last_dim_contiguous,
    needs_fp32_dot,
    next_power_of_2,
    num_warps_for,
    pdl_options,
    runs_triton,
    tl,
)
from ._leading_dims import per_row
from .hadamard import block_columns, resolve_group_size, rotate, rotate_block
from .swiglu import reference as swiglu_reference

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "swiglu": swiglu_reference,
}
MIN_ABSMAX = 1e-30  # This gives a row of zeros a scale that it can be divided by.
MAX_BLOCKS_PER_ROW = 8
MIN_BLOCK_N = 1024
ELEMENTS_PER_THREAD = 8


def _activated_rows(x: Tensor, rows: Tensor | None, activation: str | None) -> Tensor:
    if rows is not None:
        x = x[rows]
    return ACTIVATIONS[activation](x.float())


def _row_scales(x: Tensor, max_value: float) -> Tensor:
    return x.abs().amax(1).clamp(min=MIN_ABSMAX) / max_value


def round_to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the values and scales of a float32 matrix."""
    scales = _row_scales(x, torch.finfo(dtype).max)
    return (x / scales[:, None]).to(dtype), scales


def reference(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    return round_to_fp8(_activated_rows(x, rows, activation), platform_of(x.device).fp8_dtype)


def int8_reference(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None, group_size: int | None = None
) -> tuple[Tensor, Tensor]:
    x = rotate(_activated_rows(x, rows, activation), group_size)
    scales = _row_scales(x, torch.iinfo(torch.int8).max)
    values = (x / scales[:, None]).round().to(torch.int8)
    return values, scales


def check_activation(activation: str | None, width: int) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected 'gelu', 'swiglu' or None")
    if activation == "swiglu" and width % 2:
        raise ValueError(f"swiglu's input is {width} wide, expected an even width")


def width_after(activation: str | None, width: int) -> int:
    """Return the width of the activation's output, given that of its input."""
    return width // 2 if activation == "swiglu" else width


def is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() == 1


def empty_quantized(x: Tensor, num_rows: int, num_columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocate 8-bit values and their scales on `x`'s device."""
    values = x.new_empty(num_rows, num_columns, dtype=dtype)
    scales = x.new_empty(num_rows, dtype=torch.float32)
    return values, scales


def fake_residual_and_fp8(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor, Tensor]:
    values, scales = empty_quantized(x, x.shape[0], x.shape[1], platform_of(x.device).fp8_dtype)
    return x.new_empty(x.shape), values, scales


def fake_residual_and_int8(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor, Tensor]:
    values, scales = empty_quantized(x, x.shape[0], x.shape[1], torch.int8)
    return x.new_empty(x.shape), values, scales


def runs_triton_fp8(x: Tensor) -> bool:
    """Whether a kernel on `x`'s device can write FP8. Triton has the type only where the hardware does."""
    return runs_triton(x) and platform_of(x.device).has_fp8


@jit
def _store_scale(scale_ptr: tl.tensor, magnitudes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Store the scale that takes the largest of `magnitudes` to DTYPE's largest, and return its inverse."""
    FP8_MAX: tl.constexpr = 448.0 if DTYPE == tl.float8e4nv else 240.0  # noqa: SIM300
    MAX_VALUE: tl.constexpr = 127.0 if DTYPE.is_int8() else FP8_MAX
    if DTYPE.is_int8():
        # INT8 has no NaN and `tl.max` passes over one, so an infinite scale keeps it from being hidden.
        magnitudes = tl.where(magnitudes == magnitudes, magnitudes, float("inf"))
    MIN_ABSMAX: tl.constexpr = 1e-30  # A kernel cannot read the module's constant.
    scale = tl.maximum(tl.max(magnitudes), MIN_ABSMAX) / MAX_VALUE
    tl.store(scale_ptr, scale)
    return 1 / scale


@jit
def _round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of DTYPE."""
    if DTYPE.is_int8():
        # A cast would truncate. Adding 1.5 * 2^23 rounds instead, and leaves the integer in the lowest bits.
        x = (x + 12582912.0).to(tl.int32, bitcast=True)
    return x.to(DTYPE)


@jit
def quantize_row(
    x: tl.tensor, scale_ptr: tl.tensor, DTYPE: tl.constexpr, GROUP_SIZE: tl.constexpr, FP32_DOT: tl.constexpr
) -> tl.tensor:
    """Store the scale of a row, which is `block_columns` padded with zeros, and return its 8-bit values."""
    x = rotate_block(x, GROUP_SIZE, FP32_DOT)
    inv_scale = _store_scale(scale_ptr, tl.abs(x), DTYPE)
    return _round_to(x * inv_scale, DTYPE)


@jit(do_not_specialize=["num_x_rows"])
def _quantize_kernel(
    x_ptr: tl.tensor,  # [num_x_rows, N], or [num_x_rows, 2 * N] for SwiGLU
    rows_ptr: tl.tensor,  # [rows], or None
    values_ptr: tl.tensor,  # [rows, N]
    scales_ptr: tl.tensor,  # [rows]
    num_x_rows: tl.tensor,
    x_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    FP32_DOT: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program quantises one row, which it reads once and keeps in registers."""
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    NUM_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    x_row = row
    if rows_ptr is not None:
        x_row = tl.load(rows_ptr + row)
        x_row = tl.minimum(tl.maximum(x_row, 0), num_x_rows - 1).to(tl.int64)
    x_ptr += x_row * x_stride

    # The row is held as a tuple of blocks. One block, padded to a power of two, could waste half the work.
    blocks: tl.tuple = ()
    absmax = tl.zeros([BLOCK_N], tl.float32)
    for start_n in tl.static_range(0, N, BLOCK_N):
        offs_n = start_n + block_columns(BLOCK_N, GROUP_SIZE)
        x_ptrs = x_ptr + offs_n
        x = tl.load(x_ptrs, mask=offs_n < N, other=0.0).to(tl.float32)
        if ACTIVATION == "gelu":
            # The tanh form is x sigmoid(2u), where u = sqrt(2/pi) (x + 0.044715 x^3).
            x *= tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
        if ACTIVATION == "swiglu":
            gate_sigmoid = tl.sigmoid(x)
            up_ptrs = x_ptr + N + offs_n
            up = tl.load(up_ptrs, mask=offs_n < N, other=0.0).to(tl.float32)
            x *= gate_sigmoid * up
        blocks = blocks + (x,)  # noqa: RUF005 (Triton cannot unpack with `*`)
        if not DTYPE.is_int8():
            absmax = tl.maximum(absmax, tl.abs(x))

    # Rotating has a loop of its own, because its barriers would keep the loads above from overlapping.
    if DTYPE.is_int8():
        rotated_blocks: tl.tuple = ()
        for i in tl.static_range(NUM_BLOCKS):
            x = rotate_block(blocks[i], GROUP_SIZE, FP32_DOT)
            rotated_blocks = rotated_blocks + (x,)  # noqa: RUF005
            absmax = tl.maximum(absmax, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)
        blocks = rotated_blocks

    inv_scale = _store_scale(scales_ptr + row, absmax, DTYPE)
    for i in tl.static_range(NUM_BLOCKS):
        offs_n = i * BLOCK_N + block_columns(BLOCK_N, GROUP_SIZE)
        tl.store(values_ptr + row * N + offs_n, _round_to(blocks[i] * inv_scale, DTYPE), mask=offs_n < N)


def _check_arguments(x: Tensor, rows: Tensor | None, activation: str | None) -> None:
    check_tensor("x", x, (None, None), x.device)
    check_tensor("rows", rows, (None,), x.device, INDEX_DTYPES)
    check_activation(activation, x.shape[1])


def _empty_outputs(
    x: Tensor, rows: Tensor | None, activation: str | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    num_rows = x.shape[0] if rows is None else rows.shape[0]
    return empty_quantized(x, num_rows, width_after(activation, x.shape[1]), dtype)


def _launch(
    x: Tensor, rows: Tensor | None, activation: str | None, dtype: torch.dtype, group_size: int = 1
) -> tuple[Tensor, Tensor]:
    x = last_dim_contiguous(x)
    values, scales = _empty_outputs(x, rows, activation, dtype)
    num_rows, num_columns = values.shape
    block_n = max(next_power_of_2(cdiv(num_columns, MAX_BLOCKS_PER_ROW)), MIN_BLOCK_N)
    # Only INT8 rows are quantised while decoding tokens, which is where launch latency counts.
    launch_options = pdl_options(x) if dtype == torch.int8 else {"USE_PDL": False}
    with device_guard(x):
        _quantize_kernel[(num_rows,)](
            x_ptr=x,
            rows_ptr=contiguous(rows),
            values_ptr=values,
            scales_ptr=scales,
            num_x_rows=x.shape[0],
            x_stride=x.stride(0),
            ACTIVATION=activation,
            GROUP_SIZE=group_size,
            FP32_DOT=needs_fp32_dot(x),
            N=num_columns,
            BLOCK_N=block_n,
            num_warps=num_warps_for(block_n // ELEMENTS_PER_THREAD, x),
            **launch_options,
        )
    return values, scales


def _flatten_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("rows") is not None:
        raise ValueError(f"x has shape {list(arguments['x'].shape)}, expected a matrix for `rows` to index")
    return per_row("x")(arguments)


def _fake_fp8(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    return _empty_outputs(x, rows, activation, platform_of(x.device).fp8_dtype)


def _fake_int8(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None, group_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _empty_outputs(x, rows, activation, torch.int8)


@custom_op(_fake_fp8, flatten_rows=_flatten_rows)
def quantize(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return FP8 `values` and float32 `scales`, where `values * scales[..., None]` is about `x`.

    Each row's largest magnitude becomes the type's largest. With `rows`, it quantises `x[rows]` of a 2D `x`.
    `activation`, which is "gelu" (the tanh form) or "swiglu", is applied first.
    It computes in float32 and rounds once.
    """
    _check_arguments(x, rows, activation)
    if not runs_triton_fp8(x) or x.shape[0] == 0:
        return reference(x, rows, activation=activation)
    return _launch(x, rows, activation, platform_of(x.device).fp8_dtype)


@custom_op(_fake_int8, flatten_rows=_flatten_rows)
def quantize_int8(
    x: Tensor, rows: Tensor | None = None, *, activation: str | None = None, group_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """As `quantize`, but to INT8, and after a Hadamard rotation of each run of `group_size` channels.

    `group_size` is a power of 4 up to 256 that divides the width, by default the largest. 1 rotates nothing.
    """
    _check_arguments(x, rows, activation)
    group_size = resolve_group_size(group_size, width_after(activation, x.shape[1]))
    if not runs_triton(x) or x.shape[0] == 0:
        return int8_reference(x, rows, activation=activation, group_size=group_size)
    return _launch(x, rows, activation, torch.int8, group_size)
