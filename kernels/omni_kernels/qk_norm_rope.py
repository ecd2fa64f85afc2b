"""QK norm and rotary positions, writing each row to its place in the attention sequence or the cache."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from ._checks import INDICES, expect
from ._custom_op import custom_op
from ._launch import (
    await_inputs,
    cdiv,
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

HEADS_PER_PROGRAM = 8
NormKind = Literal["rms", "layer"]


class HeadNorm(NamedTuple):
    """A norm over each head of Q and of K. "layer" subtracts the mean first; the weights are `[dim]`."""

    kind: NormKind = "rms"
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 1e-6


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Tensor,
    *,
    q_to: tuple[Tensor, Tensor],
    kv_to: tuple[Tensor, Tensor],
    norm: HeadNorm | None = None,
    pair_distance: int = 1,
) -> None:
    cos, sin = rotation.unflatten(1, (1, -1, pair_distance)).unbind(-1)

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        if norm is not None:
            x = x - x.mean(-1, keepdim=True) if norm.kind == "layer" else x
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
        first, second = (x if weight is None else x * weight).unflatten(2, (-1, 2, pair_distance)).unbind(3)
        return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3).flatten(2)

    (q_out, q_rows), (kv_out, kv_rows) = q_to, kv_to
    q_out[q_rows] = turned(q.float(), norm.q_weight if norm else None).to(q_out.dtype)
    kv_out[kv_rows, 0] = turned(k.float(), norm.k_weight if norm else None).to(kv_out.dtype)
    kv_out[kv_rows, 1] = v.to(kv_out.dtype)


@jit
def _load_pairs(
    ptr: tl.tensor, inside: tl.tensor, DIM: tl.constexpr, DISTANCE: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From a column of pointers to heads, the first and the second channel of each pair."""
    if DISTANCE == 1:  # one wide load; every other channel would not be vectorised
        channels = tl.arange(0, 2 * PAIRS)[None, :]
        x = tl.load(ptr + channels, inside & (channels < DIM), other=0.0)
        first, second = tl.split(x.reshape(x.shape[0], PAIRS, 2))
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        ptr += pairs // DISTANCE * 2 * DISTANCE + pairs % DISTANCE
        first = tl.load(ptr, inside & (pairs < DIM // 2), other=0.0)
        second = tl.load(ptr + DISTANCE, inside & (pairs < DIM // 2), other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@jit
def _store_pairs(
    ptr: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    DISTANCE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    if DISTANCE == 1:
        channels = tl.arange(0, 2 * PAIRS)[None, :]
        x = tl.join(first, second).reshape(first.shape[0], 2 * PAIRS)
        tl.store(ptr + channels, x, inside & (channels < DIM))
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        ptr += pairs // DISTANCE * 2 * DISTANCE + pairs % DISTANCE
        tl.store(ptr, first, inside & (pairs < DIM // 2))
        tl.store(ptr + DISTANCE, second, inside & (pairs < DIM // 2))


@jit
def _norm_and_turn(
    x: tl.tuple,
    weight_ptr: tl.tensor,
    turn: tl.tuple,
    eps: tl.tensor,
    NORM: tl.constexpr,
    DIM: tl.constexpr,
    DISTANCE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    first, second = x
    if NORM == "layer":
        mean = tl.where(tl.arange(0, PAIRS) < DIM // 2, tl.sum(first + second, 1, keep_dims=True) / DIM, 0.0)
        first, second = first - mean, second - mean
    if NORM is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / DIM + eps)
        first, second = first * scale, second * scale
    if weight_ptr is not None:
        first_weight, second_weight = _load_pairs(weight_ptr, True, DIM, DISTANCE, PAIRS)
        first, second = first * first_weight, second * second_weight
    cos, sin = turn
    return first * cos - second * sin, second * cos + first * sin


@jit(do_not_specialize=["q_out_rows", "kv_out_rows"], do_not_specialize_on_alignment=["kv_rows_ptr"])
def _qk_norm_rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    q_rows_ptr: tl.tensor,
    kv_out_ptr: tl.tensor,
    kv_rows_ptr: tl.tensor,
    q_out_rows: tl.tensor,
    kv_out_rows: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DISTANCE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    groups: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // groups).to(tl.int64)
    heads = tl.program_id(0) % groups * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, 2 * PAIRS)[None, :]
    q = _load_pairs(q_ptr + row * q_stride + heads * DIM, heads < HEADS, DIM, DISTANCE, PAIRS)
    k = _load_pairs(k_ptr + row * k_stride + heads * DIM, heads < KV_HEADS, DIM, DISTANCE, PAIRS)
    v = tl.load(v_ptr + row * v_stride + heads * DIM + channels, (heads < KV_HEADS) & (channels < DIM))
    turn = _load_pairs(rotation_ptr + row * DIM, True, DIM, 1, PAIRS)
    q_row, kv_row = tl.load(q_rows_ptr + row).to(tl.int64), tl.load(kv_rows_ptr + row).to(tl.int64)

    first, second = _norm_and_turn(q, q_weight_ptr, turn, eps, NORM, DIM, DISTANCE, PAIRS)
    inside = (heads < HEADS) & (q_row >= 0) & (q_row < q_out_rows)
    _store_pairs(q_out_ptr + (q_row * HEADS + heads) * DIM, first, second, inside, DIM, DISTANCE, PAIRS)
    first, second = _norm_and_turn(k, k_weight_ptr, turn, eps, NORM, DIM, DISTANCE, PAIRS)
    inside = (heads < KV_HEADS) & (kv_row >= 0) & (kv_row < kv_out_rows)
    target = kv_out_ptr + (kv_row * 2 * KV_HEADS + heads) * DIM
    _store_pairs(target, first, second, inside, DIM, DISTANCE, PAIRS)
    tl.store(target + KV_HEADS * DIM + channels, v, inside & (channels < DIM))


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Tensor,
    *,
    q_to: tuple[Tensor, Tensor],
    kv_to: tuple[Tensor, Tensor],
    norm: HeadNorm | None = None,
    pair_distance: int = 1,
) -> None:
    """Norm each head of Q and K, turn their channels in pairs, and write Q, K and V to the given rows.

    `q` is `[n, heads, dim]`, and `k` and `v` may have fewer heads. `rotation` is float32
    `[n, dim / 2, 2]`: each pair's cosine and sine. A channel pairs with the one `pair_distance` after
    it: 1 turns neighbours, and `dim / 2` halves. `q_to` is a contiguous `[any, heads, dim]` with `n`
    distinct rows of it, and `kv_to` the same for a `[any, 2, key heads, dim]`. Computes in float32 and
    rounds once.
    """
    kind, q_weight, k_weight, eps = norm or (None, None, None, 0.0)
    _qk_norm_rope(q, k, v, rotation, *q_to, *kv_to, kind, q_weight, k_weight, eps, pair_distance)


@custom_op(mutates=["q_out", "kv_out"])
def _qk_norm_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Tensor,
    q_out: Tensor,
    q_rows: Tensor,
    kv_out: Tensor,
    kv_rows: Tensor,
    kind: str | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    pair_distance: int,
) -> None:
    expect("q", q, (None, None, None), q)
    count, heads, dim = q.shape
    expect("k", k, (count, None, dim), q)
    expect("v", v, k.shape, q)
    expect("rotation", rotation, (count, dim // 2, 2), q, [torch.float32])
    expect("q_to[0]", q_out, (None, heads, dim), q)
    expect("q_to[1]", q_rows, (count,), q, INDICES)
    expect("kv_to[0]", kv_out, (None, 2, *k.shape[1:]), q)
    expect("kv_to[1]", kv_rows, (count,), q, INDICES)
    expect("norm.q_weight", q_weight, (dim,), q)
    expect("norm.k_weight", k_weight, (dim,), q)
    if kind not in (None, "rms", "layer"):
        raise ValueError(f"norm.kind is {kind!r}, expected 'rms' or 'layer'")
    if pair_distance < 1 or dim % (2 * pair_distance) or k.shape[1] > heads:
        raise ValueError("twice pair_distance must divide the head size, and k have no more heads than q")
    if not (q_out.is_contiguous() and kv_out.is_contiguous()):
        raise ValueError("q_to[0] and kv_to[0] must be contiguous")
    if not runs_triton(q):
        return without_triton("qk_norm_rope", reference, q)(
            *(q, k, v, rotation),
            q_to=(q_out, q_rows),
            kv_to=(kv_out, kv_rows),
            norm=None if kind is None else HeadNorm(cast(NormKind, kind), q_weight, k_weight, eps),
            pair_distance=pair_distance,
        )

    q, k, v = (x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v))
    block_heads = min(next_power_of_2(heads), HEADS_PER_PROGRAM)
    with on_device_of(q):
        _qk_norm_rope_kernel[(count * cdiv(heads, block_heads),)](
            *(q, k, v, rotation.contiguous(), dense_rows(q_weight), dense_rows(k_weight)),
            *(q_out, dense_rows(q_rows), kv_out, dense_rows(kv_rows), q_out.shape[0], kv_out.shape[0]),
            *(q.stride(0), k.stride(0), v.stride(0), eps),
            NORM=kind,
            HEADS=heads,
            KV_HEADS=k.shape[1],
            DIM=dim,
            DISTANCE=pair_distance,
            BLOCK_HEADS=block_heads,
            PAIRS=next_power_of_2(dim // 2),
            num_warps=warps_of(128 if pair_distance == 1 else 64, q),
            **overlapping(q),
        )
    return None
