"""A linear layer on INT4 weights, with an optional activation after it. `int4.py` has the format.

A decode batch is limited by reading the weights, so one kernel dequantizes them as it multiplies. A larger
batch is limited by arithmetic, so another kernel dequantizes the matrix once, for the library's product.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_platforms import platform_of

from ._checks import check_tensor
from ._custom_op import custom_op
from ._device_functions import dot, pdl_launch_dependents, pdl_prefetch, pdl_wait
from ._launch import (
    cdiv,
    contiguous,
    device_guard,
    jit,
    needs_fp32_dot,
    next_power_of_2,
    num_warps_for,
    pdl_options,
    runs_triton,
    tl,
)
from ._leading_dims import per_row
from .fused_linear import MAX_DECODE_ROWS
from .int4 import GROUP_BYTES, GROUP_SIZE, num_groups, unpack
from .linear_gelu import linear_gelu
from .quantize import ACTIVATIONS, check_activation, width_after
from .swiglu import swiglu

DEQUANTIZE_BLOCK_GROUPS = 128
DEQUANTIZE_THREADS = 256


def reference(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    dequantized = unpack(weight, weight_scales, x.shape[1]).to(x.dtype)
    return ACTIVATIONS[activation](F.linear(x, dequantized, bias))


@jit
def _biased_codes(words: tl.tensor, NIBBLE: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    """Return 128 plus the codes in one nibble of the int16 `words`, in bfloat16.

    Converting integers cannot keep up with memory. 0x4300 is 128 in bfloat16, whose last bit then counts 1.
    """
    SHIFT: tl.constexpr = 4 * NIBBLE
    if USE_PTX:
        # The same for two words at once, which the compiler would take apart. 0xEA is `(a & b) | c`.
        bits = tl.inline_asm_elementwise(
            f"shr.b32 $0, $1, {SHIFT}; lop3.b32 $0, $0, 0x000F000F, 0x43004300, 0xEA;",
            "=r,r",
            [words],
            dtype=tl.int16,
            is_pure=True,
            pack=2,
        )
    else:
        bits = ((words >> SHIFT) & 0xF) | 0x4300
    return bits.to(tl.bfloat16, bitcast=True)


@jit
def _biased_groups(words: tl.tensor, USE_PTX: tl.constexpr) -> tl.tensor:
    """As `_biased_codes`, for all four nibbles. The last axis grows from a group's words to its weights."""
    even = tl.join(_biased_codes(words, 0, USE_PTX), _biased_codes(words, 2, USE_PTX))
    odd = tl.join(_biased_codes(words, 1, USE_PTX), _biased_codes(words, 3, USE_PTX))
    by_nibble = tl.join(even, odd).permute(0, 1, 3, 4, 2)
    return by_nibble.reshape(words.shape[0], words.shape[1], 4 * words.shape[2])


@jit
def _dequantize(biased_codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each int32 of `scales` is a scale and an offset."""
    scale = scales.to(tl.int16).to(tl.bfloat16, bitcast=True).to(DTYPE)
    offset = (scales >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True).to(DTYPE)
    codes = biased_codes.to(DTYPE) - tl.full([], 128.0, DTYPE)
    return tl.fma(codes, scale, offset)


@jit
def _dequantize_kernel(
    words_ptr: tl.tensor,  # [num_groups, GROUP_SIZE / 4]
    scales_ptr: tl.tensor,  # [num_groups]
    out_ptr: tl.tensor,  # [num_groups, GROUP_SIZE]
    num_groups: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = GROUP_SIZE // 4
    groups = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    mask = groups < num_groups
    offs_word = tl.arange(0, WORDS)[None, :]
    words = tl.load(words_ptr + groups * WORDS + offs_word, mask=mask, other=0)
    scales = tl.load(scales_ptr + groups, mask=mask, other=0)
    for nibble in tl.static_range(4):
        weight = _dequantize(_biased_codes(words, nibble, USE_PTX=False), scales, tl.float32)
        tl.store(out_ptr + groups * GROUP_SIZE + nibble * WORDS + offs_word, weight, mask=mask)


@jit(do_not_specialize=["M"])
def _matvec_kernel(
    x_ptr: tl.tensor,  # [M, K]
    words_ptr: tl.tensor,  # [N, groups, GROUP_SIZE / 4], or if GATED 2 * N rows with the gate first
    scales_ptr: tl.tensor,  # [the same rows, groups]
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    FP32_DOT: tl.constexpr,
    USE_PTX: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    NUM_PREFETCHING_PROGRAMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program multiplies all the rows of `x` by BLOCK_N rows of the weight."""
    WORDS: tl.constexpr = GROUP_SIZE // 4
    NUM_GROUPS: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    NUM_WEIGHT_ROWS: tl.constexpr = 2 * N if GATED else N
    # The other types lack the range of a bfloat16 scale, or need more precision.
    IS_BF16_DOT: tl.constexpr = x_ptr.dtype.element_ty == tl.bfloat16 and not FP32_DOT
    DEQUANTIZE_DTYPE: tl.constexpr = tl.bfloat16 if IS_BF16_DOT else tl.float32

    pid_n = tl.program_id(0)
    # Rows past the end repeat the last, and their results are not stored.
    weight_rows = tl.minimum(pid_n * BLOCK_N + tl.arange(0, BLOCK_N), NUM_WEIGHT_ROWS - 1)
    if GATED:  # Interleave the halves, so that each gate row is followed by its up row.
        weight_rows = weight_rows % 2 * N + weight_rows // 2
    first_groups = weight_rows[:, None].to(tl.int64) * NUM_GROUPS
    word_row_ptrs = words_ptr + first_groups * WORDS
    scale_row_ptrs = scales_ptr + first_groups

    # As in `fused_linear.py`, the first programs prefetch 8 cache lines a row while the previous kernel runs.
    if pid_n < NUM_PREFETCHING_PROGRAMS:
        WORDS_PER_LINE: tl.constexpr = 64
        line_starts = tl.minimum(tl.arange(0, 8) * WORDS_PER_LINE, NUM_GROUPS * WORDS - 1)
        pdl_prefetch(word_row_ptrs + line_starts, USE_PDL)
        pdl_prefetch(scale_row_ptrs, USE_PDL)
    pdl_wait(USE_PDL)

    bias = 0.0
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]

    # Each warp sums its own groups, in a batched dot. The loads are 2D and split into groups afterwards:
    # Triton would lay a 3D tile out in shared memory so that its copies collide on the banks.
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    acc = tl.zeros([BLOCK_GROUPS, BLOCK_N, BLOCK_M], tl.float32)
    for start in tl.range(0, NUM_GROUPS, BLOCK_GROUPS, num_stages=NUM_STAGES):
        offs_word = start * WORDS + tl.arange(0, BLOCK_GROUPS * WORDS)[None, :]
        words = tl.load(word_row_ptrs + offs_word, mask=offs_word < NUM_GROUPS * WORDS, other=0)
        words = words.reshape(BLOCK_N, BLOCK_GROUPS, WORDS).permute(1, 0, 2)
        groups = start + tl.arange(0, BLOCK_GROUPS)[None, :]
        scales = tl.load(scale_row_ptrs + groups, mask=groups < NUM_GROUPS, other=0).T[:, :, None]
        offs_k = start * GROUP_SIZE + tl.arange(0, BLOCK_GROUPS * GROUP_SIZE)[None, :]
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=(offs_m < M) & (offs_k < K), other=0.0)
        x = x.reshape(BLOCK_M, BLOCK_GROUPS, GROUP_SIZE).permute(1, 2, 0)

        weight = _dequantize(_biased_groups(words, USE_PTX), scales, DEQUANTIZE_DTYPE)
        if not FP32_DOT:
            weight = weight.to(x.dtype)
        acc = dot(weight, x, acc, FP32_DOT)

    pdl_launch_dependents(USE_PDL)
    out = tl.sum(acc, 0).T + bias
    if GATED:
        gate, up = tl.split(out.reshape(BLOCK_M, BLOCK_N // 2, 2))
        out = gate * tl.sigmoid(gate) * up
    BLOCK_OUT: tl.constexpr = out.shape[1]
    offs_n = pid_n * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    tl.store(out_ptr + offs_m * N + offs_n, out, mask=(offs_m < M) & (offs_n < N))


def _as_integers(weight: Tensor, weight_scales: Tensor) -> dict[str, Tensor]:
    """The kernels load a group's scale and offset as one int32, as a narrower load cannot be pipelined."""
    return {
        "words_ptr": weight.contiguous().view(torch.int16),
        "scales_ptr": weight_scales.contiguous().view(torch.int32),
    }


def _dequantized(x: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Return the matrix in `x`'s dtype."""
    out_features, groups_per_row, _ = weight.shape
    total_groups = out_features * groups_per_row
    out = x.new_empty(out_features, groups_per_row * GROUP_SIZE)
    grid = (cdiv(total_groups, DEQUANTIZE_BLOCK_GROUPS),)
    with device_guard(x):
        _dequantize_kernel[grid](
            **_as_integers(weight, weight_scales),
            out_ptr=out,
            num_groups=total_groups,
            GROUP_SIZE=GROUP_SIZE,
            BLOCK_GROUPS=DEQUANTIZE_BLOCK_GROUPS,
            num_warps=num_warps_for(DEQUANTIZE_THREADS, x),
        )
    return out[:, : x.shape[1]]


def _matvec(x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    platform = platform_of(x.device)
    config = platform.int4_matvec_tiles(x.dtype, len(weight))
    M, K = x.shape
    N = len(weight) // 2 if gated else len(weight)
    out = x.new_empty(M, N)
    use_ptx = platform.has_ptx and not needs_fp32_dot(x)
    # NVIDIA's tensor cores sum a row in the same order in a tile of any height. Elsewhere, every batch must
    # run the same code for a row's bits not to depend on it.
    block_m = next_power_of_2(M) if use_ptx else MAX_DECODE_ROWS
    block_groups = config.block_n // GROUP_SIZE
    assert block_groups == config.num_warps, "with more groups than warps, Triton 3.6 gives wrong sums"
    grid = (cdiv(len(weight), config.block_m),)
    with device_guard(x):
        _matvec_kernel[grid](
            x_ptr=x.contiguous(),
            **_as_integers(weight, weight_scales),
            bias_ptr=contiguous(bias),
            out_ptr=out,
            M=M,
            K=K,
            N=N,
            GATED=gated,
            FP32_DOT=needs_fp32_dot(x),
            USE_PTX=use_ptx,
            GROUP_SIZE=GROUP_SIZE,
            BLOCK_M=block_m,
            BLOCK_N=config.block_m,
            BLOCK_GROUPS=block_groups,
            NUM_STAGES=config.num_stages,
            NUM_PREFETCHING_PROGRAMS=platform.num_sms,  # More would slow the kernel before this one.
            num_warps=config.num_warps,
            **pdl_options(x),
        )
    return out


def _fake(x: Tensor, weight: Tensor, *args: object, activation: str | None = None) -> Tensor:
    return x.new_empty(x.shape[0], width_after(activation, weight.shape[0]))


@custom_op(_fake, flatten_rows=per_row("x"))
def int4_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias`, through `activation`, which is "gelu" (the tanh form) or "swiglu".

    `weight` and `weight_scales` come from `omni_kernels.int4.pack`, and `x` keeps its precision.
    Up to 16 rows, the kernel gives a row the same bits in any batch. More rows need room for the matrix in
    `x`'s dtype.
    """
    check_tensor("x", x, (None, None), x.device)
    groups_per_row = num_groups(x.shape[1])
    check_tensor("weight", weight, (None, groups_per_row, GROUP_BYTES), x.device, [torch.uint8])
    check_tensor("weight_scales", weight_scales, (len(weight), groups_per_row, 2), x.device, [torch.bfloat16])
    check_tensor("bias", bias, (len(weight),), x.device, [x.dtype])
    check_activation(activation, len(weight))
    if len(x) == 0 or len(weight) == 0 or not runs_triton(x):
        return reference(x, weight, weight_scales, bias, activation=activation)

    gated = activation == "swiglu"
    if len(x) <= MAX_DECODE_ROWS:
        out = _matvec(x, weight, weight_scales, bias, gated)
        return out if gated else ACTIVATIONS[activation](out)
    dequantized = _dequantized(x, weight, weight_scales)
    if activation == "gelu" and bias is not None:
        return linear_gelu(x, dequantized, bias)
    out = F.linear(x, dequantized, bias)
    return swiglu(out) if gated else ACTIVATIONS[activation](out)
