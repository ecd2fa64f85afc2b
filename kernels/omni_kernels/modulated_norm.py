"""Gated residual, LayerNorm and modulation in one pass over the rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._launch import dense_rows, expect, jit, next_power_of_2, on_device_of, runs_triton, tl


def reference(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    *,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    if update is not None and gate is not None:
        x = (x.float() + gate.float() * update.float()).to(x.dtype)
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
    return x, (normed * (1 + scale.float()) + shift.float()).to(x.dtype)


@jit
def _kernel(
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(x_ptr + row * x_stride + columns, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + row * update_stride + columns, inside, other=0.0).to(tl.float32)
        gate = tl.load(gate_ptr + columns, inside, other=0.0).to(tl.float32)
        residual = (x + gate * update).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + row * WIDTH + columns, residual, inside)
        x = residual.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    scale = tl.load(scale_ptr + columns, inside).to(tl.float32)
    shift = tl.load(shift_ptr + columns, inside).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, normed * (1 + scale) + shift, inside)


def modulated_norm(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    *,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Return `r = x + gate * update` and `layer_norm(r) * (1 + scale) + shift`.

    `x` and `update` are `[rows, width]`, the others `[width]`. Without `update` and `gate`, `r` is `x`.
    Computes in float32; `r` is rounded to `x`'s dtype before the norm reads it.
    """
    expect("x", x, (None, None), x)
    rows, width = x.shape
    expect("shift", shift, (width,), x)
    expect("scale", scale, (width,), x)
    if update is not None and gate is not None:
        expect("update", update, (rows, width), x)
        expect("gate", gate, (width,), x)
        update, gate = dense_rows(update), dense_rows(gate)
    elif update is not None or gate is not None:
        raise ValueError("update and gate go together")
    if not runs_triton(x):
        return reference(x, shift, scale, update=update, gate=gate, eps=eps)

    x = dense_rows(x)
    residual = x if update is None else x.new_empty(rows, width)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    block = next_power_of_2(width)
    with on_device_of(x):
        _kernel[(rows,)](
            *(x, update, gate, dense_rows(shift), dense_rows(scale), residual, out),
            *(x.stride(0), 0 if update is None else update.stride(0), eps),
            WIDTH=width,
            BLOCK=block,
            num_warps=min(max(block // 1024, 1), 16),
        )
    return residual, out
