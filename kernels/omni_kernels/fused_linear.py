"""A language model's linear layer, with the residual add and norm before it and SwiGLU after it.

A decode batch is limited by reading the weights, so the kernel here streams them once and applies SwiGLU in
its epilogue. Larger batches go to torch. The norm is a separate kernel: inside this one, every program
would repeat it, which is no faster even for one row.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import check_tensor
from ._custom_op import custom_op
from ._device_functions import (
    FP8_EXPONENT_BIASES,
    dot,
    pdl_launch_dependents,
    pdl_prefetch,
    pdl_wait,
    upcast_e4m3,
    zero_accumulator,
)
from ._launch import (
    cdiv,
    contiguous,
    device_guard,
    jit,
    needs_fp32_dot,
    next_power_of_2,
    pdl_options,
    runs_triton,
    tl,
)
from ._leading_dims import per_row
from .residual_norm import check_residual_norm_args, residual_norm
from .residual_norm import reference as residual_norm_reference
from .swiglu import reference as swiglu_reference
from .swiglu import swiglu

MAX_DECODE_ROWS = 16
PREFETCHING_PROGRAMS_PER_SM = 3
MIN_INT8_BLOCK_M = 8  # This is the short side of the INT8 tensor cores' tile.


def _torch_linear(x: Tensor, weight: Tensor, bias: Tensor | None, weight_scales: Tensor | None) -> Tensor:
    if weight_scales is not None:
        weight = weight.float().mul_(weight_scales[:, None]).to(x.dtype)
    return F.linear(x, weight, bias)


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
    residual = x
    if norm is not None:
        residual, x = residual_norm_reference(x, norm, update, update_weight, eps=eps)
    out = _torch_linear(x, weight, bias, weight_scales)
    if gated:
        out = swiglu_reference(out)
    return residual, out


@jit(do_not_specialize=["M"])
def _fused_linear_kernel(
    x_ptr: tl.tensor,  # [M, K]
    weight_ptr: tl.tensor,  # [N, K], or if GATED [2 * N, K] with the gate first
    bias_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,  # None unless the weight has 8 bits
    x_scales_ptr: tl.tensor,  # None unless `x` is INT8, as the weight then is
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    FP32_DOT: tl.constexpr,
    EXPONENT_BIAS: tl.constexpr,  # None unless the weight is FP8
    BLOCK_M: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_PREFETCHING_PROGRAMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program multiplies all the rows of `x` by BLOCK_N rows of the weight."""
    NUM_WEIGHT_ROWS: tl.constexpr = 2 * N if GATED else N
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    pid_n = tl.program_id(0)
    weight_rows = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = weight_rows < NUM_WEIGHT_ROWS
    if GATED:  # Interleave the halves, so that each gate row is followed by its up row.
        weight_rows = weight_rows % 2 * N + weight_rows // 2
    weight_row_ptrs = weight_ptr + tl.where(mask_n, weight_rows, 0)[:, None].to(tl.int64) * K

    # The first programs start while the previous kernel still runs, and use the wait to prefetch weights.
    # They fetch 8 cache lines of 128 bytes from each row; more is slower.
    if pid_n < NUM_PREFETCHING_PROGRAMS:
        ELEMENTS_PER_LINE: tl.constexpr = 128 * 8 // weight_ptr.dtype.element_ty.primitive_bitwidth
        line_starts = tl.arange(0, 8) * ELEMENTS_PER_LINE
        pdl_prefetch(weight_row_ptrs + tl.minimum(line_starts, K - 1), USE_PDL)
    pdl_wait(USE_PDL)

    # The scales and the bias are loaded before the loop, so that the epilogue does not wait for them.
    scales = 1.0
    bias = 0.0
    if weight_scales_ptr is not None:
        scales = tl.load(weight_scales_ptr + weight_rows, mask=mask_n, other=0.0)[None, :]
    if x_scales_ptr is not None:
        scales = scales * tl.load(x_scales_ptr + offs_m, mask=offs_m < M, other=0.0)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + weight_rows, mask=mask_n, other=0.0).to(tl.float32)[None, :]

    # A tile has too few rows to occupy every warp, so each warp sums its own slice of K, in a batched dot.
    SLICE_K: tl.constexpr = BLOCK_K // SPLIT_K
    slice_offs_k = tl.arange(0, SPLIT_K)[:, None, None] * SLICE_K + tl.arange(0, SLICE_K)
    acc = zero_accumulator([SPLIT_K, BLOCK_N, BLOCK_M], x_ptr.dtype.element_ty)
    for start_k in tl.range(0, K, BLOCK_K):
        offs_k = start_k + slice_offs_k
        weight_ptrs = weight_row_ptrs + offs_k
        weight = tl.load(weight_ptrs, mask=mask_n[:, None] & (offs_k < K), other=0)
        x_ptrs = x_ptr + offs_m * K + offs_k
        x = tl.load(x_ptrs, mask=(offs_m < M) & (offs_k < K), other=0.0)
        if EXPONENT_BIAS is not None:
            weight = upcast_e4m3(weight, EXPONENT_BIAS, TO_FP32=FP32_DOT)
        elif weight_scales_ptr is not None and x_scales_ptr is None:
            weight = weight.to(tl.float32)
        if not FP32_DOT:
            weight = weight.to(x.dtype)
        # The weight is the left operand, because the tensor cores' tile is longer on that side.
        acc = dot(weight, x.permute(0, 2, 1), acc, FP32_DOT)

    pdl_launch_dependents(USE_PDL)  # Launched any sooner, the next kernel would hold shared memory idly.
    out = tl.sum(acc, 0).T.to(tl.float32) * scales + bias
    if GATED:
        gate, up = tl.split(out.reshape(BLOCK_M, BLOCK_N // 2, 2))
        out = gate * tl.sigmoid(gate) * up
    BLOCK_OUT: tl.constexpr = out.shape[1]
    offs_n = pid_n * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    out_ptrs = out_ptr + offs_m * N + offs_n
    tl.store(out_ptrs, out, mask=(offs_m < M) & (offs_n < N))


def _out_features(weight: Tensor, gated: bool) -> int:
    return weight.shape[0] // 2 if gated else weight.shape[0]


def decode_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scales: Tensor | None,
    gated: bool,
    x_scales: Tensor | None = None,
) -> Tensor:
    """Launch the kernel on up to MAX_DECODE_ROWS rows. An INT8 `x` has `x_scales`, and gives bfloat16."""
    platform = platform_of(x.device)
    config = platform.matvec_tiles(torch.float32 if x.dtype == torch.float32 else weight.dtype)
    exponent_bias = FP8_EXPONENT_BIASES.get(weight.dtype)
    if weight_scales is not None:
        weight = weight.view(torch.int8)

    M, K = x.shape
    N = _out_features(weight, gated)
    block_m = max(next_power_of_2(M), platform.min_dot_rows)
    out_dtype = x.dtype
    if x_scales is not None:
        block_m = max(block_m, MIN_INT8_BLOCK_M)
        out_dtype = torch.bfloat16
    out = x.new_empty(M, N, dtype=out_dtype)
    # The config describes a tile of the weight: `block_m` of its rows by `block_n` of its columns.
    grid = (cdiv(weight.shape[0], config.block_m),)
    with device_guard(x):
        _fused_linear_kernel[grid](
            x_ptr=x.contiguous(),
            weight_ptr=weight.contiguous(),
            bias_ptr=contiguous(bias),
            weight_scales_ptr=contiguous(weight_scales),
            x_scales_ptr=contiguous(x_scales),
            out_ptr=out,
            M=M,
            K=K,
            N=N,
            GATED=gated,
            FP32_DOT=needs_fp32_dot(x),
            EXPONENT_BIAS=exponent_bias,
            BLOCK_M=block_m,
            SPLIT_K=config.num_warps,
            BLOCK_N=config.block_m,
            BLOCK_K=config.block_n,
            NUM_PREFETCHING_PROGRAMS=PREFETCHING_PROGRAMS_PER_SM * platform.num_sms,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **pdl_options(x),
        )
    return out


def _fake(
    x: Tensor, weight: Tensor, *args: object, gated: bool = False, **kwargs: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], _out_features(weight, gated))


@custom_op(_fake, flatten_rows=per_row("x", "update"))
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
    """Return the residual `r` and `h @ weight.T + bias`, through `swiglu` if `gated`.

    With the norm's weight `norm`, `r, h = residual_norm(x, norm, ...)`; without it both are `x`.
    `x` is `[..., in_features]` and `weight` is `[out_features, in_features]`. The matmul accumulates in
    float32. An FP8 or INT8 `weight` stands for `weight * weight_scales[:, None]`; `x` keeps its precision.
    """
    check_residual_norm_args(x, norm, update, update_weight)
    if weight_scales is None:
        check_tensor("weight", weight, (None, x.shape[1]), x.device, [x.dtype])
    else:
        weight_dtypes = [platform_of(x.device).fp8_dtype, torch.int8]
        check_tensor("weight", weight, (None, x.shape[1]), x.device, weight_dtypes)
        check_tensor("weight_scales", weight_scales, weight.shape[:1], x.device, [torch.float32])
    check_tensor("bias", bias, weight.shape[:1], x.device, [x.dtype])
    if gated and weight.shape[0] % 2:
        raise ValueError("a gated weight must have an even number of rows")

    residual = x
    if norm is not None:
        residual, x = residual_norm(x, norm, update, update_weight, eps=eps)
    if runs_triton(x) and 0 < x.shape[0] <= MAX_DECODE_ROWS:
        return residual, decode_matmul(x, weight, bias, weight_scales, gated)
    out = _torch_linear(x, weight, bias, weight_scales)
    if gated:
        out = swiglu(out)
    return residual, out
