"""Packed variable-length attention: one function, several backends."""

import torch
from torch import Tensor

from omni_platforms import platform_of

from .._launch import expect
from . import flash, sdpa, tiled
from .sequences import Sequences

__all__ = ["BACKENDS", "Sequences", "attention", "attention_backends", "choose_backend", "reference"]

BACKENDS = {"flash-attn": flash, "triton": tiled, "sdpa": sdpa}


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    out = torch.zeros_like(q)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).float() for x in (k, v))
    for q_rows, k_rows in zip(queries.slices(), (keys or queries).slices(), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[q_rows].float(), k[k_rows]) * (scale or q.shape[2] ** -0.5)
        visible = torch.ones_like(scores, dtype=torch.bool)
        if causal:
            visible = visible.tril(scores.shape[2] - scores.shape[1])
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).masked_fill(~visible, 0)
        out[q_rows] = torch.einsum("hqk,khd->qhd", weights, v[k_rows]).to(q.dtype)
    return out


def attention_backends(device: torch.device, dtype: torch.dtype, head_dim: int) -> dict[str, str | None]:
    """Every backend, the platform's favourite first, with the reason it cannot run (None if it can)."""
    platform = platform_of(device)
    names = dict.fromkeys([*platform.attention_preference, *BACKENDS])
    return {name: BACKENDS[name].why_unusable(platform, dtype, head_dim) for name in names}


def choose_backend(name: str | None, device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    """The named backend if it can run, or with no name the best one that can."""
    if name is None:
        return next(name for name, why in attention_backends(device, dtype, head_dim).items() if why is None)
    if name not in BACKENDS:
        raise ValueError(f"unknown attention backend {name!r}; choose from {', '.join(BACKENDS)}")
    if why := BACKENDS[name].why_unusable(platform_of(device), dtype, head_dim):
        raise ValueError(f"attention backend {name!r} cannot run on {device}: {why}")
    return name


def _aligned(x: Tensor) -> Tensor:
    """Bulk loads need dense heads that start on 16-byte boundaries."""
    starts = (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:2]))
    if x.stride(2) == 1 and all(start > 0 and start % 16 == 0 for start in starts):
        return x
    return x.new_empty(x.shape).copy_(x)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ k.T) @ v` within each packed sequence.

    `q` is `[rows, heads, dim]`; `k` and `v` are `[key rows, key heads, dim]`, where the key heads divide
    the heads. The sequences cover all the rows, and `keys` defaults to `queries`. `causal` lines the last
    query up with the last key; a query that sees no key gives zeros. `scale` defaults to `dim ** -0.5`.
    """
    keys = keys or queries
    expect("q", q, (None, None, None), q)
    expect("k", k, (None, None, q.shape[2]), q)
    expect("v", v, k.shape, q)
    for name, sequences in (("queries", queries), ("keys", keys)):
        expect(f"{name}.offsets", sequences.offsets, (len(queries.offsets),), q)
        if sequences.offsets.dtype != torch.int32 or not sequences.offsets.is_contiguous():
            raise ValueError(f"{name}.offsets must be contiguous int32")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; they must be alike")
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{k.shape[1]} key heads do not divide {q.shape[1]} query heads")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    chosen = BACKENDS[choose_backend(backend, q.device, q.dtype, q.shape[2])]
    if len(q) == 0 or len(k) == 0:
        return q.new_zeros(q.shape)
    return chosen.run(
        _aligned(q), _aligned(k), _aligned(v), queries, keys, causal, scale or q.shape[2] ** -0.5
    )
