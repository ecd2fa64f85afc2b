"""Widening an FP8 weight, for a matmul whose rows keep their precision. It needs no FP8 hardware."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import check_tensor
from ._custom_op import custom_op
from ._device_functions import FP8_EXPONENT_BIASES, upcast_e4m3
from ._launch import cdiv, device_guard, jit, num_warps_for, runs_triton, tl

BLOCK_N = 2048
NUM_THREADS = 128


def reference(values: Tensor, scales: Tensor, out: Tensor) -> None:
    out.copy_(values).mul_(scales[:, None])  # Every type of `out` holds the values exactly.


@jit
def _dequantize_fp8_kernel(
    bytes_ptr: tl.tensor,  # [rows, N]
    scales_ptr: tl.tensor,  # [rows]
    out_ptr: tl.tensor,  # [rows, N]
    N: tl.constexpr,
    EXPONENT_BIAS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    BLOCKS_PER_ROW: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // BLOCKS_PER_ROW).to(tl.int64)
    offs_n = tl.program_id(0) % BLOCKS_PER_ROW * BLOCK_N + tl.arange(0, BLOCK_N)
    bits = tl.load(bytes_ptr + row * N + offs_n, mask=offs_n < N, other=0)
    values = upcast_e4m3(bits, EXPONENT_BIAS, TO_FP32=True)
    # The upcast reads NaN as a number. AMD's type, whose bias is 8, keeps its NaN where minus zero would be.
    is_nan = bits == -0x80 if EXPONENT_BIAS == 8 else (bits & 0x7F) == 0x7F
    values = tl.where(is_nan, float("nan"), values)
    tl.store(out_ptr + row * N + offs_n, values * tl.load(scales_ptr + row), mask=offs_n < N)


@custom_op(mutates_args=["out"])
def dequantize_fp8(values: Tensor, scales: Tensor, out: Tensor) -> None:
    """Fill the contiguous `out`, `[rows, width]`, with `values * scales[:, None]`: undo `quantize`.

    It computes in float32 and rounds once.
    """
    device = out.device
    check_tensor("out", out, (None, None), device)
    num_rows, width = out.shape
    check_tensor("values", values, (num_rows, width), device, FP8_EXPONENT_BIASES)
    check_tensor("scales", scales, (num_rows,), device, [torch.float32])
    if not out.is_contiguous():
        raise ValueError("out must be contiguous")
    if num_rows == 0 or not runs_triton(out):
        reference(values, scales, out)
        return

    with device_guard(out):
        _dequantize_fp8_kernel[(num_rows * cdiv(width, BLOCK_N),)](
            bytes_ptr=values.contiguous().view(torch.int8),
            scales_ptr=scales.contiguous(),
            out_ptr=out,
            N=width,
            EXPONENT_BIAS=FP8_EXPONENT_BIASES[values.dtype],
            BLOCK_N=BLOCK_N,
            num_warps=num_warps_for(NUM_THREADS, out),
        )
