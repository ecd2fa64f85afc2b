"""An FP8 linear layer whose epilogue applies the activation and writes FP8, ready for the next layer.

A row has one scale, but each tile must be stored before the row's other tiles are known. So scales come
from a coarse series, in which each is 256 times the last, and a tile takes the smallest that holds it. Most
tiles of a row then agree. A second kernel gives the row its largest scale, and rewrites the other tiles.

FP8 is as precise at 1/28,000 of its largest value as at the top, so it has the range for this. The cost is
that a row's largest value is rounded like the others, where `quantize` holds it exactly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from omni_platforms import platform_of

from ._custom_op import custom_op
from ._launch import TMA_ALIGNMENT, cdiv, device_guard, jit, next_power_of_2, num_warps_for, runs_triton, tl
from ._leading_dims import per_row
from ._scaled_mm import Epilogue, check_operands, float32_reference, launch, store_tile
from .fp8_linear import fp8_linear, multiplies_fp8
from .quantize import MIN_ABSMAX, empty_quantized, quantize, width_after

# A scale holds values up to 2 ** (5 + 8 * k). So tiles that peak between 1/8 and 32 share a scale:
# only 6% of SmolLM2's tiles are rewritten, and under 1% of DINOv2-small's.
EXPONENT_OFFSET = 5
EXPONENT_STEP = 8
RESCALE_BLOCK_TILES = 16
RESCALE_THREADS = 64


def coarse_scales(absmax: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the smallest scales of the series that hold values up to `absmax`."""
    steps = torch.ceil((absmax.clamp(min=MIN_ABSMAX).log2() - EXPONENT_OFFSET) / EXPONENT_STEP)
    return torch.exp2(EXPONENT_OFFSET + EXPONENT_STEP * steps) / torch.finfo(dtype).max


def reference(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    out = float32_reference(*args, **kwargs)
    fp8_dtype = platform_of(out.device).fp8_dtype
    out_scales = coarse_scales(out.abs().amax(1), fp8_dtype)
    return (out / out_scales[:, None]).to(fp8_dtype), out_scales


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
    tile_scales_ptr, fp8_max, min_absmax, exponent_offset, exponent_step = args
    absmax = tl.maximum(tl.max(tl.abs(tile), 1), min_absmax)
    steps = tl.ceil((tl.log2(absmax) - exponent_offset) / exponent_step)
    tile_scales = tl.exp2(exponent_offset + exponent_step * steps) / fp8_max

    TILE_N: tl.constexpr = tile.shape[1]
    offs_m = start_m.to(tl.int64) + tl.arange(0, tile.shape[0])
    tile_scale_ptrs = tile_scales_ptr + offs_m * tl.cdiv(N, TILE_N) + start_n // TILE_N
    tl.store(tile_scale_ptrs, tile_scales, mask=offs_m < M)
    store_tile(tile * (1 / tile_scales)[:, None], start_m, start_n, M, N, out)


@jit
def _rescale_kernel(
    out_ptr: tl.tensor,  # [M, N]
    tile_scales_ptr: tl.tensor,  # [M, NUM_TILES]
    out_scales_ptr: tl.tensor,  # [M]
    N: tl.constexpr,
    TILE_N: tl.constexpr,
    NUM_TILES: tl.constexpr,
    PADDED_NUM_TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """Each program brings one row's tiles to one scale."""
    row = tl.program_id(0).to(tl.int64)
    tile_scales_ptr += row * NUM_TILES
    all_tile_scales = tl.load(tile_scales_ptr + tl.minimum(tl.arange(0, PADDED_NUM_TILES), NUM_TILES - 1))
    row_scale = tl.max(all_tile_scales)
    tl.store(out_scales_ptr + row, row_scale)

    if tl.min(all_tile_scales) < row_scale:
        for first_tile in range(0, NUM_TILES, BLOCK_TILES):
            tiles = first_tile + tl.arange(0, BLOCK_TILES)[:, None]
            tile_scales = tl.load(tile_scales_ptr + tiles, mask=tiles < NUM_TILES, other=row_scale)
            offs_n = tiles * TILE_N + tl.arange(0, TILE_N)[None, :]
            out_ptrs = out_ptr + row * N + offs_n
            mask = (tile_scales < row_scale) & (offs_n < N)
            values = tl.load(out_ptrs, mask=mask, other=0.0).to(tl.float32)
            tl.store(out_ptrs, values * (tile_scales / row_scale), mask=mask)


def _empty_outputs(
    x: Tensor, scales: Tensor, weight: Tensor, *args: object, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    return empty_quantized(x, x.shape[0], width_after(activation, weight.shape[0]), x.dtype)


@custom_op(_empty_outputs, flatten_rows=per_row("x", "scales"))
def fp8_linear_quantize(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return what `fp8_linear` would, as FP8 values and a scale for each row.

    It stands for `quantize` after `fp8_linear`, but a scale may be up to 256 times what its row needs.
    """
    platform = platform_of(x.device)
    check_operands(x, scales, weight, weight_scales, bias, activation, platform.fp8_dtype)
    config = platform.fp8_tiles()
    out_features = width_after(activation, len(weight))
    is_empty = len(x) == 0 or len(weight) == 0
    is_aligned = multiplies_fp8(weight) and out_features % TMA_ALIGNMENT == 0
    if is_empty or config is None or not runs_triton(x) or not is_aligned:
        return quantize(fp8_linear(x, scales, weight, weight_scales, bias), activation=activation)

    tile_n = width_after(activation, config.block_n)
    num_tiles = cdiv(out_features, tile_n)
    out, out_scales = _empty_outputs(x, scales, weight, activation=activation)
    tile_scales = out_scales.new_empty(len(x), num_tiles)
    series = (torch.finfo(out.dtype).max, MIN_ABSMAX, EXPONENT_OFFSET, EXPONENT_STEP)
    epilogue = Epilogue(_fp8_epilogue, out, (tile_scales, *series))
    launch(x, scales, weight, weight_scales, bias, activation, config, epilogue)
    with device_guard(x):
        _rescale_kernel[(len(x),)](
            out_ptr=out,
            tile_scales_ptr=tile_scales,
            out_scales_ptr=out_scales,
            N=out_features,
            TILE_N=tile_n,
            NUM_TILES=num_tiles,
            PADDED_NUM_TILES=next_power_of_2(num_tiles),
            BLOCK_TILES=RESCALE_BLOCK_TILES,
            num_warps=num_warps_for(RESCALE_THREADS, x),
        )
    return out, out_scales
