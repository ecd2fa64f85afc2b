"""One new token's attention over its cache, split so that a few heads can fill the device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._checks import INDICES, expect
from ._custom_op import custom_op, like_first
from ._launch import (
    await_inputs,
    jit,
    multiplies_wide,
    next_power_of_2,
    on_device_of,
    overlapping,
    product,
    runs_triton,
    start_next_kernel,
    tl,
)
from .attention.tiled import absorb

TILE_BYTES = 2**14  # of keys, so that any card has the shared memory
SPLITS = 32  # whatever the batch, so that a row's result does not depend on the others


def reference(q: Tensor, cache: Tensor, first: Tensor, last: Tensor) -> Tensor:
    out = torch.zeros_like(q)
    for row, (start, stop) in enumerate(zip(first.tolist(), (last + 1).tolist(), strict=True)):
        k, v = cache[start:stop].float().unbind(1)
        grouped = q[row].float().unflatten(0, (k.shape[1], -1))
        weights = (torch.einsum("hgd,khd->hgk", grouped, k) * q.shape[2] ** -0.5).softmax(-1)
        out[row] = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)
    return out


@jit(do_not_specialize=["slots"])
def _decode_split_kernel(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    first_ptr: tl.tensor,
    last_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    softmax_ptr: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    first = tl.maximum(tl.load(first_ptr + row).to(tl.int64), 0)
    stop = tl.minimum(tl.load(last_ptr + row).to(tl.int64) + 1, slots)
    each = tl.cdiv(stop - first, SPLITS * KEYS) * KEYS
    start = first + split * each
    stop = tl.minimum(start + each, stop)

    members, channels = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)[None, :]
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    inside = (members[:, None] < GROUP) & (channels < DIM)
    q = tl.load(q_ptr + heads[:, None] * DIM + channels, inside, other=0.0)
    peak = tl.full([BLOCK_GROUP], -3e38, tl.float32)
    mass = tl.zeros([BLOCK_GROUP], tl.float32)
    total = tl.zeros([BLOCK_GROUP, BLOCK_DIM], tl.float32)
    while start < stop:
        keys = start + tl.arange(0, KEYS)
        k_ptr = cache_ptr + (keys[:, None] * 2 * KV_HEADS + kv_head) * DIM + channels
        k = tl.load(k_ptr, (keys[:, None] < stop) & (channels < DIM), other=0.0)
        v = tl.load(k_ptr + KV_HEADS * DIM, (keys[:, None] < stop) & (channels < DIM), other=0.0)
        scores = tl.where(keys[None, :] < stop, product(q, k.T, None, WIDE), float("-inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total, scale, WIDE)
        start += KEYS
    parts = heads * SPLITS + split
    tl.store(totals_ptr + parts[:, None] * DIM + channels, total, inside)
    tl.store(softmax_ptr + 2 * parts, peak, members < GROUP)
    tl.store(softmax_ptr + 2 * parts + 1, mass, members < GROUP)


@jit
def _decode_merge_kernel(
    totals_ptr: tl.tensor,
    softmax_ptr: tl.tensor,
    out_ptr: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)
    parts = head * SPLITS + tl.arange(0, SPLITS)
    totals = tl.load(totals_ptr + parts[:, None] * DIM + channels[None, :], channels[None, :] < DIM)
    peaks, masses = tl.load(softmax_ptr + 2 * parts), tl.load(softmax_ptr + 2 * parts + 1)
    decay = tl.exp2(peaks - tl.max(peaks))
    mass = tl.sum(masses * decay)
    out = tl.sum(totals * decay[:, None], 0) / tl.where(mass == 0, 1.0, mass)
    tl.store(out_ptr + head * DIM + channels, out, channels < DIM)


@custom_op(like_first)
def decode_attention(q: Tensor, cache: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Attend from each row of `q` `[rows, heads, dim]` to the slots `first[row]` to `last[row]`, inclusive.

    `cache` is a contiguous `[slots, 2, key heads, dim]` of keys and values, where the key heads divide
    the heads. The slots stay on the device, so one recorded graph serves every length.
    """
    expect("q", q, (None, None, None), q)
    rows, heads, dim = q.shape
    expect("cache", cache, (None, 2, None, dim), q, [q.dtype])
    expect("first", first, (rows,), q, INDICES)
    expect("last", last, (rows,), q, INDICES)
    kv_heads = cache.shape[2]
    if heads % kv_heads or not cache.is_contiguous():
        raise ValueError("cache must be contiguous, with heads that divide q's")
    if not runs_triton(q):
        return reference(q, cache, first, last)

    totals, softmax = (q.new_empty(rows, heads, SPLITS, size, dtype=torch.float32) for size in (dim, 2))
    out = q.new_empty(q.shape)
    block_dim = max(next_power_of_2(dim), 16)
    shared = {"DIM": dim, "SPLITS": SPLITS, "BLOCK_DIM": block_dim, **overlapping(q)}
    with on_device_of(q):
        _decode_split_kernel[(SPLITS, kv_heads, rows)](
            *(q.contiguous(), cache, first.contiguous(), last.contiguous(), totals, softmax),
            *(len(cache), dim**-0.5 * math.log2(math.e)),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            WIDE=multiplies_wide(q),
            KEYS=min(max(TILE_BYTES // (block_dim * q.element_size()), 16), 64),
            BLOCK_GROUP=max(next_power_of_2(heads // kv_heads), 16),
            **shared,
        )
        _decode_merge_kernel[(rows * heads,)](totals, softmax, out, **shared)
    return out
