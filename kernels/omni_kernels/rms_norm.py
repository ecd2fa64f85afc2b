"""RMS norm over rows, with an optional SiLU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import expect
from ._custom_op import custom_op, like_first
from ._launch import (
    cdiv,
    dense_rows,
    jit,
    next_power_of_2,
    on_device_of,
    runs_triton,
    tl,
    warps_of,
    without_triton,
)

ELEMENTS_PER_PROGRAM = 4096


def reference(x: Tensor, weight: Tensor, *, eps: float = 1e-6, silu: bool = False) -> Tensor:
    wide = x.float()
    out = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()
    return (F.silu(out) if silu else out).to(x.dtype)


@jit(do_not_specialize=["row_count"])
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    x = tl.load(x_ptr + rows * x_stride + columns, inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
    out = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight
    if SILU:
        out *= tl.sigmoid(out)
    tl.store(out_ptr + rows * WIDTH + columns, out, inside)


@custom_op(like_first)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, silu: bool = False) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight`, through SiLU if asked.

    `x` is `[rows, width]` and `weight` is `[width]`. Computes in float32 and rounds once.
    """
    expect("x", x, (None, None), x)
    rows, width = x.shape
    expect("weight", weight, (width,), x)
    if not runs_triton(x):
        return without_triton("rms_norm", reference, x)(x, weight, eps=eps, silu=silu)

    x = dense_rows(x)
    out = x.new_empty(rows, width)
    block = next_power_of_2(width)
    rows_per_program = max(ELEMENTS_PER_PROGRAM // block, 1)
    with on_device_of(x):
        _rms_norm_kernel[(cdiv(rows, rows_per_program),)](
            *(x, dense_rows(weight), out, rows, x.stride(0), eps),
            WIDTH=width,
            SILU=silu,
            ROWS=rows_per_program,
            BLOCK=block,
            num_warps=warps_of(256, x),
        )
    return out
