"""Our Triton attention: online softmax over tiles of keys, loaded through tensor descriptors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from omni_platforms import Platform, platform_of

from .._launch import TensorDescriptor, jit, multiplies_wide, next_power_of_2, on_device_of, product, tl
from .sequences import Sequences

RECORDABLE = True
LARGEST_HEAD = 256


def why_unusable(platform: Platform, dtype: torch.dtype, head_dim: int) -> str | None:
    if head_dim % 8 or head_dim > LARGEST_HEAD:
        return f"it takes head sizes that are multiples of 8, up to {LARGEST_HEAD}"
    return platform.why_no_triton()


@jit
def absorb(
    scores: tl.tensor,
    v: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one tile of keys into the running softmax: its highest score, its sum and its weighted values."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = product(weights.to(v.dtype), v, total * decay[:, None], WIDE)
    return new_peak, mass * decay + tl.sum(weights, 1), total


@jit
def _span(offset_ptr: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's start and length, inside the `count` rows whatever the offsets say."""
    start = tl.maximum(tl.load(offset_ptr), 0)
    return start, tl.maximum(tl.minimum(tl.load(offset_ptr + 1), count), start) - start


@jit(do_not_specialize=["q_count", "k_count"])
def _kernel(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    k_edge_desc: tl.tensor_descriptor,
    v_edge_desc: tl.tensor_descriptor,
    out_ptr: tl.tensor,
    q_offsets_ptr: tl.tensor,
    k_offsets_ptr: tl.tensor,
    q_count: tl.tensor,
    k_count: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EDGE_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    first, head, sequence = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    q_start, q_length = _span(q_offsets_ptr + sequence, q_count)
    if first >= q_length:
        return
    k_start, k_length = _span(k_offsets_ptr + sequence, k_count)
    rows = first + tl.arange(0, QUERIES)

    # Every query of this tile sees the keys below `shared`; some see those up to `seen`.
    shared, seen = k_length, k_length
    if CAUSAL:
        shared = tl.maximum(first + k_length - q_length + 1, 0)
        seen = tl.minimum(first + k_length - q_length + QUERIES, k_length)
    whole = shared // KEYS * KEYS

    q = q_desc.load([head, q_start + first, 0]).reshape(QUERIES, BLOCK_DIM)
    peak = tl.full([QUERIES], -3e38, tl.float32)  # finite, so that a query with no keys gives 0 and not NaN
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    for start in tl.range(0, whole, KEYS):
        k = k_desc.load([head // GROUP, k_start + start, 0]).reshape(KEYS, BLOCK_DIM)
        scores = product(q, k.T, None, WIDE)
        v = v_desc.load([head // GROUP, k_start + start, 0]).reshape(KEYS, BLOCK_DIM)
        peak, mass, total = absorb(scores, v, peak, mass, total, scale, WIDE)
    # The masked edge goes in smaller tiles, so that less of the last one is wasted.
    for start in tl.range(whole, seen, EDGE_KEYS, num_stages=1):
        columns = start + tl.arange(0, EDGE_KEYS)
        visible = columns[None, :] < k_length
        if CAUSAL:
            visible = visible & (columns[None, :] <= rows[:, None] + k_length - q_length)
        k = k_edge_desc.load([head // GROUP, k_start + start, 0]).reshape(EDGE_KEYS, BLOCK_DIM)
        scores = tl.where(visible, product(q, k.T, None, WIDE), float("-inf"))
        v = v_edge_desc.load([head // GROUP, k_start + start, 0]).reshape(EDGE_KEYS, BLOCK_DIM)
        # The tile runs into the next sequence, whose NaN would survive a weight of zero.
        v = tl.where(columns[:, None] < k_length, v, tl.zeros_like(v))
        peak, mass, total = absorb(scores, v, peak, mass, total, scale, WIDE)

    channels = tl.arange(0, BLOCK_DIM)[None, :]
    target = out_ptr + ((q_start + rows[:, None]).to(tl.int64) * HEADS + head) * DIM + channels
    out = total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]
    tl.store(target, out, (rows[:, None] < q_length) & (channels < DIM))


def run(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, causal: bool, scale: float
) -> Tensor:
    _, heads, dim = q.shape
    tiles = platform_of(q.device).attention_tiles(dim, q.dtype)
    block_dim = max(next_power_of_2(dim), 16)
    edge_keys = max(tiles.columns // 2, 16)

    def describe(x: Tensor, rows: int) -> TensorDescriptor:
        # Only with the head first does Triton drop that axis and multiply straight from shared memory.
        return TensorDescriptor.from_tensor(x.transpose(0, 1), [1, rows, block_dim])

    out = q.new_empty(q.shape)
    with on_device_of(q):
        _kernel[(-(-queries.longest // tiles.rows), heads, len(queries.offsets) - 1)](
            describe(q, tiles.rows),
            *(describe(x, rows) for rows in (tiles.columns, edge_keys) for x in (k, v)),
            *(out, queries.offsets, keys.offsets, len(q), len(k), scale * math.log2(math.e)),
            HEADS=heads,
            GROUP=heads // k.shape[1],
            DIM=dim,
            CAUSAL=causal,
            WIDE=multiplies_wide(q),
            QUERIES=tiles.rows,
            KEYS=tiles.columns,
            EDGE_KEYS=edge_keys,
            BLOCK_DIM=block_dim,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
    return out
