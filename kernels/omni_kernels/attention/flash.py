"""FlashAttention, from whichever of its packages the platform lists and the machine has."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from omni_platforms import Platform, platform_of

from .sequences import Sequences

RECORDABLE = True


@cache
def _find(platform: Platform, dtype: torch.dtype, head_dim: int) -> Callable[..., Tensor] | str:
    """The first function that really runs such a call, or why none does: builds leave out types and sizes."""
    if not platform.flash_attention_modules():
        return "no supported build runs on this device"
    if dtype == torch.float32:
        return "it has no float32 kernels"
    probe = torch.zeros(1, 1, head_dim, dtype=dtype, device=platform.device)
    one_row = Sequences.of([1], platform.device)
    failures = []
    for name in platform.flash_attention_modules():
        try:
            function = import_module(name).flash_attn_varlen_func
            _call(function, probe, probe, probe, one_row, one_row, False, 1.0)
        except Exception as error:  # a build for another torch can fail in any way
            if not (isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "?")):
                failures.append(f"{name} fails: {error}")
        else:
            return function
    return "; ".join(failures) or "not installed (the 'flash' extra brings it)"


def why_unusable(platform: Platform, dtype: torch.dtype, head_dim: int) -> str | None:
    found = _find(platform, dtype, head_dim)
    return found if isinstance(found, str) else None


def _call(
    function: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences,
    causal: bool,
    scale: float,
) -> Tensor:
    return function(
        *(q, k, v),
        cu_seqlens_q=queries.offsets,
        cu_seqlens_k=keys.offsets,
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        softmax_scale=scale,
        causal=causal,
    )


def run(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, causal: bool, scale: float
) -> Tensor:
    function = _find(platform_of(q.device), q.dtype, q.shape[-1])
    assert not isinstance(function, str)
    return _call(function, q, k, v, queries, keys, causal, scale)
