"""Gated residual, LayerNorm and modulation in one pass over the rows."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ._checks import INDICES, expect
from ._custom_op import custom_op, twice_like_first
from ._launch import (
    await_inputs,
    dense_rows,
    jit,
    next_power_of_2,
    on_device_of,
    overlapping,
    runs_triton,
    start_next_kernel,
    tl,
    warps_of,
)
from .quantize import like_first_and_fp8, new_fp8, store_scale, writes_fp8
from .quantize import reference as quantize


def reference(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
    update_rows: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    def by_row(values: Tensor) -> Tensor:
        return values.float() if choices is None else values.float()[choices]

    if update is not None and gate is not None:
        update = update if update_rows is None else update[update_rows]
        x = (x.float() + by_row(gate) * update.float()).to(x.dtype)
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
    return x, (normed * (1 + by_row(scale)) + by_row(shift)).to(x.dtype)


def fp8_reference(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    residual, normed = reference(*arguments, **options)
    return residual, *quantize(normed)


@jit(do_not_specialize=["update_count"])
def _modulated_norm_kernel(
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    update_rows_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    update_count: tl.tensor,
    eps: tl.tensor,
    SETS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside, chosen = columns < WIDTH, columns
    if choices_ptr is not None:
        chosen += tl.minimum(tl.maximum(tl.load(choices_ptr + row), 0), SETS - 1).to(tl.int32) * WIDTH
    x = tl.load(x_ptr + row * x_stride + columns, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        source = row
        if update_rows_ptr is not None:
            source = tl.minimum(tl.maximum(tl.load(update_rows_ptr + row), 0), update_count - 1).to(tl.int64)
        update = tl.load(update_ptr + source * update_stride + columns, inside, other=0.0).to(tl.float32)
        gate = tl.load(gate_ptr + chosen, inside, other=0.0).to(tl.float32)
        residual = (x + gate * update).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + row * WIDTH + columns, residual, inside)
        x = residual.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    scale = tl.load(scale_ptr + chosen, inside, other=0.0).to(tl.float32)
    out = normed * (1 + scale) + tl.load(shift_ptr + chosen, inside, other=0.0).to(tl.float32)
    if scales_ptr is not None:
        out *= store_scale(scales_ptr + row, tl.max(tl.abs(out)), out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * WIDTH + columns, out, inside)


def _run(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    choices: Tensor | None,
    update_rows: Tensor | None,
    eps: float,
    fp8: bool,
) -> Any:
    expect("x", x, (None, None), x)
    rows, width = x.shape
    sets = () if choices is None else (max(shift.numel() // width, 1),)
    for name, values in (("shift", shift), ("scale", scale), ("gate", gate)):
        expect(name, values, (*sets, width), x)
    expect("update", update, (rows if update_rows is None else None, width), x)
    expect("update_rows", update_rows, (rows,), x, INDICES)
    expect("choices", choices, (rows,), x, INDICES)
    if (update is None) != (gate is None):
        raise ValueError("update and gate go together")
    if update_rows is not None and (update is None or (rows and not len(update))):
        raise ValueError("update_rows needs an update that has rows")
    if not (writes_fp8(x) if fp8 else runs_triton(x)):
        return (fp8_reference if fp8 else reference)(
            x, shift, scale, update, gate, choices, update_rows, eps=eps
        )

    x, update = dense_rows(x), dense_rows(update)
    residual = x if update is None else x.new_empty(rows, width)
    out, scales = new_fp8(x, rows, width) if fp8 else (x.new_empty(rows, width), None)
    block = next_power_of_2(width)
    with on_device_of(x):
        _modulated_norm_kernel[(rows,)](
            *(
                x,
                update,
                *(None if t is None else t.contiguous() for t in (gate, shift, scale, choices, update_rows)),
            ),
            *(
                residual,
                out,
                scales,
                x.stride(0),
                *((0, 0) if update is None else (update.stride(0), len(update))),
                eps,
            ),
            SETS=sets[0] if sets else 1,
            WIDTH=width,
            BLOCK=block,
            num_warps=warps_of(block // 32, x),
            **overlapping(x),
        )
    return (residual, out, scales) if fp8 else (residual, out)


@custom_op(twice_like_first)
def modulated_norm(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
    update_rows: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Return `r = x + gate * update` and `layer_norm(r) * (1 + scale) + shift`.

    `x` and `update` are `[rows, width]`, the others `[width]`. With `choices` `[rows]` they are
    `[sets, width]`, and each row takes the set that it names. Without `update` and `gate`, `r` is `x`.
    With `update_rows` the update is `update[update_rows]`.
    Computes in float32; `r` is rounded to `x`'s dtype before the norm reads it.
    """
    return _run(x, shift, scale, update, gate, choices, update_rows, eps, fp8=False)


@custom_op(like_first_and_fp8)
def modulated_norm_fp8(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
    update_rows: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `modulated_norm`, with its second result as the two of `quantize`."""
    return _run(x, shift, scale, update, gate, choices, update_rows, eps, fp8=True)
