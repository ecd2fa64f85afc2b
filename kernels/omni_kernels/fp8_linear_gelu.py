"""An FP8 linear layer whose epilogue applies GELU and writes FP8, ready for the next layer.

A row's scale is needed before the row is complete, so it comes from a bound, by Cauchy-Schwarz:

    |gelu(x . w + b)| <= |x . w + b| <= norm(x) * max(norm(w)) + max(|b|)

In DINOv2-small the bound is 8 to 23 times a row's largest value. That costs almost nothing, since FP8
is as precise at 1/28,000 of its largest value as at the top. SwiGLU has no such epilogue: it multiplies
two outputs, which would square that factor.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._custom_op import custom_op
from ._launch import cdiv, contiguous, device_guard, jit, num_warps_for, runs_triton, tl
from ._leading_dims import per_row
from ._scaled_mm import Epilogue, check_operands, launch, store_tile
from .fp8_linear import fp8_linear, multiplies_fp8
from .quantize import MIN_ABSMAX, empty_quantized, quantize

BLOCK_ROWS = 8
BLOCK_K = 1024
NUM_THREADS = 128


def reference(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    fp8_dtype = platform_of(x.device).fp8_dtype
    rows = x.float() * scales[:, None]
    matrix = weight.float() * weight_scales[:, None]
    bounds = rows.norm(dim=1) * matrix.norm(dim=1).max()
    out = F.linear(rows, matrix)
    if bias is not None:
        bounds += bias.abs().max()
        out += bias
    out_scales = bounds.clamp(min=MIN_ABSMAX) / torch.finfo(fp8_dtype).max
    return (F.gelu(out, approximate="tanh") / out_scales[:, None]).to(fp8_dtype), out_scales


@jit
def _row_norms(
    values_ptr: tl.tensor, scales_ptr: tl.tensor, rows: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return the L2 norms of those rows of an FP8 matrix."""
    squares = tl.zeros(rows.shape, tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(values_ptr + rows[:, None] * K + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
        squares += tl.sum(values * values, 1)
    return tl.sqrt(squares) * tl.abs(tl.load(scales_ptr + rows))


@jit
def _block_rows(num_rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Return this program's rows. Those past the end repeat the last."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), num_rows - 1)


@jit
def _weight_maxima_kernel(
    weight_ptr: tl.tensor,  # [N, K]
    weight_scales_ptr: tl.tensor,  # [N]
    bias_ptr: tl.tensor,  # [N], or None
    maxima_ptr: tl.tensor,  # [2], from zero: the largest norm of a row, and the largest bias
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = _block_rows(N, BLOCK_ROWS)
    norms = _row_norms(weight_ptr, weight_scales_ptr, rows, K, BLOCK_K)
    tl.atomic_max(maxima_ptr, tl.max(norms), sem="relaxed")
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + rows).to(tl.float32)
        tl.atomic_max(maxima_ptr + 1, tl.max(tl.abs(bias)), sem="relaxed")


@jit(do_not_specialize=["M"])
def _out_scales_kernel(
    x_ptr: tl.tensor,  # [M, K]
    scales_ptr: tl.tensor,  # [M]
    maxima_ptr: tl.tensor,  # [2]
    out_scales_ptr: tl.tensor,  # [M]
    M: tl.tensor,
    K: tl.constexpr,
    FP8_MAX: tl.constexpr,
    MIN_ABSMAX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = _block_rows(M, BLOCK_ROWS)
    bounds = _row_norms(x_ptr, scales_ptr, rows, K, BLOCK_K) * tl.load(maxima_ptr) + tl.load(maxima_ptr + 1)
    tl.store(out_scales_ptr + rows, tl.maximum(bounds, MIN_ABSMAX) / FP8_MAX)


@jit
def _fp8_epilogue(
    tile: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    out: tl.tensor,
    args: tl.tuple,
) -> None:
    (out_scales_ptr,) = args
    offs_m = start_m + tl.arange(0, tile.shape[0])
    inv_scales = 1 / tl.load(out_scales_ptr + offs_m, mask=offs_m < M, other=1.0)
    store_tile(tile * inv_scales[:, None], start_m, start_n, M, N, out)


def _fill_out_scales(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out_scales: Tensor
) -> None:
    maxima = scales.new_zeros(2)
    common_arguments = {
        "maxima_ptr": maxima,
        "K": x.shape[1],
        "BLOCK_ROWS": BLOCK_ROWS,
        "BLOCK_K": BLOCK_K,
        "num_warps": num_warps_for(NUM_THREADS, x),
    }
    with device_guard(x):
        _weight_maxima_kernel[(cdiv(len(weight), BLOCK_ROWS),)](
            weight_ptr=weight.contiguous(),
            weight_scales_ptr=weight_scales.contiguous(),
            bias_ptr=contiguous(bias),
            N=len(weight),
            **common_arguments,
        )
        _out_scales_kernel[(cdiv(len(x), BLOCK_ROWS),)](
            x_ptr=x.contiguous(),
            scales_ptr=scales.contiguous(),
            out_scales_ptr=out_scales,
            M=len(x),
            FP8_MAX=torch.finfo(x.dtype).max,
            MIN_ABSMAX=MIN_ABSMAX,
            **common_arguments,
        )


def _empty_outputs(x: Tensor, scales: Tensor, weight: Tensor, *args: object) -> tuple[Tensor, Tensor]:
    return empty_quantized(x, x.shape[0], weight.shape[0], x.dtype)


@custom_op(_empty_outputs, flatten_rows=per_row("x", "scales"))
def fp8_linear_gelu(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `gelu_tanh(x @ weight.T + bias)` as FP8 values and scales. The operands are `fp8_linear`'s.

    It stands for `quantize` after `fp8_linear`, but a row's largest value may lie far below the type's.
    """
    platform = platform_of(x.device)
    check_operands(x, scales, weight, weight_scales, bias, None, platform.fp8_dtype)
    config = platform.fp8_tiles()
    is_empty = len(x) == 0 or len(weight) == 0
    if is_empty or config is None or not runs_triton(x) or not multiplies_fp8(weight):
        return quantize(fp8_linear(x, scales, weight, weight_scales, bias), activation="gelu")

    out, out_scales = _empty_outputs(x, scales, weight)
    _fill_out_scales(x, scales, weight, weight_scales, bias, out_scales)
    epilogue = Epilogue(_fp8_epilogue, out, (out_scales,))
    launch(x, scales, weight, weight_scales, bias, "gelu", config, epilogue)
    return out, out_scales
