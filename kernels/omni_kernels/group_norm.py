"""GroupNorm over a channels-last map, with an optional SiLU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import expect
from ._custom_op import custom_op, like_first
from ._launch import jit, next_power_of_2, on_device_of, runs_triton, tl

ELEMENTS_PER_TILE = 4096
TILES_PER_SUM = 16


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    groups: int = 32,
    eps: float = 1e-6,
    silu: bool = False,
    overwrite: bool = False,
) -> Tensor:
    grouped = x.float().unflatten(1, (groups, -1))
    variance, mean = torch.var_mean(grouped, dim=(0, 2), correction=0, keepdim=True)
    out = ((grouped - mean) * torch.rsqrt(variance + eps)).flatten(1) * weight + bias
    return (F.silu(out) if silu else out).to(x.dtype)


@jit(do_not_specialize=["row_count"])
def _sum_kernel(
    x_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each channel's sum over some rows: of the values, or given their means, of the squared deviations."""
    chunk, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(TILES, loop_unroll_factor=4):
        rows = (chunk * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < row_count) & (columns < WIDTH)
        x = tl.load(x_ptr + rows * WIDTH + columns, inside, other=0.0).to(tl.float32)
        if mean_ptr is not None:
            x = tl.where(inside, x - tl.load(mean_ptr + columns // MEMBERS, columns < WIDTH), 0.0)
            x *= x
        total += x
    tl.store(sums_ptr + chunk * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@jit(do_not_specialize=["row_count"])
def _kernel(
    x_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    x = tl.load(x_ptr + rows * WIDTH + columns, inside).to(tl.float32)
    mean = tl.load(mean_ptr + columns // MEMBERS, columns < WIDTH)
    scale = tl.rsqrt(tl.load(variance_ptr + columns // MEMBERS, columns < WIDTH, other=1.0) + eps)
    out = (x - mean) * (scale * tl.load(weight_ptr + columns, columns < WIDTH).to(tl.float32))
    out += tl.load(bias_ptr + columns, columns < WIDTH).to(tl.float32)
    if SILU:
        out *= tl.sigmoid(out)
    tl.store(out_ptr + rows * WIDTH + columns, out, inside)


@custom_op(like_first, overwrite=False)
def group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    groups: int = 32,
    eps: float = 1e-6,
    silu: bool = False,
    overwrite: bool = False,
) -> Tensor:
    """Normalise each group of channels of `x` `[pixels, channels]` over all the pixels.

    With `overwrite` the result may take `x`'s memory. Computes in float32 and rounds once.
    """
    expect("x", x, (None, None), x)
    rows, width = x.shape
    expect("weight", weight, (width,), x)
    expect("bias", bias, (width,), x)
    if groups < 1 or width % groups or not x.numel():
        raise ValueError(f"x must not be empty, and {groups} groups must divide its {width} channels")
    if not runs_triton(x):
        return reference(x, weight, bias, groups=groups, eps=eps, silu=silu)

    x, block = x.contiguous(), next_power_of_2(width)
    tile_rows = max(ELEMENTS_PER_TILE // block, 1)
    sizes = {"WIDTH": width, "MEMBERS": width // groups, "ROWS": tile_rows, "BLOCK": block}

    def average(around: Tensor | None) -> Tensor:
        sums = x.new_empty(-(-rows // (tile_rows * TILES_PER_SUM)), width, dtype=torch.float32)
        _sum_kernel[(len(sums),)](x, around, sums, rows, TILES=TILES_PER_SUM, **sizes)
        return sums.sum(0).view(groups, -1).sum(1) / (x.numel() // groups)

    out = x if overwrite else torch.empty_like(x)
    with on_device_of(x):
        mean = average(None)
        _kernel[(-(-rows // tile_rows),)](
            *(x, mean, average(mean), weight.contiguous(), bias.contiguous(), out, rows, eps),
            SILU=silu,
            **sizes,
        )
    return out
