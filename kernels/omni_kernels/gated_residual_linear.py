"""An 8-bit linear layer whose epilogue adds its gated result to the hidden states, in place.

The norm after it then reads one tensor instead of two, and writes no sum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from omni_platforms import MatmulConfig, platform_of

from . import _scaled_mm
from ._checks import INDEX_DTYPES, check_tensor
from ._custom_op import custom_op
from ._launch import TMA_ALIGNMENT, cdiv, contiguous, jit, runs_triton, tl
from ._scaled_mm import Epilogue, check_operands, has_aligned_sizes, split_columns, tile_pointers
from .fp8_linear import fp8_linear, multiplies_fp8
from .int8_linear import int8_linear

MIN_BUSY_SHARE = 0.9  # of the SMs, on average over the waves of tiles


def _add_gated(update: Tensor, residual: Tensor, gate: Tensor | None, choices: Tensor | None) -> None:
    if gate is None:
        residual.add_(update)
    else:
        residual.addcmul_(update, gate if choices is None else gate[choices])


def reference(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
) -> None:
    _add_gated(_scaled_mm.reference(x, scales, weight, weight_scales, bias), residual, gate, choices)


@jit
def _residual_epilogue(
    tile: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    residual: tl.tensor,
    args: tl.tuple,
) -> None:
    # The gate's size is in elements. Given the number of sets, Triton would compile again when it is 1.
    gate_ptr, gate_numel, choices_ptr = args
    offs_n = start_n + tl.arange(0, tile.shape[1])
    if choices_ptr is not None:
        offs_m = tl.minimum(start_m + tl.arange(0, tile.shape[0]), M - 1)
        choices = tl.load(choices_ptr + offs_m)
        choices = tl.minimum(tl.maximum(choices, 0), gate_numel // N - 1).to(tl.int32)
        # A tile's rows nearly always share one gate, so this loop is cheaper than a gate for each row.
        choice = tl.min(choices)
        last_choice = tl.max(choices)
        while choice <= last_choice:
            gate = tl.load(gate_ptr + choice * N + offs_n, mask=offs_n < N, other=0.0).to(tl.float32)
            tile = tl.where(choices[:, None] == choice, tile * gate[None, :], tile)
            choice += 1
    elif gate_ptr is not None:
        tile *= tl.load(gate_ptr + offs_n, mask=offs_n < N, other=0.0).to(tl.float32)[None, :]

    if isinstance(residual, tl.tensor):
        residual_ptrs, mask = tile_pointers(residual, tile, start_m, start_n, M, N)
        tl.store(residual_ptrs, tl.load(residual_ptrs, mask=mask).to(tl.float32) + tile, mask=mask)
    else:
        # TMA adds in L2, so the tensor cores do not stand idle while the residual is loaded.
        left, right = split_columns(tile.to(tl.bfloat16))
        residual.atomic_add([start_m, start_n], left)
        residual.atomic_add([start_m, start_n + left.shape[1]], right)


def residual_tiles(weight: Tensor, num_rows: int) -> MatmulConfig | None:
    """Return the matmul's tile, or None if it is faster to add in a pass of its own."""
    platform = platform_of(weight.device)
    if not runs_triton(weight) or not has_aligned_sizes(weight):
        return None
    if weight.dtype == torch.int8:
        return platform.int8_tiles(num_rows, len(weight))
    if not multiplies_fp8(weight):
        return None
    if config := platform.fp8_gemm_tiles(num_rows, len(weight)):
        return config
    config = platform.fp8_tiles()
    if config is None:
        return None
    # The library's tiles are smaller. Where ours would leave many SMs idle, it keeps the matmul.
    num_tiles = cdiv(num_rows, config.block_m) * cdiv(len(weight), config.block_n)
    num_waves = cdiv(num_tiles, platform.num_sms)
    return config if num_tiles >= MIN_BUSY_SHARE * num_waves * platform.num_sms else None


@custom_op(mutates_args=["residual"])
def gated_residual_linear(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    gate: Tensor | None = None,
    choices: Tensor | None = None,
) -> None:
    """Do `residual += gate * (x @ weight.T + bias)`, on the operands of `fp8_linear` or `int8_linear`.

    `x` is 2D, and `residual` is bfloat16 `[rows, out_features]`. `gate` is `[out_features]`, or with
    `choices` `[rows]` it is `[sets, out_features]`, and row `i` uses set `choices[i]`. No gate means 1.
    """
    device = x.device
    is_int8 = x.dtype == torch.int8
    dtype = torch.int8 if is_int8 else platform_of(device).fp8_dtype
    check_operands(x, scales, weight, weight_scales, bias, None, dtype)
    gate_shape = (len(weight),) if choices is None else (None, len(weight))
    check_tensor("residual", residual, (len(x), len(weight)), device, [torch.bfloat16])
    check_tensor("gate", gate, gate_shape, device, [torch.bfloat16])
    check_tensor("choices", choices, (len(x),), device, INDEX_DTYPES)
    if residual.numel() == 0:
        return
    gate_numel = 0 if gate is None else gate.numel()
    if choices is not None and gate_numel == 0:
        raise ValueError("choices needs a gate that has sets")

    config = residual_tiles(weight, len(x))
    is_dense = residual.is_contiguous() and residual.data_ptr() % TMA_ALIGNMENT == 0
    if config is None or not is_dense:
        linear = int8_linear if is_int8 else fp8_linear
        _add_gated(linear(x, scales, weight, weight_scales, bias), residual, gate, choices)
        return
    epilogue = Epilogue(_residual_epilogue, residual, (contiguous(gate), gate_numel, contiguous(choices)))
    _scaled_mm.launch(x, scales, weight, weight_scales, bias, None, config, epilogue)
