"""GroupNorm over a channels-last map, with an optional SiLU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import expect
from ._custom_op import custom_op, like_first
from ._launch import cdiv, jit, next_power_of_2, on_device_of, runs_triton, tl

ELEMENTS_PER_TILE = 4096
TILES_PER_CHUNK = 16
MERGE_BLOCK = 1024  # with 4096, Triton 3.8's compiler crashes for Radeon targets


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
def _group_chunk_kernel(
    x_ptr: tl.tensor,
    means_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each channel's mean over some rows, and its sum of squared deviations from that, in one read."""
    chunk, rows, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)
    count = tl.minimum(row_count - chunk * TILES * ROWS, TILES * ROWS)
    x_ptr += (chunk * TILES * ROWS + rows) * WIDTH + columns[None, :]
    # Deviations from the first tile's mean are small, so that their squares do not cancel.
    x = tl.load(x_ptr, (rows < count) & (columns < WIDTH), other=0.0).to(tl.float32)
    guess = tl.sum(x, 0) / tl.minimum(count, ROWS)
    total, squares = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(TILES, loop_unroll_factor=4):
        inside = (tile * ROWS + rows < count) & (columns < WIDTH)
        x = tl.where(inside, tl.load(x_ptr + tile * ROWS * WIDTH, inside).to(tl.float32) - guess, 0.0)
        total += x
        squares += x * x
    error = tl.sum(total, 0) / count
    places = columns * tl.num_programs(0) + chunk
    tl.store(means_ptr + places, guess + error, columns < WIDTH)
    tl.store(squares_ptr + places, tl.sum(squares, 0) - count * error * error, columns < WIDTH)


@jit(do_not_specialize=["row_count", "chunks"])
def _group_merge_kernel(
    means_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    row_count: tl.tensor,
    chunks: tl.tensor,
    MEMBERS: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A group's mean and variance, from those of its channels' chunks."""
    group, parts = tl.program_id(0), MEMBERS * chunks
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, parts, BLOCK):
        own = start + tl.arange(0, BLOCK)
        counts = tl.minimum(row_count - own % chunks * CHUNK_ROWS, CHUNK_ROWS)
        totals += counts * tl.load(means_ptr + group * parts + own, own < parts, other=0.0)
    mean, totals = tl.sum(totals) / row_count / MEMBERS, tl.zeros_like(totals)
    for start in range(0, parts, BLOCK):
        own = start + tl.arange(0, BLOCK)
        counts = tl.minimum(row_count - own % chunks * CHUNK_ROWS, CHUNK_ROWS)
        apart = tl.load(means_ptr + group * parts + own, own < parts, other=mean) - mean
        totals += counts * apart * apart + tl.load(squares_ptr + group * parts + own, own < parts, other=0.0)
    tl.store(mean_ptr + group, mean)
    tl.store(variance_ptr + group, tl.sum(totals) / row_count / MEMBERS)


@jit(do_not_specialize=["row_count"])
def _group_norm_kernel(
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
    sizes = {"WIDTH": width, "ROWS": tile_rows, "BLOCK": block}
    members, chunk_rows = width // groups, tile_rows * TILES_PER_CHUNK
    chunks = cdiv(rows, chunk_rows)
    by_chunk = [x.new_empty(width, chunks, dtype=torch.float32) for _ in range(2)]
    by_group = [x.new_empty(groups, dtype=torch.float32) for _ in range(2)]
    out = x if overwrite else torch.empty_like(x)
    with on_device_of(x):
        _group_chunk_kernel[(chunks,)](x, *by_chunk, rows, TILES=TILES_PER_CHUNK, **sizes)
        _group_merge_kernel[(groups,)](
            *(*by_chunk, *by_group, rows, chunks),
            MEMBERS=members,
            CHUNK_ROWS=chunk_rows,
            BLOCK=MERGE_BLOCK,
        )
        _group_norm_kernel[(cdiv(rows, tile_rows),)](
            *(x, *by_group, weight.contiguous(), bias.contiguous(), out, rows, eps),
            SILU=silu,
            MEMBERS=members,
            **sizes,
        )
    return out
