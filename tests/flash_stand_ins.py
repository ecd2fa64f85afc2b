"""The FlashAttention libraries on a CPU: each takes its real arguments and returns what it really does."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch

import vendor_wheels
from omni_kernels import Sequences
from omni_kernels.attention import reference

FUNCTION = "flash_attn_varlen_func"


class Library(NamedTuple):
    module: str
    signature: Callable[[], inspect.Signature]
    adds_lse: bool = False


def _documented():
    """Of the libraries that have no wheel to read: the arguments that all of them name."""

    def function(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal
    ): ...

    return inspect.signature(function)


LIBRARIES = {
    "flash-attn-2": Library("flash_attn.flash_attn_interface", _documented),
    "flash-attn-3": Library("flash_attn_interface", _documented),
    "aiter": Library("aiter", _documented),
    "flash-attn-4": Library(
        "flash_attn.cute",
        lambda: vendor_wheels.signature("flash_attn_4", "flash_attn/cute/interface.py", FUNCTION),
        adds_lse=True,
    ),
    "vllm": Library(
        "vllm.vllm_flash_attn",
        lambda: vendor_wheels.signature("vllm", "vllm/vllm_flash_attn/flash_attn_interface.py", FUNCTION),
    ),
}


def install(library, monkeypatch):
    """Returns the list to which each call's arguments are added, by name."""
    signature, calls = library.signature(), []

    def function(*arguments, **options):
        given = SimpleNamespace(**signature.bind(*arguments, **options).arguments)
        calls.append(given)
        assert given.q.dtype in (torch.bfloat16, torch.float16)
        assert all(x.stride(2) == 1 for x in (given.q, given.k, given.v))
        sides = [
            (given.cu_seqlens_q, given.max_seqlen_q, given.q),
            (given.cu_seqlens_k, given.max_seqlen_k, given.k),
        ]
        for offsets, longest, x in sides:
            assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(x))
            assert offsets.diff().max() <= longest
        sequences = [Sequences(offsets, longest, len(x)) for offsets, longest, x in sides]
        out = reference(given.q, given.k, given.v, *sequences, causal=given.causal, scale=given.softmax_scale)
        return (out, None) if library.adds_lse else out

    monkeypatch.setitem(sys.modules, library.module, SimpleNamespace(**{FUNCTION: function}))
    return calls
