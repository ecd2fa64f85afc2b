"""Our 8-bit matmul, for FP8 and INT8. Its epilogue applies the scales, the bias and an activation, and
then hands each tile to an `Epilogue`, which stores it.

It has two paths, which differ in how tiles are loaded and stored. The persistent one uses tensor descriptors,
which need Hopper's TMA. The other uses pointers, and suits every other GPU and small batches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import MatmulConfig, platform_of

from ._checks import check_tensor
from ._device_functions import dot, zero_accumulator
from ._launch import TensorDescriptor, cdiv, contiguous, device_guard, jit, needs_fp32_dot, tl, tma_aligned
from .quantize import ACTIVATIONS, check_activation, width_after

SIZE_MULTIPLE = 16  # Tensor descriptors and the vendors' libraries need a weight's sizes to be multiples.
# This many row tiles run together, so that they share weights in L2.
PERSISTENT_GROUP_M = 16
POINTER_GROUP_M = 8


class Epilogue(NamedTuple):
    """The Triton function `function(tile, start_m, start_n, M, N, out, args)` gets each float32 tile."""

    function: Callable
    out: Tensor  # a dense [M, N] matrix, which `function` gets as a pointer or as a descriptor
    args: tuple = ()


def float32_reference(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    out = F.linear(x.float(), weight.float()) * scales[:, None] * weight_scales
    if bias is not None:
        out = out + bias
    return ACTIVATIONS[activation](out)


def reference(*args: Any, **kwargs: Any) -> Tensor:
    return float32_reference(*args, **kwargs).bfloat16()


def has_aligned_sizes(weight: Tensor) -> bool:
    out_features, in_features = weight.shape
    return out_features % SIZE_MULTIPLE == 0 and in_features % SIZE_MULTIPLE == 0


def check_operands(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
) -> None:
    device = x.device
    check_tensor("x", x, (None, None), device, [dtype])
    num_rows, in_features = x.shape
    check_tensor("scales", scales, (num_rows,), device, [torch.float32])
    check_tensor("weight", weight, (None, in_features), device, [dtype])
    out_features = weight.shape[0]
    check_tensor("weight_scales", weight_scales, (out_features,), device, [torch.float32])
    check_tensor("bias", bias, (out_features,), device, [torch.bfloat16])
    check_activation(activation, out_features)


def empty_output(
    x: Tensor, scales: Tensor, weight: Tensor, *args: object, activation: str | None = None
) -> Tensor:
    return x.new_empty(x.shape[0], width_after(activation, weight.shape[0]), dtype=torch.bfloat16)


@jit
def _scale_and_add_bias(
    acc: tl.tensor,
    scale_ptrs: tl.tensor,
    mask_m: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weight_rows: tl.tensor,
    mask_n: tl.tensor,
) -> tl.tensor:
    """Turn a tile of sums into float32 outputs. `weight_rows` has the weight's row for each column."""
    out = acc.to(tl.float32)
    out *= tl.load(scale_ptrs, mask=mask_m, other=0.0)[:, None]
    out *= tl.load(weight_scales_ptr + weight_rows, mask=mask_n, other=0.0)[None, :]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + weight_rows, mask=mask_n, other=0.0).to(tl.float32)[None, :]
    return out


@jit
def _tanh(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    """With FAST_TANH it is one PTX instruction, which is good to 11 bits."""
    if FAST_TANH:
        x = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@jit
def _gelu(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    half_x = 0.5 * x
    inner = x * (0.7978845608 + 0.0356774081 * x * x)  # sqrt(2/pi) (x + 0.044715 x^3)
    return half_x * _tanh(inner, FAST_TANH) + half_x


@jit
def _silu(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    half_x = x * 0.5
    return half_x * _tanh(half_x, FAST_TANH) + half_x


@jit
def _compute_pid(
    tile_id: tl.tensor, num_pid_m: tl.tensor, NUM_PID_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's row and column, in the grouped order of Triton's matmul tutorial."""
    NUM_PID_IN_GROUP: tl.constexpr = GROUP_M * NUM_PID_N
    first_pid_m = tile_id // NUM_PID_IN_GROUP * GROUP_M
    group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_M)
    pid_m = first_pid_m + tile_id % group_size_m
    pid_n = tile_id % NUM_PID_IN_GROUP // group_size_m
    return pid_m, pid_n


@jit
def split_columns(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and right halves of a tile."""
    return tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


@jit
def tile_pointers(
    ptr: tl.tensor, tile: tl.tensor, start_m: tl.tensor, start_n: tl.tensor, M: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers to a tile of a dense [M, N] matrix, and their mask."""
    offs_m = start_m.to(tl.int64) + tl.arange(0, tile.shape[0])[:, None]
    offs_n = start_n + tl.arange(0, tile.shape[1])[None, :]
    return ptr + offs_m * N + offs_n, (offs_m < M) & (offs_n < N)


@jit
def store_tile(
    tile: tl.tensor, start_m: tl.tensor, start_n: tl.tensor, M: tl.tensor, N: tl.constexpr, out: tl.tensor
) -> None:
    """`out` is a pointer, or a descriptor of whole or half tiles. The tile is cast to its type."""
    if isinstance(out, tl.tensor):
        out_ptrs, mask = tile_pointers(out, tile, start_m, start_n, M, N)
        tl.store(out_ptrs, tile, mask=mask)
    elif out.block_shape[1] == tile.shape[1]:
        out.store([start_m, start_n], tile.to(out.dtype))
    else:
        left, right = split_columns(tile.to(out.dtype))
        out.store([start_m, start_n], left)
        out.store([start_m, start_n + left.shape[1]], right)


@jit
def _plain_epilogue(
    tile: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    out: tl.tensor,
    args: tl.tuple,
) -> None:
    store_tile(tile, start_m, start_n, M, N, out)


@jit(do_not_specialize=["M"])
def _persistent_linear_kernel(
    x_desc: tl.tensor_descriptor,  # [M, K]
    weight_desc: tl.tensor_descriptor,  # [2, N, K] for SwiGLU's gate and up; otherwise [1, N, K]
    out: tl.tensor_descriptor,  # [M, N]
    scales_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    epilogue_args: tl.tuple,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EPILOGUE: tl.constexpr,
    FAST_TANH: tl.constexpr,
    FP32_DOT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_PROGRAMS: tl.constexpr,
) -> None:
    """Each program takes every NUM_PROGRAMS-th tile. For SwiGLU, a tile's halves are gate and up columns."""
    BLOCK_OUT: tl.constexpr = BLOCK_N // 2 if ACTIVATION == "swiglu" else BLOCK_N
    NUM_PID_N: tl.constexpr = (N + BLOCK_OUT - 1) // BLOCK_OUT
    num_pid_m = tl.cdiv(M, BLOCK_M)
    # Flattening lets the next tile's loads run during this tile's epilogue. The loads then run ahead
    # with `tile_id`, so the epilogue counts the same tiles in a variable of its own.
    epilogue_tile_id = tl.program_id(0) - NUM_PROGRAMS
    for tile_id in tl.range(tl.program_id(0), num_pid_m * NUM_PID_N, NUM_PROGRAMS, flatten=True):
        pid_m, pid_n = _compute_pid(tile_id, num_pid_m, NUM_PID_N, GROUP_M)
        acc = zero_accumulator([BLOCK_M, BLOCK_N], x_desc.dtype)
        for k in range((K + BLOCK_K - 1) // BLOCK_K):
            x = x_desc.load([pid_m * BLOCK_M, k * BLOCK_K])
            weight = weight_desc.load([0, pid_n * BLOCK_OUT, k * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            acc = dot(x, weight.T, acc, FP32_DOT)

        epilogue_tile_id += NUM_PROGRAMS
        pid_m, pid_n = _compute_pid(epilogue_tile_id, num_pid_m, NUM_PID_N, GROUP_M)
        start_m = pid_m * BLOCK_M
        offs_m = start_m + tl.arange(0, BLOCK_M)
        start_n = pid_n * BLOCK_OUT
        offs_n = start_n + tl.arange(0, BLOCK_N) % BLOCK_OUT
        weight_rows = offs_n + tl.arange(0, BLOCK_N) // BLOCK_OUT * N  # Up rows lie N after their gate rows.
        tile = _scale_and_add_bias(
            acc, scales_ptr + offs_m, offs_m < M, weight_scales_ptr, bias_ptr, weight_rows, offs_n < N
        )

        if ACTIVATION == "gelu":
            tile = _gelu(tile, FAST_TANH)
        if ACTIVATION == "swiglu":
            gate, up = split_columns(tile)
            tile = _silu(gate, FAST_TANH) * up
        EPILOGUE(tile, start_m, start_n, M, N, out, epilogue_args)


@jit(do_not_specialize=["M"])
def _pointer_linear_kernel(
    x_ptr: tl.tensor,  # [M, K]
    scales_ptr: tl.tensor,  # [M]
    weight_ptr: tl.tensor,  # [N, K], or for SwiGLU [2 * N, K] with the gate first
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out: tl.tensor,  # [M, N]
    epilogue_args: tl.tuple,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EPILOGUE: tl.constexpr,
    FAST_TANH: tl.constexpr,
    FP32_DOT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Each program takes one tile. For SwiGLU, a tile's columns are gate and up in turn."""
    NUM_WEIGHT_ROWS: tl.constexpr = 2 * N if ACTIVATION == "swiglu" else N
    num_pid_m = tl.cdiv(M, BLOCK_M)
    num_pid_n = tl.cdiv(NUM_WEIGHT_ROWS, BLOCK_N)
    pid = tl.program_id(0)
    pid_m, pid_n = tl.swizzle2d(pid // num_pid_n, pid % num_pid_n, num_pid_m, num_pid_n, GROUP_M)
    offs_m = pid_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m = offs_m < M
    mask_n = offs_n < NUM_WEIGHT_ROWS
    weight_rows = offs_n
    if ACTIVATION == "swiglu":
        weight_rows = offs_n % 2 * N + offs_n // 2

    acc = zero_accumulator([BLOCK_M, BLOCK_N], x_ptr.dtype.element_ty)
    for start_k in range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        x_ptrs = x_ptr + offs_m[:, None] * K + offs_k
        x = tl.load(x_ptrs, mask=mask_m[:, None] & (offs_k < K), other=0.0)
        weight_ptrs = weight_ptr + weight_rows[:, None] * K + offs_k
        weight = tl.load(weight_ptrs, mask=mask_n[:, None] & (offs_k < K), other=0.0)
        acc = dot(x, weight.T, acc, FP32_DOT)

    tile = _scale_and_add_bias(
        acc, scales_ptr + offs_m, mask_m, weight_scales_ptr, bias_ptr, weight_rows, mask_n
    )
    if ACTIVATION == "gelu":
        tile = _gelu(tile, FAST_TANH)
    if ACTIVATION == "swiglu":
        gate, up = tl.split(tile.reshape(BLOCK_M, BLOCK_N // 2, 2))
        tile = _silu(gate, FAST_TANH) * up
    EPILOGUE(tile, pid_m * BLOCK_M, pid_n * tile.shape[1], M, N, out, epilogue_args)


def launch(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
    config: MatmulConfig,
    epilogue: Epilogue,
) -> None:
    """Run the matmul into `epilogue`. The caller has checked the operands, and `has_aligned_sizes`."""
    platform = platform_of(x.device)
    M, K = x.shape
    N = width_after(activation, len(weight))
    out = epilogue.out
    common_arguments = {
        "scales_ptr": scales.contiguous(),
        "weight_scales_ptr": weight_scales.contiguous(),
        "bias_ptr": contiguous(bias),
        "epilogue_args": epilogue.args,
        "M": M,
        "N": N,
        "K": K,
        "ACTIVATION": activation,
        "EPILOGUE": epilogue.function,
        "FAST_TANH": platform.has_fast_tanh,
        "FP32_DOT": needs_fp32_dot(x),
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    with device_guard(x):
        if config.persistent:
            projections = tma_aligned(weight).unflatten(0, (-1, N))
            weight_block = [len(projections), config.block_n // len(projections), config.block_k]
            # Stores pass through shared memory, which holds a whole FP8 tile, but half a bfloat16 one.
            block_out = min(width_after(activation, config.block_n), config.block_n // out.element_size())
            num_programs = platform.num_sms * config.programs_per_sm
            _persistent_linear_kernel[(num_programs,)](
                x_desc=TensorDescriptor.from_tensor(tma_aligned(x), [config.block_m, config.block_k]),
                weight_desc=TensorDescriptor.from_tensor(projections, weight_block),
                out=TensorDescriptor.from_tensor(out, [config.block_m, block_out]),
                GROUP_M=PERSISTENT_GROUP_M,
                NUM_PROGRAMS=num_programs,
                **common_arguments,
            )
        else:
            num_tiles = cdiv(M, config.block_m) * cdiv(len(weight), config.block_n)
            _pointer_linear_kernel[(num_tiles,)](
                x_ptr=x.contiguous(),
                weight_ptr=weight.contiguous(),
                out=out,
                GROUP_M=POINTER_GROUP_M,
                **common_arguments,
            )


def scaled_mm(
    x: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
    config: MatmulConfig,
) -> Tensor:
    """Compute `reference`."""
    out = empty_output(x, scales, weight, activation=activation)
    launch(x, scales, weight, weight_scales, bias, activation, config, Epilogue(_plain_epilogue, out))
    return out
