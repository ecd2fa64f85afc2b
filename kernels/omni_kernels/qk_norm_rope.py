"""QK norm and rotary positions, writing each row to its place in the attention sequence."""

from __future__ import annotations

import torch
from torch import Tensor

from ._launch import dense_rows, expect, jit, next_power_of_2, on_device_of, runs_triton, tl
from .rms_norm import reference as rms_norm

HEADS_PER_PROGRAM = 8


def reference(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rotation: Tensor,
    *,
    out: Tensor,
    rows: Tensor,
    eps: float = 1e-6,
) -> None:
    cos, sin = rotation[:, None].unbind(-1)
    for part, weight in enumerate((q_weight, k_weight)):
        even, odd = rms_norm(qkv[:, part].float(), weight, eps=eps).unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
        out[rows, part] = turned.flatten(-2).to(out.dtype)
    out[rows, 2] = qkv[:, 2].to(out.dtype)


@jit(do_not_specialize=["out_rows"])
def _kernel(
    qkv_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_rows: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    head_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    groups: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // groups).to(tl.int64)
    heads = tl.program_id(0) % groups * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads < HEADS) & (channels < DIM)
    source = qkv_ptr + row * row_stride + heads * head_stride + channels
    q = tl.load(source, inside, other=0.0)
    k = tl.load(source + part_stride, inside, other=0.0)
    v = tl.load(source + 2 * part_stride, inside, other=0.0)
    rotation = tl.load(rotation_ptr + row * DIM + channels, channels < DIM, other=0.0)

    target_row = tl.load(rows_ptr + row).to(tl.int64)
    inside &= (target_row >= 0) & (target_row < out_rows)
    target = out_ptr + (target_row * 3 * HEADS + heads) * DIM + channels
    tl.store(target, _norm_and_turn(q, q_weight_ptr, rotation, channels, eps, DIM), inside)
    tl.store(target + HEADS * DIM, _norm_and_turn(k, k_weight_ptr, rotation, channels, eps, DIM), inside)
    tl.store(target + 2 * HEADS * DIM, v, inside)


@jit
def _norm_and_turn(
    x: tl.tensor,
    weight_ptr: tl.tensor,
    rotation: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    x = x.to(tl.float32)
    weight = tl.load(weight_ptr + channels, channels < DIM, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * weight
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    cos, sin = tl.split(rotation.reshape(1, x.shape[1] // 2, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape[0], x.shape[1])


def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rotation: Tensor,
    *,
    out: Tensor,
    rows: Tensor,
    eps: float = 1e-6,
) -> None:
    """RMS-norm each head of Q and K, turn adjacent channel pairs, and write Q, K and V to `out[rows]`.

    `qkv` is `[n, 3, heads, dim]`, the weights `[dim]`, and `rotation` float32 `[n, dim / 2, 2]`: each
    pair's cosine and sine. `out` is contiguous `[any, 3, heads, dim]` and `rows` holds `n` distinct rows
    of it. Computes in float32 and rounds once.
    """
    expect("qkv", qkv, (None, 3, None, None), qkv)
    count, _, heads, dim = qkv.shape
    expect("q_weight", q_weight, (dim,), qkv)
    expect("k_weight", k_weight, (dim,), qkv)
    expect("rotation", rotation, (count, dim // 2, 2), qkv)
    expect("out", out, (None, 3, heads, dim), qkv)
    expect("rows", rows, (count,), qkv)
    if dim % 2 or rotation.dtype != torch.float32 or not out.is_contiguous():
        raise ValueError("qk_norm_rope needs an even head size, a float32 rotation and a contiguous out")
    if not runs_triton(qkv):
        return reference(qkv, q_weight, k_weight, rotation, out=out, rows=rows, eps=eps)

    qkv = dense_rows(qkv)
    block_heads = min(next_power_of_2(heads), HEADS_PER_PROGRAM)
    with on_device_of(qkv):
        _kernel[(count * -(-heads // block_heads),)](
            *(qkv, dense_rows(q_weight), dense_rows(k_weight), rotation.contiguous()),
            *(out, dense_rows(rows), len(out), *qkv.stride()[:3], eps),
            HEADS=heads,
            DIM=dim,
            BLOCK_HEADS=block_heads,
            BLOCK_DIM=next_power_of_2(dim),
            num_warps=4,
        )
    return None
