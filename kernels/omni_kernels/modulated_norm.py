"""A DiT block's gated residual add, LayerNorm and AdaLN modulation, in one pass over the rows."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import INDEX_DTYPES, check_tensor
from ._custom_op import custom_op, fake_residual_and_output
from ._device_functions import pdl_launch_dependents, pdl_wait
from ._launch import (
    contiguous,
    device_guard,
    jit,
    last_dim_contiguous,
    needs_fp32_dot,
    next_power_of_2,
    num_warps_for,
    pdl_options,
    runs_triton,
    tl,
)
from ._leading_dims import per_row
from .hadamard import MAX_GROUP_SIZE, block_columns, resolve_group_size
from .quantize import (
    empty_quantized,
    fake_residual_and_fp8,
    fake_residual_and_int8,
    quantize_row,
    runs_triton_fp8,
)
from .quantize import int8_reference as quantize_int8_reference
from .quantize import reference as quantize_reference

ELEMENTS_PER_THREAD = 32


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
    def of_each_row(modulation: Tensor) -> Tensor:
        return modulation.float() if choices is None else modulation.float()[choices]

    residual = x
    if update is not None and gate is not None:
        if update_rows is not None:
            update = update[update_rows]
        residual = (x.float() + of_each_row(gate) * update.float()).to(x.dtype)
    normed = F.layer_norm(residual.float(), x.shape[-1:], eps=eps)
    out = normed * (1 + of_each_row(scale)) + of_each_row(shift)
    return residual, out.to(x.dtype)


def fp8_reference(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    residual, normed = reference(*args, **kwargs)
    values, scales = quantize_reference(normed)
    return residual, values, scales


def int8_reference(*args: Any, group_size: int | None = None, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    residual, normed = reference(*args, **kwargs)
    values, scales = quantize_int8_reference(normed, group_size=group_size)
    return residual, values, scales


@jit(do_not_specialize=["update_length", "num_modulations"])
def _modulated_norm_kernel(
    x_ptr: tl.tensor,  # [rows, N]
    update_ptr: tl.tensor,  # [update_length, N], or None
    gate_ptr: tl.tensor,  # [num_modulations, N], or None
    shift_ptr: tl.tensor,  # [num_modulations, N]
    scale_ptr: tl.tensor,  # [num_modulations, N]
    modulation_index_ptr: tl.tensor,  # [rows], or None; the public ops call it `choices`
    update_rows_ptr: tl.tensor,  # [rows], or None
    residual_ptr: tl.tensor,  # [rows, N]
    out_ptr: tl.tensor,  # [rows, N]
    out_scales_ptr: tl.tensor,  # [rows] if the output has 8 bits, otherwise None
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    update_length: tl.tensor,
    num_modulations: tl.tensor,  # It varies with the batch, and must not cause a compile.
    eps: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    FP32_DOT: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program handles one row. Indices are clamped, because the host does not check them."""
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    offs_n = block_columns(BLOCK_N, GROUP_SIZE)
    mask = offs_n < N
    offs_modulation = offs_n
    if modulation_index_ptr is not None:
        modulation_index = tl.load(modulation_index_ptr + row)
        modulation_index = tl.minimum(tl.maximum(modulation_index, 0), num_modulations - 1).to(tl.int32)
        offs_modulation += modulation_index * N
    x = tl.load(x_ptr + row * x_stride + offs_n, mask=mask, other=0.0).to(tl.float32)

    if update_ptr is not None:
        update_row = row
        if update_rows_ptr is not None:
            update_row = tl.load(update_rows_ptr + row)
            update_row = tl.minimum(tl.maximum(update_row, 0), update_length - 1).to(tl.int64)
        update_ptrs = update_ptr + update_row * update_stride + offs_n
        update = tl.load(update_ptrs, mask=mask, other=0.0).to(tl.float32)
        gate = tl.load(gate_ptr + offs_modulation, mask=mask, other=0.0).to(tl.float32)
        residual = (x + gate * update).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + row * N + offs_n, residual, mask=mask)
        x = residual.to(tl.float32)  # The norm reads the rounded residual, as an unfused one would.

    mean = tl.sum(x) / N
    centered = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered) / N + eps)
    normed = centered * rstd
    scale = tl.load(scale_ptr + offs_modulation, mask=mask, other=0.0).to(tl.float32)
    out = normed * (1 + scale)
    out += tl.load(shift_ptr + offs_modulation, mask=mask, other=0.0).to(tl.float32)
    if out_scales_ptr is not None:
        out = quantize_row(out, out_scales_ptr + row, out_ptr.dtype.element_ty, GROUP_SIZE, FP32_DOT)
    tl.store(out_ptr + row * N + offs_n, out, mask=mask)


def _modulated_norm(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    choices: Tensor | None,
    update_rows: Tensor | None,
    *,
    eps: float,
    quantized_dtype: torch.dtype | None = None,
    group_size: int | None = 1,
) -> Any:
    """Run any public op. It returns `(residual, out)`, and with a `quantized_dtype` the scales too."""
    device = x.device
    check_tensor("x", x, (None, None), device)
    num_rows, hidden_size = x.shape
    num_modulations = 1
    modulation_shape: tuple[int, ...] = (hidden_size,)
    if choices is not None:
        num_modulations = max(shift.numel() // hidden_size, 1)  # An empty `shift` must fail its check.
        modulation_shape = (num_modulations, hidden_size)
    update_shape = (num_rows, hidden_size) if update_rows is None else (None, hidden_size)
    check_tensor("shift", shift, modulation_shape, device)
    check_tensor("scale", scale, modulation_shape, device)
    check_tensor("gate", gate, modulation_shape, device)
    check_tensor("update", update, update_shape, device)
    check_tensor("update_rows", update_rows, (num_rows,), device, INDEX_DTYPES)
    check_tensor("choices", choices, (num_rows,), device, INDEX_DTYPES)
    if (update is None) != (gate is None):
        raise ValueError("update and gate go together")
    if update_rows is not None and (update is None or (num_rows > 0 and len(update) == 0)):
        raise ValueError("update_rows needs an update that has rows")

    group_size = resolve_group_size(group_size, hidden_size)
    arguments = (x, shift, scale, update, gate, choices, update_rows)
    if quantized_dtype is None:
        if not runs_triton(x):
            return reference(*arguments, eps=eps)
        out = x.new_empty(num_rows, hidden_size)
        out_scales = None
    else:
        if quantized_dtype == torch.int8 and not runs_triton(x):
            return int8_reference(*arguments, eps=eps, group_size=group_size)
        if quantized_dtype != torch.int8 and not runs_triton_fp8(x):
            return fp8_reference(*arguments, eps=eps)
        out, out_scales = empty_quantized(x, num_rows, hidden_size, quantized_dtype)

    x = last_dim_contiguous(x)
    update = last_dim_contiguous(update)
    residual = x if update is None else x.new_empty(num_rows, hidden_size)
    block_n = next_power_of_2(hidden_size)
    if group_size > 1:
        block_n = max(block_n, MAX_GROUP_SIZE)
    with device_guard(x):
        _modulated_norm_kernel[(num_rows,)](
            x_ptr=x,
            update_ptr=update,
            gate_ptr=contiguous(gate),
            shift_ptr=shift.contiguous(),
            scale_ptr=scale.contiguous(),
            modulation_index_ptr=contiguous(choices),
            update_rows_ptr=contiguous(update_rows),
            residual_ptr=residual,
            out_ptr=out,
            out_scales_ptr=out_scales,
            x_stride=x.stride(0),
            update_stride=0 if update is None else update.stride(0),
            update_length=0 if update is None else update.shape[0],
            num_modulations=num_modulations,
            eps=eps,
            GROUP_SIZE=group_size,
            FP32_DOT=needs_fp32_dot(x),
            N=hidden_size,
            BLOCK_N=block_n,
            num_warps=num_warps_for(block_n // ELEMENTS_PER_THREAD, x),
            **pdl_options(x),
        )
    if quantized_dtype is None:
        return residual, out
    return residual, out, out_scales


def _broadcast_as_choices(arguments: dict[str, Any]) -> dict[str, Any]:
    """Turn modulation that broadcasts against `x`, such as `[batch, 1, width]`, into sets and `choices`."""
    x = arguments["x"]
    shape = arguments["shift"].shape
    broadcasts = len(shape) == x.ndim and all(shape[dim] in (1, x.shape[dim]) for dim in range(x.ndim))
    if not broadcasts:
        raise ValueError(
            f"shift has shape {list(shape)}, expected [{x.shape[-1]}] "
            f"or {x.ndim} dimensions that broadcast to {list(x.shape)}"
        )
    num_sets = math.prod(shape[:-1])
    changes = {}
    for name in ("shift", "scale", "gate"):
        modulation = arguments.get(name)
        if modulation is None:
            continue
        if modulation.shape != shape:
            raise ValueError(f"{name} has shape {list(modulation.shape)}, expected {list(shape)}")
        changes[name] = modulation.flatten() if num_sets == 1 else modulation.flatten(0, -2)
    if num_sets != 1:
        changes["choices"] = torch.arange(num_sets, device=x.device).view(shape[:-1]).expand(x.shape[:-1])
    return arguments | changes


def _flatten_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("choices") is None and arguments["shift"].ndim > 1:
        arguments = _broadcast_as_choices(arguments)
    update = "update" if arguments.get("update_rows") is None else "update_rows"
    return per_row("x", "choices", update)(arguments)


@custom_op(fake_residual_and_output, flatten_rows=_flatten_rows)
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
    """Return the residual `r = x + gate * update` and `layer_norm(r) * (1 + scale) + shift`.

    `x` and `update` are `[..., width]`. The others are `[width]`, or for `[batch, tokens, width]` they may
    broadcast, as `[batch, 1, width]` does. With `choices` `[...]` they are `[sets, width]`, and row `i` uses
    set `choices[i]`. Without `update` and `gate`, `r` may be `x` itself.
    With `update_rows` `[...]`, `update` is 2D and stands for `update[update_rows]`. Indices must be in range.
    It computes in float32; `r` is rounded to `x`'s dtype before the norm reads it.
    """
    return _modulated_norm(x, shift, scale, update, gate, choices, update_rows, eps=eps)


@custom_op(fake_residual_and_fp8, flatten_rows=_flatten_rows)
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
    """Run `modulated_norm`, and return `r` with the normed rows as `quantize` gives them."""
    fp8_dtype = platform_of(x.device).fp8_dtype
    return _modulated_norm(
        x, shift, scale, update, gate, choices, update_rows, eps=eps, quantized_dtype=fp8_dtype
    )


@custom_op(fake_residual_and_int8, flatten_rows=_flatten_rows)
def modulated_norm_int8(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
    update_rows: Tensor | None = None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `modulated_norm`, and return `r` with the normed rows as `quantize_int8` gives them."""
    return _modulated_norm(
        x,
        shift,
        scale,
        update,
        gate,
        choices,
        update_rows,
        eps=eps,
        quantized_dtype=torch.int8,
        group_size=group_size,
    )
