"""A language model's linear layer, with the residual sum and norm before it and the activation after.

Up to 16 rows, as in decoding, the time is that of reading the weights, and all of it is one kernel.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import expect
from ._custom_op import custom_op
from ._launch import (
    await_inputs,
    jit,
    multiplies_wide,
    next_power_of_2,
    on_device_of,
    overlapping,
    product,
    runs_triton,
    start_next_kernel,
    tl,
)
from .fp8_linear import check_weight
from .residual_norm import check, residual_norm
from .residual_norm import reference as residual_norm_reference
from .swiglu import reference as swiglu_reference
from .swiglu import swiglu

MOST_ROWS = 16
MOST_NORMED_ROWS = 8  # in a program, or registers spill; its neighbour then finds the weights in the cache


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, weight_scales: Tensor | None) -> Tensor:
    if weight_scales is None:
        return F.linear(x, weight, bias)
    return F.linear(x, weight.float().mul_(weight_scales[:, None]).to(x.dtype), bias)


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    update: Tensor | None = None,
    update_weight: Tensor | None = None,
    weight_scales: Tensor | None = None,
    *,
    gated: bool = False,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    normed = x
    if norm is not None:
        x, normed = residual_norm_reference(x, norm, update=update, update_weight=update_weight, eps=eps)
    out = _linear(normed, weight, bias, weight_scales)
    return x, swiglu_reference(out) if gated else out


@jit
def _widen(weight: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if weight.dtype == tl.uint8:  # E4M3 where Triton lacks it: its bits, as a float16 that is 256x too small
        bits = weight.to(tl.uint16)
        weight = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return weight.to(dtype)


@jit(do_not_specialize=["row_count"])
def _kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    update_ptr: tl.tensor,
    update_weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    rows, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    lines = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    wanted = lines < OUTPUTS * (1 + GATED)
    if GATED:  # each gate beside its own up
        lines = lines % 2 * OUTPUTS + lines // 2
    if update_weight_ptr is not None:
        update_squares = tl.zeros([ROWS, 1024], tl.float32)
        for start in tl.static_range(0, INPUTS, 1024):
            span = start + tl.arange(0, 1024)[None, :]
            part = tl.load(update_ptr + rows * INPUTS + span, (rows < row_count) & (span < INPUTS), other=0.0)
            update_squares += part.to(tl.float32) * part.to(tl.float32)
        update_scale = tl.rsqrt(tl.sum(update_squares, 1, keep_dims=True) / INPUTS + eps)

    total = tl.zeros([BLOCK_OUT, ROWS], tl.float32)
    squares = tl.zeros([ROWS, BLOCK_IN], tl.float32)
    weight_ptr += lines[:, None].to(tl.int64) * INPUTS
    for start in tl.range(0, INPUTS, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        places, inside = rows * INPUTS + columns, (rows < row_count) & (columns < INPUTS)
        weight = tl.load(weight_ptr + columns, wanted[:, None] & (columns < INPUTS), other=0.0)
        x = tl.load(x_ptr + places, inside, other=0.0)
        if update_ptr is not None:
            update = tl.load(update_ptr + places, inside, other=0.0).to(tl.float32)
            if update_weight_ptr is not None:
                update *= update_scale * tl.load(update_weight_ptr + columns, columns < INPUTS, other=0.0)
            x = (x.to(tl.float32) + update).to(x.dtype)
            tl.store(residual_ptr + places, x, inside & (tile == 0))
        if norm_ptr is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            x = (wide * tl.load(norm_ptr + columns, columns < INPUTS, other=0.0)).to(x.dtype)
        total = product(_widen(weight, x.dtype), x.T, total, WIDE)  # weights on the units' long side

    start_next_kernel(OVERLAP)  # no sooner: while it waited, it would hold shared memory
    total = total.T
    if weight_scales_ptr is not None:
        total *= tl.load(weight_scales_ptr + lines, wanted, other=0.0)[None, :]
    if norm_ptr is not None:  # a scale for the whole row, so it can wait until now
        total *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / INPUTS + eps)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + lines, wanted, other=0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(total.reshape(ROWS, BLOCK_OUT // 2, 2))
        total = gate * tl.sigmoid(gate) * up
    outputs = tile * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(out_ptr + rows * OUTPUTS + outputs, total, (rows < row_count) & (outputs < OUTPUTS))


def _fake(x: Tensor, weight: Tensor, *_: object, gated: bool = False, **__: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], weight.shape[0] // (1 + gated))


@custom_op(_fake)
def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    update: Tensor | None = None,
    update_weight: Tensor | None = None,
    weight_scales: Tensor | None = None,
    *,
    gated: bool = False,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Return `r` and `h @ weight.T + bias`, through `swiglu` if `gated`.

    With `norm`, `r, h = residual_norm(x, norm, ...)`; without it both are `x`. `x` is `[rows, inputs]`
    and `weight` is `[outputs, inputs]`. The product is summed in float32. With `weight_scales`, the two
    are as `quantize` gives them; the rows keep their precision.
    """
    check(x, norm, update, update_weight)
    if weight_scales is None:
        expect("weight", weight, (None, x.shape[1]), x, [x.dtype])
    else:
        check_weight(weight, weight_scales, x)
    expect("bias", bias, (len(weight),), x, [x.dtype])
    if gated and len(weight) % 2:
        raise ValueError("a gated weight must have an even number of rows")
    if not (runs_triton(x) and 0 < len(x) <= MOST_ROWS):
        x, normed = (x, x) if norm is None else residual_norm(x, norm, update, update_weight, eps=eps)
        out = _linear(normed, weight, bias, weight_scales)
        return x, swiglu(out) if gated else out

    residual = x if update is None else x.new_empty(x.shape)
    out = x.new_empty(len(x), len(weight) // (1 + gated))
    platform = platform_of(x.device)
    tiles = platform.matvec_tiles(len(weight), weight.dtype)
    if weight_scales is not None and not platform.has_fp8:
        weight = weight.view(torch.uint8)
    tensors = x, weight, bias, norm, update, update_weight, weight_scales
    rows = min(next_power_of_2(len(x)), MOST_ROWS if norm is None else MOST_NORMED_ROWS)
    rows = max(rows, platform.fewest_multiplied_rows)
    with on_device_of(x):
        _kernel[(-(-len(x) // rows), -(-len(weight) // tiles.rows))](
            *(None if t is None else t.contiguous() for t in tensors),
            *(residual, out, len(x), eps),
            INPUTS=x.shape[1],
            OUTPUTS=out.shape[1],
            GATED=gated,
            WIDE=multiplies_wide(x),
            ROWS=rows,
            BLOCK_OUT=tiles.rows,
            BLOCK_IN=tiles.columns,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **overlapping(x),
        )
    return residual, out
