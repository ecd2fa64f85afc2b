"""Triton functions that several kernels call."""

from __future__ import annotations

import torch

from ._launch import jit, tl

FP8_EXPONENT_BIASES = {torch.float8_e4m3fn: 7, torch.float8_e4m3fnuz: 8}


@jit
def zero_accumulator(SHAPE: tl.constexpr, OPERAND_DTYPE: tl.constexpr) -> tl.tensor:
    """Return zeros of the type in which `dot` sums such operands."""
    return tl.zeros(SHAPE, tl.int32 if OPERAND_DTYPE.is_int8() else tl.float32)


@jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, FP32_DOT: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b`, where `acc` may be None. FP32_DOT multiplies in true float32, not in TF32."""
    if a.dtype == tl.int8:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif FP32_DOT:
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc)
    return acc


@jit
def upcast_e4m3(bits: tl.tensor, EXPONENT_BIAS: tl.constexpr, TO_FP32: tl.constexpr) -> tl.tensor:
    """Convert E4M3, given as int8, to float32 or bfloat16.

    Triton's conversion cannot keep up with memory, and older GPUs lack the type. So the sign, exponent and
    mantissa are shifted to their bits in the wider type, and a multiplication corrects the exponent's bias.
    """
    # Each mask keeps the sign and the 7 shifted bits: they are 0x87F00000 and 0x87F0 as signed integers.
    if TO_FP32:
        unscaled = ((bits.to(tl.int32) << 20) & -0x78100000).to(tl.float32, bitcast=True)
    else:
        unscaled = ((bits.to(tl.int16) << 4) & -0x7810).to(tl.bfloat16, bitcast=True)
    WIDE_EXPONENT_BIAS: tl.constexpr = 127
    return unscaled * tl.full([], 2.0 ** (WIDE_EXPONENT_BIAS - EXPONENT_BIAS), unscaled.dtype)


@jit
def online_softmax_step(
    qk: tl.tensor,
    v: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    qk_scale: tl.tensor,
    FP32_DOT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one tile of keys into attention's running state, and return the new `m_i`, `l_i` and `acc`.

    For each query, `m_i` is the highest scaled score so far, `l_i` is the softmax's denominator and `acc`
    is the weighted sum of values. `qk_scale` includes log2(e), so that `exp2` can replace `exp`.
    """
    m_new = tl.maximum(m_i, tl.max(qk, 1) * qk_scale)
    p = tl.exp2(qk * qk_scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    acc = dot(p.to(v.dtype), v, acc * alpha[:, None], FP32_DOT)
    l_i = l_i * alpha + tl.sum(p, 1)
    return m_new, l_i, acc


@jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait until the previous kernel has finished and its writes are visible."""
    if USE_PDL:
        tl.extra.cuda.gdc_wait()


@jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Let the next kernel start and run up to its `pdl_wait`, which hides its launch latency."""
    if USE_PDL:
        tl.extra.cuda.gdc_launch_dependents()


@jit
def pdl_prefetch(ptrs: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Fetch 128 bytes at each pointer into L2. This is safe before `pdl_wait`: later writes go to L2 too."""
    if USE_PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [ptrs], dtype=tl.int32, is_pure=False, pack=1
        )
