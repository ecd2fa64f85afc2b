"""Stand-ins for the FlashAttention libraries on a CPU. They check their arguments and call our reference."""

import inspect
import sys
from types import SimpleNamespace
from typing import NamedTuple

import torch

import vendor_wheels
from omni_kernels import Sequences
from omni_kernels.attention import reference

FUNCTION = "flash_attn_varlen_func"


class Library(NamedTuple):
    module: str
    wheel: str | None = None  # The real signature is read from `source_file` in this wheel, if there is one.
    source_file: str | None = None
    returns_lse: bool = False


LIBRARIES = {
    "flash-attn-2": Library("flash_attn.flash_attn_interface"),
    "flash-attn-3": Library("flash_attn_interface"),
    "aiter": Library("aiter"),
    "flash-attn-4": Library(
        "flash_attn.cute", wheel="flash_attn_4", source_file="flash_attn/cute/interface.py", returns_lse=True
    ),
    "vllm": Library(
        "vllm.vllm_flash_attn", wheel="vllm", source_file="vllm/vllm_flash_attn/flash_attn_interface.py"
    ),
}


def _common_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal
):
    """Every library documents these arguments."""


def _fa3_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal, pack_gqa=None
):
    """FlashAttention 3 also takes whether to pack grouped heads."""


def _vllm_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal, fa_version
):
    """vllm also takes the version of FlashAttention to use."""


def _signature(library, from_wheel):
    if from_wheel and library.wheel is not None:
        return vendor_wheels.signature(library.wheel, library.source_file, FUNCTION)
    if library == LIBRARIES["flash-attn-3"]:
        return inspect.signature(_fa3_varlen_func)
    return inspect.signature(_vllm_varlen_func if library.wheel == "vllm" else _common_varlen_func)


def _checked_sequences(x, cu_seqlens, max_seqlen):
    assert cu_seqlens.dtype == torch.int32
    assert cu_seqlens[0] == 0
    assert cu_seqlens[-1] == len(x)
    assert cu_seqlens.diff().max() <= max_seqlen
    return Sequences(cu_seqlens, max_seqlen, len(x))


def install(library, monkeypatch, from_wheel=False):
    """Make a stand-in importable, and return the list to which it adds each call's arguments, by name.

    With `from_wheel`, calls must bind to the signature in the library's wheel, which is downloaded.
    """
    signature = _signature(library, from_wheel)
    calls = []

    def varlen_func(*args, **kwargs):
        call = SimpleNamespace(**signature.bind(*args, **kwargs).arguments)
        calls.append(call)
        assert call.q.dtype in (torch.bfloat16, torch.float16)
        assert all(x.stride(2) == 1 for x in (call.q, call.k, call.v))
        queries = _checked_sequences(call.q, call.cu_seqlens_q, call.max_seqlen_q)
        keys = _checked_sequences(call.k, call.cu_seqlens_k, call.max_seqlen_k)
        out = reference(call.q, call.k, call.v, queries, keys, causal=call.causal, scale=call.softmax_scale)
        return (out, None) if library.returns_lse else out

    monkeypatch.setitem(sys.modules, library.module, SimpleNamespace(**{FUNCTION: varlen_func}))
    return calls
