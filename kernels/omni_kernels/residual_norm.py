"""A language model's residual sum and the RMS norm after it, in one pass over the rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._checks import expect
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
    without_triton,
)
from .quantize import like_first_and_fp8, new_fp8, store_scale, writes_fp8
from .quantize import reference as quantize
from .rms_norm import reference as rms_norm


def reference(
    x: Tensor,
    weight: Tensor,
    update: Tensor | None = None,
    update_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    if update is not None:
        update = update.float() if update_weight is None else rms_norm(update.float(), update_weight, eps=eps)
        x = (x.float() + update).to(x.dtype)
    return x, rms_norm(x, weight, eps=eps)


def fp8_reference(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    residual, normed = reference(*arguments, **options)
    return residual, *quantize(normed)


@jit
def _residual_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    update_ptr: tl.tensor,
    update_weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(x_ptr + places, inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + places, inside, other=0.0).to(tl.float32)
        if update_weight_ptr is not None:
            update_weight = tl.load(update_weight_ptr + columns, inside, other=0.0).to(tl.float32)
            update *= tl.rsqrt(tl.sum(update * update) / WIDTH + eps) * update_weight
        residual = (x + update).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + places, residual, inside)
        x = residual.to(tl.float32)
    out = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if scales_ptr is not None:
        out *= store_scale(scales_ptr + tl.program_id(0), tl.max(tl.abs(out)), out_ptr.dtype.element_ty)
    tl.store(out_ptr + places, out, inside)


def check(x: Tensor, weight: Tensor | None, update: Tensor | None, update_weight: Tensor | None) -> None:
    expect("x", x, (None, None), x)
    expect("the norm's weight", weight, x.shape[1:], x)
    expect("update", update, x.shape, x)
    expect("update_weight", update_weight, x.shape[1:], x)
    if (update is None and update_weight is not None) or (weight is None and update is not None):
        raise ValueError("update_weight needs an update, and an update needs a norm")


def _run(
    x: Tensor, weight: Tensor, update: Tensor | None, update_weight: Tensor | None, eps: float, fp8: bool
) -> Any:
    check(x, weight, update, update_weight)
    if not (writes_fp8(x) if fp8 else runs_triton(x)):
        plain = fp8_reference if fp8 else without_triton("residual_norm", reference, x)
        return plain(x, weight, update, update_weight, eps=eps)

    residual = x if update is None else x.new_empty(x.shape)
    out, scales = new_fp8(x, *x.shape) if fp8 else (x.new_empty(x.shape), None)
    block = next_power_of_2(x.shape[1])
    with on_device_of(x):
        _residual_norm_kernel[(len(x),)](
            *(x.contiguous(), dense_rows(weight), None if update is None else update.contiguous()),
            *(dense_rows(update_weight), residual, out, scales, eps),
            WIDTH=x.shape[1],
            BLOCK=block,
            num_warps=warps_of(block // 16, x),
            **overlapping(x),
        )
    return (residual, out, scales) if fp8 else (residual, out)


@custom_op(twice_like_first)
def residual_norm(
    x: Tensor,
    weight: Tensor,
    update: Tensor | None = None,
    update_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Return `r = x + update` and `rms_norm(r, weight)`. With `update_weight`, the update is normed first.

    `x` and `update` are `[rows, width]`, the weights `[width]`. Without `update`, `r` is `x`.
    Computes in float32; `r` is rounded to `x`'s dtype before the norm reads it.
    """
    return _run(x, weight, update, update_weight, eps, fp8=False)


@custom_op(like_first_and_fp8)
def residual_norm_fp8(
    x: Tensor,
    weight: Tensor,
    update: Tensor | None = None,
    update_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `residual_norm`, with its second result as the two of `quantize`."""
    return _run(x, weight, update, update_weight, eps, fp8=True)
